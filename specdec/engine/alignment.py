"""What the model predicted at each prompt position: a few ids for each cache slot, so a cached prefix keeps them."""

import numpy as np
import torch
from torch import Tensor

from specdec.engine.messages import SequenceState
from specdec.engine.runner import ModelRunner
from specdec.kernels.interface import Draw

_KEPT_TOKENS = 3
_ROWS_AT_ONCE = 256  # a row of logits may take over half a megabyte
_UNKNOWN = -1


class Alignment:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._count = min(_KEPT_TOKENS, runner.decoder.architecture.vocab_size)
        self._ranked = np.empty((runner.decoder.cache.spare_slot, self._count), np.int32)

    def rank(self, hidden: Tensor) -> Tensor:
        """The best tokens to follow each row."""
        decoder, blocks = self._runner.decoder, hidden.split(_ROWS_AT_ONCE)
        return torch.cat([decoder.kernels.rank(decoder.logits(b), [Draw()] * len(b), self._count)[0] for b in blocks])

    def store(self, slots: np.ndarray, ranked: np.ndarray | int = _UNKNOWN) -> None:
        """Must be told of every slot that is committed, or it would keep an earlier owner's tokens."""
        self._ranked[slots] = ranked

    def predictions(self, sequence: SequenceState, position: int) -> list[int]:
        ranked = self._ranked[self._runner.pages.table(sequence).slots[position - 1]].tolist()
        return [] if ranked[0] == _UNKNOWN else ranked
