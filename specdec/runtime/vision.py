"""Turns the pieces of a prompt's media into rows of embeddings, as its prefill reaches them."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.models.gang import Gang
from specdec.models.vision.tower import VisionTower
from specdec.protocol.media import Piece
from specdec.protocol.steps import SequenceState

CACHE_BYTES = 256 << 20


class Vision:
    """Remembers the latest pieces, for a clip that comes back after its prefix has changed or gone."""

    def __init__(self, tower: VisionTower, kernels: Kernels, hidden_size: int, gang: Gang | None) -> None:
        self._tower = tower
        self._kernels = kernels
        self._hidden_size = hidden_size
        self._gang = gang
        self._encoded: OrderedDict[tuple[bytes | None, bytes], Tensor] = OrderedDict()
        self._num_bytes = 0
        if gang:
            gang.enrol(self)

    def products(self, sequence: SequenceState) -> int:
        """The multiplications that all its pieces take."""
        return sum(self._tower.products(piece) for _, piece in sequence.pieces)

    def embeddings(self, sequence: SequenceState, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """The runs of visual rows among these of the sequence, each by its distance from `start`."""
        runs, positions = [], sequence.original_positions(np.arange(start, stop))
        for index in sequence.pieces_within(int(positions[0]), int(positions[-1]) + 1):
            first_position, piece = sequence.pieces[index]
            first, last = np.searchsorted(positions, [first_position, first_position + piece.num_tokens])
            if first < last:
                tokens = self._kernels.upload(positions[first:last] - first_position)
                runs.append((int(first), self._encode(sequence, index)[tokens]))
        return runs

    def encode_together(self, pieces: list[Piece]) -> list[Tensor]:
        """One piece for each rank."""
        if not (gang := self._gang):
            return [self._tower.encode(piece) for piece in pieces]
        with gang.leading(self, "encode_together", pieces):
            empty = [torch.empty(p.num_tokens, self._hidden_size, device=self._kernels.device) for p in pieces]
            own = [self._tower.encode(piece) if rank == gang.rank else empty[rank] for rank, piece in enumerate(pieces)]
            return [gang.broadcast(embeddings, rank) for rank, embeddings in enumerate(own)]

    def _encode(self, sequence: SequenceState, index: int) -> Tensor:
        key = sequence.cache_key, sequence.pieces[index][1].digest
        if key not in self._encoded:
            upcoming = sequence.pieces[index : index + (self._gang.size if self._gang else 1)]
            missing = {(key[0], p.digest): p for _, p in upcoming if (key[0], p.digest) not in self._encoded}
            while self._num_bytes > CACHE_BYTES:
                self._num_bytes -= self._encoded.popitem(last=False)[1].nbytes
            for new_key, embeddings in zip(missing, self.encode_together(list(missing.values())), strict=True):
                self._encoded[new_key] = embeddings
                self._num_bytes += embeddings.nbytes
        self._encoded.move_to_end(key)
        return self._encoded[key]
