"""Rotary position embeddings, as tables of cosines and sines."""

from dataclasses import dataclass

import numpy as np

_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rope:
    """It turns two of a head's leading channels for each frequency."""

    frequencies: tuple[float, ...]
    scale: float = 1
    axes: tuple[int, ...] | None = None  # M-RoPE: whether each frequency follows time (0), height (1) or width (2)
    # LongRoPE: the frequencies for all the tokens of a sequence that has more than `short_length`.
    long_frequencies: tuple[float, ...] | None = None
    short_length: int = 0
    # Ministral 3's: the queries grow by this times the logarithm of the number of spans that have begun.
    query_growth: float = 0
    growth_span: int = 1

    @property
    def num_short_positions(self) -> int:
        return 0 if self.long_frequencies in (None, self.frequencies) else self.short_length

    def table(self, length: int, num_long: int = 0) -> np.ndarray:
        """Each position's cosines, sines and any factor on its queries. Then `num_long` rows of a long sequence."""
        table = np.empty((length + num_long, 2 * len(self.frequencies) + bool(self.query_growth)), np.float32)
        num_short = min(self.num_short_positions, length)
        long_frequencies = self.long_frequencies or self.frequencies
        self._fill(table[:num_short], 0, self.frequencies)
        self._fill(table[num_short:length], num_short, long_frequencies)
        self._fill(table[length:], 0, long_frequencies)
        return table

    def rows(self, positions: np.ndarray) -> np.ndarray:
        """Rows like those of `table`, for M-RoPE's positions [3, rows]."""
        axes = self.axes or (0,) * len(self.frequencies)
        return self._rotations(positions[list(axes)].T, self.frequencies)

    def _fill(self, rows: np.ndarray, first_position: int, frequencies: tuple[float, ...]) -> None:
        for start in range(0, len(rows), _POSITIONS_AT_ONCE):
            block = rows[start : start + _POSITIONS_AT_ONCE]
            block[:] = self._rotations(first_position + start + np.arange(len(block))[:, None], frequencies)

    def _rotations(self, positions: np.ndarray, frequencies: tuple[float, ...]) -> np.ndarray:
        # The angles are fp32 products, as in training.
        angles = positions.astype(np.float32) * np.array(frequencies, np.float32)
        angles = angles.astype(np.float64, order="C")
        rotations = np.hstack([np.cos(angles), np.sin(angles)])
        rotations *= self.scale
        if self.query_growth:
            factors = 1 + self.query_growth * np.log1p(positions[:, :1] // self.growth_span)
            rotations = np.hstack([rotations, factors])
        return rotations.astype(np.float32)
