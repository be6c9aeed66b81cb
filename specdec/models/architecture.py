"""What the decoder needs to know of a checkpoint's config."""

from dataclasses import dataclass

import numpy as np

from specdec.precision import Precision


@dataclass(frozen=True)
class Architecture:
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_eps: float
    has_qk_norm: bool
    ties_embeddings: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    quantization: str | None = None  # of a bitsandbytes checkpoint: nf4 or fp4
    vision_family: str | None = None
    rope_sections: tuple[int, ...] | None = None  # M-RoPE: how many frequencies follow time, height and width

    def precision(self, configured: Precision) -> Precision:
        """A quantised checkpoint brings its own."""
        return Precision.NF4 if self.quantization else configured

    def rotation_table(self, length: int) -> np.ndarray:
        """Each position's cosines, then its sines."""
        return self._rotations(np.arange(length)[:, None])

    def rotation_rows(self, positions: np.ndarray) -> np.ndarray:
        """Rows like those of `rotation_table`, for M-RoPE's positions [3, rows]."""
        sections = self.rope_sections or (len(self.rope_frequencies),)
        axis_of_frequency = np.repeat(np.arange(len(sections)) % 3, sections)
        return self._rotations(positions[axis_of_frequency].T)

    def _rotations(self, positions: np.ndarray) -> np.ndarray:
        # The angles are fp32 products, as in training.
        angles = positions.astype(np.float32) * np.array(self.rope_frequencies, np.float32)
        angles = angles.astype(np.float64, order="C")
        rotations = np.hstack([np.cos(angles), np.sin(angles)])
        return (rotations * self.rope_scale).astype(np.float32)
