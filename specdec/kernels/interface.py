"""What every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specdec.kernels.fusion import block_height, fused_blocks, fused_shape
from specdec.kernels.machine import available_memory
from specdec.kernels.quantization import Coded
from specdec.precision import Precision


@dataclass(frozen=True)
class Matrix:
    """Weights of shape [outputs, inputs], laid out as the back end that packed them likes.

    The 4-bit precisions share one layout, so changing `precision` among them changes only the activations.
    """

    precision: Precision
    outputs: int
    inputs: int
    tensors: tuple[Tensor, ...]
    is_rotated: bool = False  # by `quantization.rotate`, which `linear` then applies to the normalised input
    codebook: tuple[float, ...] | None = None  # what the 4-bit codes from -8 to 7 stand for, if not themselves


class Norm(NamedTuple):
    """RMS normalisation."""

    gain: Tensor
    eps: float


class AttentionBatch(NamedTuple):
    """Which keys each row attends to, as int32 tensors whose shapes depend on the row count alone.

    Sequence `s` owns rows `row_offsets[s]:row_offsets[s + 1]`, and its list of cache slots starts at
    `slots[slot_offsets[s]]`. A row sees the first `trunk_lengths[row]` slots of that list, then its
    branch, `slots[branch_offsets[row]:branch_offsets[row + 1]]`: those of its ancestors in a draft
    tree that the trunk does not hold, root first. The last key it sees is its own.

    Sequences past the last are empty. Rows past `row_offsets[-1]` are padding: they write to a spare
    slot, and their output is unspecified.
    """

    positions: Tensor  # [rows], into the rotation table
    write_slots: Tensor  # [rows]
    trunk_lengths: Tensor  # [rows]
    branch_offsets: Tensor  # [rows + 1]
    row_offsets: Tensor  # [rows + 1]
    slot_offsets: Tensor  # [rows + 1]
    slots: Tensor


class Draw(NamedTuple):
    """How to choose one row's token. The defaults are greedy and filter nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0


class Kernels(ABC):
    """The operators of a decoder on one device. Activations are contiguous fp32 [rows, channels].

    Every operator is row-invariant: the bits of a row's result depend on that row's inputs alone, not
    on the rows beside it, the thread count, or which slots hold its keys.
    """

    device: torch.device
    name: str  # the instruction set or GPU model
    build: str  # with `name`, all that decides a result's bits
    is_asynchronous = False  # whether reading a result on the host stalls the device
    default_max_rows = 128  # more would not raise the throughput, only the wait between tokens

    @abstractmethod
    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, precision: Precision) -> Matrix:
        """Lays out a matrix that arrives in blocks of rows, each but the last a multiple of 32 high.

        It quantises the blocks that are not `Coded` already.
        """

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        """Looks up rows of `table`, which has 8 bits or more."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        accumulate: bool = False,
    ) -> None:
        """Writes `norm(x) @ weight.T + bias` to `out`, or adds it with `accumulate`.

        With `gated`, outputs alternate between gate and up, and each pair gives `silu(gate) * up`.
        """

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: AttentionBatch,
        rotation: Tensor,
        out: Tensor,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        """Normalises and rotates queries and keys, caches keys and values, then attends.

        `cache` is one layer of `new_cache`. A row of `rotation` is a position's cosines, then its sines.
        """

    @abstractmethod
    def top_tokens(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's `count` best tokens (int32) and their scores, best first, ties to the lowest id.

        The first is the sampled token. A score is `(logit - the row's highest) / temperature + noise`, or
        at temperature 0 the logit itself. Top-k, top-p and min-p, in that order, give tokens the score
        -inf; each spares all the tokens tied at its border. `count` is at most the vocabulary's size.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """What turns each row's logits into log-probabilities."""

    def pack_fused(self, parts: Sequence[Tensor], precision: Precision, *, gated: bool) -> Matrix:
        """Packs `parts` as one matrix: stacked, or with `gated` row by row in turn."""
        outputs, inputs = fused_shape(parts)
        return self.pack(fused_blocks(parts, block_height(inputs), gated=gated), outputs, inputs, precision)

    def cache_width(self, head_dim: int) -> int:
        """The elements that one key or value takes in the cache."""
        return head_dim

    def unmasked_attention(self, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        """A vision tower's, over [patches, heads, channels]. The operands may be rounded to `dtype`."""
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)

    def new_cache(self, layers: int, kv_heads: int, slots: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised keys and values, shaped [layers, 2, kv_heads, slots, cache_width]."""
        shape = (layers, 2, kv_heads, slots, self.cache_width(head_dim))
        return torch.empty(shape, dtype=dtype, device=self.device)

    def cache_budget(self) -> int:
        """The bytes that KV caches may take by default, given what is free now."""
        return available_memory() // 2

    def upload(self, array: np.ndarray) -> Tensor:
        """Puts host data on the device without waiting for the device."""
        return torch.from_numpy(array)

    def padded_rows(self, rows: int) -> int:
        """The row count to run `rows` in, for a back end that captures only a few of them."""
        return rows

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """A faster `run`, which must do nothing but call `embed`, `linear` and `attention` on fixed buffers.

        Capturing may call `run`, so the buffers must hold a valid batch.
        """
        return run
