"""Turns a prompt's media into rows of embeddings, as its prefill reaches them.

One frame can take a CPU many seconds. So the tower pauses between its layers, and goes on in the next step.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.models.vision.tower import VisionTower
from specdec.parallel.group import RankGroup
from specdec.progress import LoggedProgress
from specdec.protocol.media import EarlyInput, EncoderInput
from specdec.runtime.early_inputs import EarlyInputs
from specdec.runtime.pausable import Pausable, pause_if_due
from specdec.runtime.sequences import Sequence

_CACHE_BYTES = 256 << 20

Key = tuple[bytes, bytes]  # the tenant, and the input's digest


@dataclass
class _Encoding:
    """What the ranks are at work on."""

    sequence_id: int | None  # None before its prompt has arrived
    keys: list[Key]


class Vision:
    """Remembers the latest embeddings, for a clip that comes back after its prefix has changed or gone."""

    def __init__(self, tower: VisionTower, kernels: Kernels, width: int, group: RankGroup | None) -> None:
        self._kernels = kernels
        self._width = width
        self._group = group
        self._num_ranks = group.size if group else 1
        self.early_inputs = EarlyInputs(max_tokens=_CACHE_BYTES // (width * torch.float32.itemsize))
        self._encoded = LRUCache[Key, Tensor](_CACHE_BYTES, getsizeof=lambda rows: self._counted_bytes(len(rows)))
        self._encoding: _Encoding | None = None  # known to rank 0 alone
        self._shares: list[list[EncoderInput]] = []  # by rank
        self._own_share: Pausable[list[Tensor]] | None = None
        self._progress: dict[int | None, LoggedProgress] = {}
        self.use(tower)
        if group:
            group.enrol(self)

    def use(self, tower: VisionTower) -> None:
        """In place of any other, which must be at work on nothing."""
        self._tower = tower
        self._inputs_at_once = self._num_ranks * tower.frames_at_once
        self._encoded.clear()
        tower.before_each_product(pause_if_due)

    def products(self, sequence: Sequence) -> int:
        """The multiplications that all its encoder inputs take."""
        return sum(self._tower.products(placed.content) for placed in sequence.prompt.encoder_inputs)

    def warm_up(self) -> None:
        """Has this rank encode the largest input that there can be."""
        self._run_tower([self._tower.largest_input()])

    def encode_until(self, sequence: Sequence, start: int, stop: int, deadline: float) -> int:
        """Works on the inputs among these rows, and returns the row up to which they are ready."""
        for index, rows in sequence.prompt.inputs_among(start, stop):
            if not self._encode(sequence, index, deadline):
                return start + rows.start
            self._show_progress(sequence, index + 1)
        return stop

    def encode_early(self, arrived: list[EarlyInput], seconds: float) -> bool:
        """Works on inputs whose prompts are still to come, and returns whether any are left."""
        deadline = time.perf_counter() + seconds
        waiting = self.early_inputs.waiting
        for early in arrived:
            self.early_inputs.add(early)
        while waiting:
            upcoming = {early.key: early.content for early in islice(waiting, self._inputs_at_once)}
            if not self._encode_first(upcoming, None, deadline):
                return True
            waiting.popleft()
        return False

    def embeddings(self, sequence: Sequence, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """The runs of visual rows among these of the sequence, each by its distance from `start`."""
        runs = []
        positions = sequence.prompt.original_positions(np.arange(start, stop))
        for index, rows in sequence.prompt.inputs_among(start, stop):
            self._encode(sequence, index, math.inf)
            offsets = positions[rows] - sequence.prompt.encoder_inputs[index].start
            runs.append((rows.start, self._encoded[_key(sequence, index)][self._kernels.upload(offsets)]))
        return runs

    def release(self, sequence_id: int | None) -> None:
        """None stands for the early inputs."""
        self._progress.pop(sequence_id, None)
        if self._encoding and self._encoding.sequence_id == sequence_id:
            self._encoding = None
            self.begin([])

    # Every rank runs these two.

    def begin(self, inputs: list[EncoderInput]) -> None:
        """Gives each rank some of these, in place of what it was at work on."""
        with self._group.leading(self, "begin", inputs) if self._group else nullcontext():
            if self._own_share:
                self._own_share.cancel()
            size = math.ceil(len(inputs) / self._num_ranks)
            self._shares = [inputs[rank * size : (rank + 1) * size] for rank in range(self._num_ranks)]
            own = self._shares[self._group.rank if self._group else 0]
            self._own_share = Pausable(partial(self._run_tower, own)) if own else None

    def advance(self, seconds: float) -> list[Tensor] | None:
        """The embeddings of all the inputs, once every rank has finished."""
        group = self._group
        share = self._own_share
        with group.leading(self, "advance", seconds) if group else nullcontext():
            is_done = share.advance(seconds) if share else True
            if not group:
                return share.result() if share and is_done else None
            if not group.least(int(is_done)):
                return None
            results = []
            for rank, inputs in enumerate(self._shares):
                buffers = share.result() if share and rank == group.rank else self._empty_rows(inputs)
                results += [group.broadcast(rows, rank) for rows in buffers]
            return results

    def _counted_bytes(self, num_tokens: int) -> int:
        """However large they are, an input for each rank has to fit the cache."""
        return min(num_tokens * self._width * torch.float32.itemsize, _CACHE_BYTES // self._num_ranks)

    def _empty_rows(self, inputs: Iterable[EncoderInput]) -> list[Tensor]:
        return [torch.empty(content.num_tokens, self._width, device=self._kernels.device) for content in inputs]

    def _encode(self, sequence: Sequence, index: int, deadline: float) -> bool:
        upcoming = sequence.prompt.encoder_inputs[index : index + self._inputs_at_once]
        inputs = {_key(sequence, index + offset): placed.content for offset, placed in enumerate(upcoming)}
        return self._encode_first(inputs, sequence.id, deadline)

    def _encode_first(self, inputs: dict[Key, EncoderInput], sequence_id: int | None, deadline: float) -> bool:
        """Whether the first input is ready. The others go with it, and what has been begun is finished first."""
        while self._encoded.get(next(iter(inputs))) is None:
            seconds = deadline - time.perf_counter()
            if seconds <= 0:
                return False
            if not self._encoding:
                missing = [key for key in inputs if key not in self._encoded]
                totals = accumulate(self._counted_bytes(inputs[key].num_tokens) for key in missing)
                missing = missing[: bisect_right(list(totals), _CACHE_BYTES)]
                self.begin([inputs[key] for key in missing])
                self._encoding = _Encoding(sequence_id, missing)
            if results := self.advance(seconds):
                self._encoded.update(zip(self._encoding.keys, results, strict=True))
                self._encoding = None
        return True

    def _show_progress(self, sequence: Sequence, num_done: int) -> None:
        if sequence.id not in self._progress:
            total = len(sequence.prompt.encoder_inputs)
            self._progress[sequence.id] = LoggedProgress(total=total, desc="encoding media", unit="inputs", miniters=1)
        progress = self._progress[sequence.id]
        progress.update(max(0, num_done - progress.n))

    def _run_tower(self, inputs: list[EncoderInput]) -> list[Tensor]:
        device = self._kernels.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a new thread is on GPU 0
            return self._tower.encode_all(inputs)


def _key(sequence: Sequence, index: int) -> Key:
    return sequence.prompt.tenant, sequence.prompt.encoder_inputs[index].content.digest
