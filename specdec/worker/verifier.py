"""The worker whose tokens are the reply."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from specdec.protocol.steps import Outcome, SequenceState, Step, StepResult, VerifierInfo
from specdec.protocol.trees import ROOT, DraftTree
from specdec.runtime import logprobs
from specdec.runtime.runner import Feed, ModelRunner
from specdec.worker.prefill import PrefillReader
from specdec.worker.profiling import describe_drafter, measure_costs
from specdec.worker.proposers.caches import BorrowedCache, OwnCache
from specdec.worker.proposers.draft_model import DraftModelProposer
from specdec.worker.proposers.retrieval import RetrievalProposer

if TYPE_CHECKING:
    from specdec.runtime.grammar import Grammars


class Verifier:
    def __init__(
        self,
        runner: ModelRunner,
        *,
        model: str,
        fingerprint: str,
        max_sequences: int,
        colocated_drafter: ModelRunner | None = None,
    ) -> None:
        self.runner = runner
        self.drafter = colocated_drafter
        self._model = model
        self._fingerprint = fingerprint
        self._max_sequences = max_sequences
        self._sequences: dict[int, SequenceState] = {}
        self._prefills = PrefillReader(runner)
        self._retrieval = RetrievalProposer(self._prefills.predictions)
        self._draft_model: DraftModelProposer | None = None
        if drafter := colocated_drafter:
            cache = BorrowedCache(drafter) if drafter.pages is runner.pages else OwnCache(drafter)
            self._draft_model = DraftModelProposer(drafter, cache, self._retrieval)

    def reset(self) -> VerifierInfo:
        """Forgets every sequence, for a new router."""
        self._release(list(self._sequences))
        return self._info

    def step(self, step: Step) -> StepResult:
        self._release(step.released)
        self._sequences |= {sequence.id: sequence for sequence in step.admitted}
        for sequence_id in step.visible.keys() & self._sequences.keys():
            self._sequences[sequence_id].visible = step.visible[sequence_id]
        pages = self.runner.pages
        # All claim their cached prefixes before anyone takes a fresh page, which may evict one.
        cached = {sequence.id: pages.table(sequence).length for sequence in step.admitted}
        drafts = self._draft(step)
        feeds = [
            self._feed(self._sequences[key], rows, drafts.get(key, DraftTree())) for key, rows in step.rows.items()
        ]
        outcomes = self._verify(feeds) if feeds else {}
        drafter_timings = self.drafter.take_timings() if self.drafter else []
        return StepResult(outcomes, pages.num_free_pages, self.runner.take_timings(), drafter_timings, cached)

    @cached_property
    def _info(self) -> VerifierInfo:
        runner, drafter = self.runner, self.drafter
        return VerifierInfo(
            fingerprint=self._fingerprint,
            hardware=runner.hardware,
            vocab_size=runner.decoder.architecture.vocab_size,
            context_length=runner.context_length,
            num_pages=runner.pages.num_pages,
            max_rows=runner.max_rows,
            max_sequences=self._max_sequences,
            costs=measure_costs(runner),
            drafter=replace(describe_drafter(drafter), shares_cache=drafter.pages is runner.pages) if drafter else None,
        )

    @cached_property
    def _grammars(self) -> "Grammars":
        from specdec.runtime.grammar import Grammars

        return Grammars(self._model, self.runner.decoder.architecture.vocab_size)

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if (sequence := self._sequences.pop(sequence_id, None)) and sequence.sampling.grammar:
                self._grammars.release(sequence_id)
            self.runner.pages.release(sequence_id)
            self._prefills.release(sequence_id)
            (self._draft_model or self._retrieval).release(sequence_id)

    def _draft(self, step: Step) -> dict[int, DraftTree]:
        """The draft model's trees, and retrieval's where it gave none, cut down to the rows that pay."""
        if not step.prices:
            return {}
        requests, trees = step.draft_requests, dict(step.drafts)
        if self._draft_model:
            trees |= self._draft_model.propose([r for r in requests if r.uses_model], self._sequences, step.prices)
        left_out = [request for request in requests if request.retrieves and request.sequence_id not in trees]
        trees |= self._retrieval.propose(left_out, self._sequences, step.prices)
        for request in requests:
            if (sequence := self._sequences[request.sequence_id]).sampling.grammar:
                self.runner.transfers.fetch()  # a grammar has to see the tokens
                tree = trees.get(sequence.id, DraftTree())
                trees[sequence.id] = self._grammars.constrain(sequence, tree, request.max_nodes, request.max_depth)
        trees = step.prices.trim(trees, {request.sequence_id: request.min_nodes for request in requests})
        self.runner.transfers.watch(*(tree.token_ids for tree in trees.values()))
        return trees

    def _feed(self, sequence: SequenceState, rows: int, tree: DraftTree) -> Feed:
        table = self.runner.pages.table(sequence)
        feed = Feed(sequence, table, min(rows, len(sequence.token_ids) - table.length), tree)
        if not self.runner.pages.reserve(table, feed.num_keys):
            raise RuntimeError("the router scheduled more tokens than the KV cache holds")
        if sequence.scored_from is not None and not sequence.num_output_tokens:
            feed.scored_rows = range(max(0, sequence.scored_from - feed.start), feed.num_tokens)
        if sequence.sampling.conditional:
            feed.favoured = [self._retrieval.prompt_continuation(sequence, path) for path in feed.paths]
        if sequence.sampling.grammar and feed.paths:
            feed.barred = self._grammars.masks(sequence, feed.paths)
        return feed

    def _verify(self, feeds: list[Feed]) -> dict[int, Outcome]:
        # With drafts still on the device, the wait below would be for both models.
        started, is_timed = time.perf_counter(), not self.runner.transfers.has_stand_ins
        hidden = self.runner.forward(feeds)
        sampled, of_prompts = [feed for feed in feeds if feed.paths], self._prefills.compute(feeds, hidden)
        of_replies = self._sample(sampled, self.runner.logits(sampled, hidden)) if sampled else []
        arrays = iter(self.runner.transfers.fetch(*of_prompts, *of_replies))
        if sampled and is_timed and not of_prompts:
            self.runner.record_timing(feeds, started)

        self._prefills.read(feeds, arrays)
        choices, outcomes = iter(next(arrays).tolist() if sampled else ()), {}
        accepted: dict[int, list[int]] = {}
        for feed in sampled:
            chosen = list(islice(choices, len(feed.paths)))
            accepted[feed.sequence.id] = nodes = feed.tree.accepted_nodes(chosen)
            outcomes[feed.sequence.id] = outcome = self._outcome(feed, nodes, chosen, arrays)
            feed.sequence.token_ids += outcome.token_ids
        self.runner.commit([(feed.sequence, accepted.get(feed.sequence.id, [])) for feed in feeds])
        return outcomes

    def _sample(self, feeds: list[Feed], logits: Tensor) -> list[Tensor]:
        """Every row's token, then the logprobs of each feed that wants them."""
        sizes, counts = [len(feed.paths) for feed in feeds], [feed.sequence.sampling.top_logprobs for feed in feeds]
        raw = logits.clone() if any(count is not None for count in counts) else logits
        chosen, _ = self.runner.rank(feeds, logits)
        tensors = [chosen.flatten()]
        for count, rows, token_ids in zip(counts, raw.split(sizes), chosen.split(sizes), strict=True):
            if count is not None:
                tensors += logprobs.compute(self.runner.kernels, rows, token_ids, count)
        return tensors

    def _outcome(self, feed: Feed, nodes: list[int], chosen: list[int], arrays: Iterator[np.ndarray]) -> Outcome:
        sequence, tree, rows = feed.sequence, feed.tree, [node + 1 for node in (ROOT, *nodes)]
        return Outcome(
            token_ids=[chosen[row] for row in rows],
            logprobs=[] if sequence.sampling.top_logprobs is None else logprobs.read(arrays, rows),
            sources=[tree.sources[node] for node in nodes],
            drafted=list(zip(tree.sources, map(len, feed.paths[1:]), strict=True)),
            prefill=self._prefills.finish(sequence),
            error=self._grammars.problem(sequence) if sequence.sampling.grammar else None,
        )
