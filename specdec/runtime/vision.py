"""Turns a prompt's media into rows of embeddings, as its prefill reaches them.

One frame can take a CPU many seconds. So the tower pauses between its layers, and goes on in the next step.
"""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.models.gang import Gang
from specdec.models.vision.tower import VisionTower
from specdec.progress import LoggedProgress
from specdec.protocol.media import EncoderInput
from specdec.runtime.pausable import Pausable, pause_if_due
from specdec.runtime.sequences import SequenceState

_CACHE_BYTES = 256 << 20

Key = tuple[bytes, bytes]  # the tenant, and the input's digest


@dataclass
class _Encoding:
    """What the ranks are at work on, one input each."""

    sequence_id: int
    keys: list[Key]


class Vision:
    """Remembers the latest embeddings, for a clip that comes back after its prefix has changed or gone."""

    def __init__(self, tower: VisionTower, kernels: Kernels, width: int, gang: Gang | None) -> None:
        self._tower = tower
        self._kernels = kernels
        self._width = width
        self._gang = gang
        self._num_ranks = gang.size if gang else 1
        # However large they are, all the results of one encoding have to fit.
        largest_entry = _CACHE_BYTES // self._num_ranks
        self._encoded = LRUCache[Key, Tensor](_CACHE_BYTES, getsizeof=lambda rows: min(rows.nbytes, largest_entry))
        self._encoding: _Encoding | None = None  # known to rank 0 alone
        self._inputs: list[EncoderInput] = []
        self._own_share: Pausable[Tensor] | None = None
        self._progress: dict[int, LoggedProgress] = {}
        tower.before_each_product(pause_if_due)
        if gang:
            gang.enrol(self)

    def products(self, sequence: SequenceState) -> int:
        """The multiplications that all its encoder inputs take."""
        return sum(self._tower.products(placed.content) for placed in sequence.prompt.encoder_inputs)

    def rehearse(self) -> None:
        """Has this rank encode the largest input that there can be."""
        self._run_tower(self._tower.largest_input())

    def encode_until(self, sequence: SequenceState, start: int, stop: int, deadline: float) -> int:
        """Works on the inputs among these rows, and returns the row up to which they are ready."""
        for index, rows in sequence.prompt.inputs_among(start, stop):
            if not self._encode(sequence, index, deadline):
                return start + rows.start
            self._show_progress(sequence, index + 1)
        return stop

    def embeddings(self, sequence: SequenceState, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """The runs of visual rows among these of the sequence, each by its distance from `start`."""
        runs = []
        positions = sequence.prompt.original_positions(np.arange(start, stop))
        for index, rows in sequence.prompt.inputs_among(start, stop):
            self._encode(sequence, index, math.inf)
            offsets = positions[rows] - sequence.prompt.encoder_inputs[index].start
            runs.append((rows.start, self._encoded[_key(sequence, index)][self._kernels.upload(offsets)]))
        return runs

    def release(self, sequence_id: int) -> None:
        self._progress.pop(sequence_id, None)
        if self._encoding and self._encoding.sequence_id == sequence_id:
            self._encoding = None
            self.begin([])

    # Every rank runs these two.

    def begin(self, inputs: list[EncoderInput]) -> None:
        """Gives each rank one of these, in place of what it was at work on."""
        with self._gang.leading(self, "begin", inputs) if self._gang else nullcontext():
            if self._own_share:
                self._own_share.cancel()
            rank = self._gang.rank if self._gang else 0
            self._inputs = inputs
            self._own_share = Pausable(partial(self._run_tower, inputs[rank])) if rank < len(inputs) else None

    def advance(self, seconds: float) -> list[Tensor] | None:
        """The embeddings of all the inputs, once every rank has finished."""
        gang = self._gang
        share = self._own_share
        with gang.leading(self, "advance", seconds) if gang else nullcontext():
            is_done = share.advance(seconds) if share else True
            if not gang:
                return [share.result()] if share and is_done else None
            if not gang.least(int(is_done)):
                return None
            results = []
            for rank, content in enumerate(self._inputs):
                if share and rank == gang.rank:
                    rows = share.result()
                else:
                    rows = torch.empty(content.num_tokens, self._width, device=self._kernels.device)
                results.append(gang.broadcast(rows, rank))
            return results

    def _encode(self, sequence: SequenceState, index: int, deadline: float) -> bool:
        """Whether the input is ready. What another sequence has begun is finished first."""
        while self._encoded.get(_key(sequence, index)) is None:
            seconds = deadline - time.perf_counter()
            if seconds <= 0:
                return False
            encoding = self._encoding or self._begin_from(sequence, index)
            results = self.advance(seconds)
            if results:
                self._encoded.update(zip(encoding.keys, results, strict=True))
                self._encoding = None
        return True

    def _show_progress(self, sequence: SequenceState, num_done: int) -> None:
        if sequence.id not in self._progress:
            total = len(sequence.prompt.encoder_inputs)
            self._progress[sequence.id] = LoggedProgress(total=total, desc="encoding media", unit="inputs", miniters=1)
        progress = self._progress[sequence.id]
        progress.update(max(0, num_done - progress.n))

    def _begin_from(self, sequence: SequenceState, index: int) -> _Encoding:
        inputs = sequence.prompt.encoder_inputs
        upcoming = range(index, min(index + self._num_ranks, len(inputs)))
        missing = {_key(sequence, i): inputs[i].content for i in upcoming if _key(sequence, i) not in self._encoded}
        self.begin(list(missing.values()))
        self._encoding = _Encoding(sequence.id, list(missing))
        return self._encoding

    def _run_tower(self, content: EncoderInput) -> Tensor:
        device = self._kernels.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a new thread is on GPU 0
            return self._tower.encode(content)


def _key(sequence: SequenceState, index: int) -> Key:
    return sequence.prompt.tenant, sequence.prompt.encoder_inputs[index].content.digest
