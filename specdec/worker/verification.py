"""One pass of the verifier: it runs a batch, accepts the right path of each tree, and commits it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from specdec.protocol.outputs import Logprobs
from specdec.protocol.trees import ROOT
from specdec.runtime import logprobs
from specdec.runtime.batch import BatchEntry
from specdec.runtime.runner import ModelRunner
from specdec.worker.prefill import PrefillReader


@dataclass(frozen=True)
class Acceptance:
    """The nodes that were accepted, and their tokens followed by one of the verifier's own."""

    entry: BatchEntry
    nodes: list[int]
    token_ids: list[int]
    logprobs: list[Logprobs]


def verify(runner: ModelRunner, prefills: PrefillReader, batch: Sequence[BatchEntry]) -> tuple[list[Acceptance], float]:
    """Appends the new tokens to each sequence that the batch runs to its end. Also returns the pass's seconds."""
    stopwatch = runner.kernels.start_stopwatch()
    hidden = runner.forward(batch)
    sampled = [entry for entry in batch if entry.paths]
    of_prompts = prefills.compute(batch, hidden)
    of_replies = _sample(runner, sampled, runner.logits(sampled, hidden)) if sampled else []
    stopwatch.stop()
    arrays = iter(runner.transfers.fetch(*of_prompts, *of_replies))
    if sampled and not of_prompts:
        runner.record_timing(batch, stopwatch)

    prefills.read(batch, arrays)
    remaining = next(arrays).tolist() if sampled else []
    acceptances = []
    for entry in sampled:
        chosen = remaining[: len(entry.paths)]
        del remaining[: len(entry.paths)]
        nodes = entry.tree.accepted_nodes(chosen)
        rows = [node + 1 for node in (ROOT, *nodes)]
        table = None if entry.sequence.sampling.top_logprobs is None else logprobs.read(arrays)
        token_ids = [chosen[row] for row in rows]
        acceptances.append(Acceptance(entry, nodes, token_ids, [table.row(row) for row in rows] if table else []))
        entry.sequence.token_ids += token_ids

    accepted = {acceptance.entry.sequence.id: acceptance.nodes for acceptance in acceptances}
    runner.commit([(entry.sequence, accepted.get(entry.sequence.id, [])) for entry in batch])
    return acceptances, stopwatch.seconds()


def _sample(runner: ModelRunner, batch: list[BatchEntry], logits: Tensor) -> list[Tensor]:
    """Every row's token, then the logprobs of each entry that wants them."""
    counts = [entry.sequence.sampling.top_logprobs for entry in batch]
    unadjusted = logits.clone() if any(count is not None for count in counts) else logits
    chosen, _ = runner.sample(batch, logits)
    del logits  # a GPU may copy an entry's rows twice more for their logprobs
    tensors = [chosen.flatten()]
    start = 0
    for entry, count in zip(batch, counts, strict=True):
        rows = slice(start, start + len(entry.paths))
        if count is not None:
            tensors += logprobs.compute(runner.kernels, unadjusted[rows], chosen[rows], count)
        start = rows.stop
    return tensors
