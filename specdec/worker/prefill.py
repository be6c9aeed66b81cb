"""The prompts that a verifier is reading, and what it takes from their rows: predictions, logprobs and attention."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from specdec.architectures.specs import AttentionSpec
from specdec.kernels.round.structs import NUM_PREDICTIONS
from specdec.kernels.waiting import Download
from specdec.protocol.costs import SHARED_STEP_SECONDS
from specdec.protocol.outputs import PrefillResult
from specdec.protocol.steps import StepResult
from specdec.runtime import logprobs
from specdec.runtime.runner import Chunks, ModelRunner, num_scored_rows
from specdec.runtime.sequences import Sequence
from specdec.runtime.states import end_of_media
from specdec.worker.prompt_logprobs import PromptLogprobs
from specdec.worker.results import Results

_ROWS_AT_ONCE = 256  # a row of logits may take over half a megabyte


@dataclass
class _Prefill:
    """It lasts until the host has read the token that follows it."""

    sequence: Sequence
    unread: deque[tuple[Download, Callable[[np.ndarray], None]]]
    num_cached_tokens: int = 0
    attention: np.ndarray | None = None
    num_scored_rows: int = 0


class Prefills:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._prefills: dict[int, _Prefill] = {}  # by row
        self._logprobs = PromptLogprobs()

    def admit(self, sequence: Sequence) -> None:
        self._prefills[sequence.row] = _Prefill(sequence, deque())

    def release(self, sequence: Sequence) -> None:
        self._prefills.pop(sequence.row, None)
        self._logprobs.take(sequence.id)

    def forget_logprobs(self) -> None:
        self._logprobs = PromptLogprobs()

    def claim_cached(self, is_decoding: np.ndarray) -> list[Sequence]:
        """Before each chunk, since another prefill may have got further with the same text. Returns the unfinished."""
        lengths = self._runner.pages.lengths
        unfinished = {row: each for row, each in self._prefills.items() if not is_decoding[row]}
        for row, prefill in unfinished.items():
            prefill.num_cached_tokens -= int(lengths[row])
            # A prompt that is being scored takes from the prefix cache only as much as has been scored before.
            if prefill.sequence.wants_prompt_logprobs and not prefill.unread:
                prefill.sequence.num_scored_tokens = self._logprobs.recall(prefill.sequence)
        self._runner.claim_cached(unfinished)
        for row, prefill in unfinished.items():
            prefill.num_cached_tokens += int(lengths[row])
        return [prefill.sequence for prefill in unfinished.values()]

    def with_room(self, chunks: Chunks) -> Chunks:
        """Those that have their pages, even if they have to go on to the end of an image."""
        pages, most_added = self._runner.pages, self._runner.decoder.architecture.max_image_tokens
        return {
            row: count
            for row, count in chunks.items()
            if pages.reserve(
                row, min(int(pages.lengths[row]) + count + most_added, self._prefills[row].sequence.length)
            )
        }

    def cut(self, chunks: Chunks, may_choose: np.ndarray) -> Chunks:
        """As far as their media are encoded. A prompt keeps its last token back until it may choose the next."""
        runner = self._runner
        tower_deadline = time.perf_counter() + SHARED_STEP_SECONDS
        spare_rows = runner.decoder.architecture.max_image_tokens  # beyond the router's grant
        cut = {}
        for row, count in chunks.items():
            sequence, start = self._prefills[row].sequence, int(runner.pages.lengths[row])
            stop = min(start + count, sequence.length - (not may_choose[row]))
            if runner.vision and start < min(stop, len(sequence.prompt)):
                end = self._chunk_end(sequence, start, stop)
                if end - stop > spare_rows:
                    continue  # the rest of its image has to wait for a later pass
                spare_rows -= max(0, end - stop)
                stop = runner.vision.encode_until(sequence, start, end, tower_deadline)
            if stop > start:
                cut[row] = stop - start
        return cut

    def are_plain(self, chunks: Chunks) -> bool:
        """Whether their pass takes as long as any other of its size."""
        sequences = [self._prefills[row].sequence for row in chunks]
        return not self._runner.has_media(chunks) and not any(map(_needs_logits, sequences))

    def compute(self, chunks: Chunks, hidden: Tensor) -> None:
        """After their pass."""
        runner, kernels = self._runner, self._runner.kernels
        sums = iter(runner.decoder.workspace.attention_sums)
        first_row = 0
        for row, count in chunks.items():
            prefill, start = self._prefills[row], int(runner.pages.lengths[row])
            sequence = prefill.sequence
            for first, following in self._blocks(sequence, start, start + count):
                stop = first + len(following)
                logits = runner.decoder.logits(hidden[first_row + first - start : first_row + stop - start])
                best, _ = kernels.top_tokens(logits, kernels.greedy(len(logits)), NUM_PREDICTIONS)
                runner.table.predictions[runner.table.verifier_slots[row, first:stop]] = best
                if sequence.wants_prompt_logprobs:
                    num_top = sequence.request.scoring.top_logprobs
                    scores = logprobs.compute(kernels, logits, kernels.upload(following), num_top)
                    prefill.unread.append((kernels.download(scores), partial(self._add_logprobs, sequence, first)))
            if num_rows := num_scored_rows(sequence, start, count):
                prefill.unread.append((kernels.download(next(sums)), partial(_add_attention, prefill, num_rows)))
            first_row += count

    def read(self, gainers: np.ndarray, results: Results) -> Iterator[tuple[int, int]]:
        """Finishes the prefills of the rows that have got their first token. It yields each, and its cached tokens."""
        for row, prefill in list(self._prefills.items()):
            is_finished = row in gainers
            while prefill.unread and (is_finished or prefill.unread[0][0].has_arrived()):
                download, use = prefill.unread.popleft()
                use(download.result())
            if is_finished:
                results.is_urgent = True
                self._finish(self._prefills.pop(row), results.result)
                yield row, prefill.num_cached_tokens

    def _finish(self, prefill: _Prefill, result: StepResult) -> None:
        attentions = self._runner.decoder.architecture.blocks(AttentionSpec)
        num_terms = prefill.num_scored_rows * max(1, sum(spec.num_heads for spec in attentions if spec.window is None))
        scores = None if prefill.attention is None else prefill.attention / num_terms
        table = self._logprobs.take(prefill.sequence.id)
        result.prefills[prefill.sequence.id] = PrefillResult(prefill.num_cached_tokens, table, scores)

    def _blocks(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows of a chunk whose logits are wanted although a token follows: each block's first, and the tokens."""
        runs: list[tuple[int, np.ndarray]] = []
        if sequence.wants_prompt_logprobs:
            runs += self._logprobs.runs(sequence, start, stop)
        elif sequence.request.drafting.aligns:
            inputs = sequence.prompt.encoder_inputs  # retrieval has no use for what follows a visual token
            first = max(start, inputs[-1].stop if inputs else 0)
            runs.append((first, np.array(sequence.prompt.token_ids[first + 1 : stop + 1])))
        for first, following in runs:
            for offset in range(0, len(following), _ROWS_AT_ONCE):
                yield first + offset, following[offset : offset + _ROWS_AT_ONCE]

    def _add_logprobs(self, sequence: Sequence, start: int, scores: np.ndarray) -> None:
        self._logprobs.add(sequence, start, logprobs.read(scores, sequence.request.scoring.top_logprobs))

    def _chunk_end(self, sequence: Sequence, start: int, stop: int) -> int:
        """Where a chunk of a prompt has to end, if not at `stop`."""
        prompt = sequence.prompt
        border = end_of_media(sequence) if self._runner.pages.states else 0
        if border and start <= border < stop:
            return border + 1  # a pass leaves one snapshot at most
        if self._runner.decoder.architecture.max_image_tokens:
            for index in prompt.inputs_within(stop - 1, stop):
                return prompt.encoder_inputs[index].stop
        return stop


def _needs_logits(sequence: Sequence) -> bool:
    return sequence.request.drafting.aligns or sequence.wants_prompt_logprobs


def _add_attention(prefill: _Prefill, num_rows: int, sums: np.ndarray) -> None:
    if prefill.attention is None:
        prefill.attention = np.zeros(len(prefill.sequence.prompt), np.float32)
    prefill.attention[: len(sums)] += sums
    prefill.num_scored_rows += num_rows
