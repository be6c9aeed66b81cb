"""The worker whose tokens are the reply."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from torch import Tensor

from specdec.engine.messages import Logprobs, Outcome, SequenceState, Step, StepResult, VerifierInfo
from specdec.engine.profiling import measure_costs
from specdec.engine.runner import Feed, ModelRunner
from specdec.kernels.interface import Draw
from specdec.proposers.draft_model import DraftModelProposer
from specdec.proposers.interface import Proposer
from specdec.proposers.tree import ROOT, DraftTree

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Verifier:
    def __init__(
        self,
        runner: ModelRunner,
        *,
        fingerprint: str,
        max_sequences: int,
        speculates: bool,
        colocated_drafter: ModelRunner | None = None,
    ) -> None:
        self.runner = runner
        self._fingerprint = fingerprint
        self._max_sequences = max_sequences
        self._speculates = speculates
        self._drafter = colocated_drafter
        self._proposer: Proposer | None = DraftModelProposer(colocated_drafter) if colocated_drafter else None
        self._sequences: dict[int, SequenceState] = {}

    def reset(self) -> VerifierInfo:
        """Forgets every sequence, for a new router."""
        self._release(list(self._sequences))
        return self._info

    def step(self, step: Step) -> StepResult:
        self._release(step.released)
        self._sequences |= {sequence.id: sequence for sequence in step.admitted}
        drafts = step.drafts
        if self._proposer and step.prices:
            drafts = self._proposer.propose(step.draft_requests, self._sequences, step.prices)

        feeds = []
        for sequence_id, num_tokens in step.rows.items():
            table = self.runner.pages.table(sequence_id)
            feeds.append(Feed(self._sequences[sequence_id], table, num_tokens, drafts.get(sequence_id, DraftTree())))
            if not table.reserve(feeds[-1].num_keys):
                raise RuntimeError("the router scheduled more tokens than the KV cache holds")
        outcomes = self._verify(feeds) if feeds else {}
        drafter_timings = self._drafter.take_timings() if self._drafter else []
        return StepResult(outcomes, self.runner.pages.num_free_pages, self.runner.take_timings(), drafter_timings)

    @cached_property
    def _info(self) -> VerifierInfo:
        return VerifierInfo(
            fingerprint=self._fingerprint,
            vocab_size=self.runner.decoder.architecture.vocab_size,
            context_length=self.runner.context_length,
            num_pages=self.runner.pages.num_pages,
            max_rows=self.runner.max_rows,
            max_sequences=self._max_sequences,
            costs=measure_costs(self.runner) if self._speculates else None,
            drafter_costs=measure_costs(self._drafter) if self._drafter else None,
        )

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            self._sequences.pop(sequence_id, None)
            self.runner.pages.release(sequence_id)
            if self._proposer:
                self._proposer.release(sequence_id)

    def _verify(self, feeds: list[Feed]) -> dict[int, Outcome]:
        # With drafts still on the device, the wait below would be for both models.
        started, is_timed = time.perf_counter(), not self.runner.transfers.has_stand_ins
        logits = self.runner.logits(feeds)
        sampled = [feed for feed in feeds if feed.paths]
        if not sampled:
            return {}
        arrays = iter(self.runner.transfers.fetch(*self._sample(sampled, logits)))
        if is_timed:
            self.runner.record_timing(feeds, started)

        choices, outcomes, accepted = iter(next(arrays).tolist()), {}, []
        for feed in sampled:
            chosen = list(islice(choices, len(feed.paths)))
            nodes = _accepted_nodes(feed.tree, chosen)
            rows = [node + 1 for node in (ROOT, *nodes)]
            logprobs = [] if feed.sequence.sampling.top_logprobs is None else _read_logprobs(arrays, rows)
            outcomes[feed.sequence.id] = outcome = Outcome([chosen[row] for row in rows], len(feed.tree), logprobs)
            feed.sequence.token_ids += outcome.token_ids
            accepted.append((feed.table, nodes))
        self.runner.keep_paths(accepted)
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


def _accepted_nodes(tree: DraftTree, chosen: list[int]) -> list[int]:
    """Decodes as usual: while the token just chosen is a child in the tree, its row is already there.

    `chosen` holds the root's token, then each node's.
    """
    nodes, node = [], tree.child(ROOT, chosen[0])
    while node is not None:
        nodes.append(node)
        node = tree.child(node, chosen[node + 1])
    return nodes


def _read_logprobs(arrays: Iterator[np.ndarray], rows: list[int]) -> list[Logprobs]:
    chosen, top_ids, top = islice(arrays, 3)
    chosen, top = np.fmax(chosen, _LOWEST_LOGPROB), np.fmax(top, _LOWEST_LOGPROB)
    return [
        Logprobs(chosen[row].item(), list(zip(top_ids[row].tolist(), top[row].tolist(), strict=True))) for row in rows
    ]
