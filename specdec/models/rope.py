"""Rotary position embeddings, as tables of cosines and sines."""

from dataclasses import dataclass, replace

import numpy as np

_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rope:
    """It turns two of a head's leading channels for each frequency."""

    frequencies: tuple[float, ...]
    scale: float = 1
    axes: tuple[int, ...] | None = None  # M-RoPE: whether each frequency follows time (0), height (1) or width (2)
    # LongRoPE: the frequencies for a context of more than `short_length` tokens.
    long_frequencies: tuple[float, ...] | None = None
    short_length: int = 0

    def for_context(self, length: int) -> "Rope":
        """transformers switches in mid-sequence, which would void the cached keys. A deployment keeps to one set."""
        if self.long_frequencies and length > self.short_length:
            return replace(self, frequencies=self.long_frequencies)
        return self

    def table(self, length: int) -> np.ndarray:
        """Each position's cosines, then its sines."""
        table = np.empty((length, 2 * len(self.frequencies)), np.float32)
        for start in range(0, length, _POSITIONS_AT_ONCE):
            stop = min(start + _POSITIONS_AT_ONCE, length)
            table[start:stop] = self._rotations(np.arange(start, stop)[:, None])
        return table

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Rows like those of `table`, for M-RoPE's positions [3, rows]."""
        axes = self.axes or (0,) * len(self.frequencies)
        return self._rotations(positions[list(axes)].T)

    def _rotations(self, positions: np.ndarray) -> np.ndarray:
        # The angles are fp32 products, as in training.
        angles = positions.astype(np.float32) * np.array(self.frequencies, np.float32)
        angles = angles.astype(np.float64, order="C")
        rotations = np.hstack([np.cos(angles), np.sin(angles)])
        return (rotations * self.scale).astype(np.float32)
