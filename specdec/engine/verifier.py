"""The worker whose tokens are the reply."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from torch import Tensor

from specdec.engine.alignment import Alignment
from specdec.engine.messages import Logprobs, Outcome, SequenceState, Step, StepResult, VerifierInfo
from specdec.engine.profiling import measure_costs
from specdec.engine.runner import Feed, ModelRunner
from specdec.kernels.interface import Draw
from specdec.proposers.caches import BorrowedCache, OwnCache
from specdec.proposers.draft_model import DraftModelProposer
from specdec.proposers.retrieval import RetrievalProposer
from specdec.proposers.tree import ROOT, DraftTree

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Verifier:
    def __init__(
        self, runner: ModelRunner, *, fingerprint: str, max_sequences: int, colocated_drafter: ModelRunner | None = None
    ) -> None:
        self.runner = runner
        self.drafter = colocated_drafter
        self._fingerprint = fingerprint
        self._max_sequences = max_sequences
        self._sequences: dict[int, SequenceState] = {}
        self._alignment = Alignment(runner)
        self._retrieval = RetrievalProposer(self._alignment.predictions)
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
        pages = self.runner.pages
        # All claim their cached prefixes before anyone takes a fresh page, which may evict one.
        cached = {sequence.id: pages.table(sequence).length for sequence in step.admitted}
        drafts, feeds = self._draft(step), []
        for sequence_id, rows in step.rows.items():
            table = pages.table(sequence := self._sequences[sequence_id])
            num_tokens = min(rows, len(sequence.token_ids) - table.length)
            feeds.append(feed := Feed(sequence, table, num_tokens, drafts.get(sequence_id, DraftTree())))
            if not pages.reserve(table, feed.num_keys):
                raise RuntimeError("the router scheduled more tokens than the KV cache holds")
            if sequence.sampling.conditional:
                feed.favoured = [self._retrieval.prompt_continuation(sequence, path) for path in feed.paths]
        outcomes = self._verify(feeds) if feeds else {}
        drafter_timings = self.drafter.take_timings() if self.drafter else []
        return StepResult(outcomes, pages.num_free_pages, self.runner.take_timings(), drafter_timings, cached)

    @cached_property
    def _info(self) -> VerifierInfo:
        return VerifierInfo(
            fingerprint=self._fingerprint,
            vocab_size=self.runner.decoder.architecture.vocab_size,
            context_length=self.runner.context_length,
            num_pages=self.runner.pages.num_pages,
            max_rows=self.runner.max_rows,
            max_sequences=self._max_sequences,
            costs=measure_costs(self.runner),
            drafter_costs=measure_costs(self.drafter) if self.drafter else None,
            drafter_shares_cache=self.drafter is not None and self.drafter.pages is self.runner.pages,
        )

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            self._sequences.pop(sequence_id, None)
            self.runner.pages.release(sequence_id)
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
        trees = step.prices.trim(trees, {request.sequence_id: request.min_nodes for request in requests})
        self.runner.transfers.watch(*(tree.token_ids for tree in trees.values()))
        return trees

    def _verify(self, feeds: list[Feed]) -> dict[int, Outcome]:
        # With drafts still on the device, the wait below would be for both models.
        started, is_timed = time.perf_counter(), not self.runner.transfers.has_stand_ins
        hidden = self.runner.forward(feeds)
        aligned = [feed for feed in feeds if feed.sequence.aligns and feed.start < feed.sequence.num_prompt_tokens - 1]
        sampled = [feed for feed in feeds if feed.paths]
        tensors = [self._alignment.rank(hidden[feed.token_rows]) for feed in aligned]
        tensors += self._sample(sampled, self.runner.logits(sampled, hidden)) if sampled else []
        arrays = iter(self.runner.transfers.fetch(*tensors))
        if sampled and is_timed and not aligned:
            self.runner.record_timing(feeds, started)

        for feed in feeds:
            self._alignment.store(feed.table.slots[feed.start : feed.num_keys])
        for feed in aligned:
            self._alignment.store(feed.table.slots[feed.start : feed.table.length], next(arrays))
        choices, outcomes = iter(next(arrays).tolist() if sampled else ()), {}
        accepted: dict[int, list[int]] = {}
        for feed in sampled:
            chosen = list(islice(choices, len(feed.paths)))
            accepted[feed.sequence.id] = nodes = feed.tree.accepted_nodes(chosen)
            rows = [node + 1 for node in (ROOT, *nodes)]
            logprobs = [] if feed.sequence.sampling.top_logprobs is None else _read_logprobs(arrays, rows)
            sources = [feed.tree.sources[node] for node in nodes]
            outcomes[feed.sequence.id] = Outcome([chosen[row] for row in rows], len(feed.tree), logprobs, sources)
            feed.sequence.token_ids += outcomes[feed.sequence.id].token_ids
        self.runner.commit([(feed.sequence, accepted.get(feed.sequence.id, [])) for feed in feeds])
        return outcomes

    def _sample(self, feeds: list[Feed], logits: Tensor) -> list[Tensor]:
        """Every row's token, then three tensors for each feed that wants logprobs."""
        kernels, sizes = self.runner.kernels, [len(feed.paths) for feed in feeds]
        counts = [feed.sequence.sampling.top_logprobs for feed in feeds]
        raw = logits.clone() if any(count is not None for count in counts) else logits
        chosen, _ = self.runner.rank(feeds, logits)
        tensors = [chosen.flatten()]
        for count, rows, token_ids in zip(counts, raw.split(sizes), chosen.split(sizes), strict=True):
            if count is not None:
                totals = kernels.log_sum_exp(rows)[:, None]
                top_ids, top = kernels.rank(rows, [Draw()] * len(rows), max(count, 1))
                tensors += [rows.gather(1, token_ids.long()) - totals, top_ids[:, :count], top[:, :count] - totals]
        return tensors


def _read_logprobs(arrays: Iterator[np.ndarray], rows: list[int]) -> list[Logprobs]:
    chosen, top_ids, top = islice(arrays, 3)
    chosen, top = np.fmax(chosen, _LOWEST_LOGPROB), np.fmax(top, _LOWEST_LOGPROB)
    return [
        Logprobs(chosen[row].item(), list(zip(top_ids[row].tolist(), top[row].tolist(), strict=True))) for row in rows
    ]
