"""Replacements for the costly layers of transformers' vision towers, whose bits do not depend on the thread count.

PyTorch cuts an operator's work by the number of threads, and rounds differently at the cuts. So it is kept
to one thread, and its activations are cut here, by shape alone, and spread over a pool.
"""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from specdec.kernels.activation import GELU_TANH
from specdec.kernels.interface import Kernels, Matrix
from specdec.kernels.machine import default_threads

_ACTIVATIONS_AT_ONCE = 1 << 17  # stay in a core's cache


class PackedLinear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.kernels = kernels
        self.matrix = matrix
        self.bias = bias
        self.attention_dtype = torch.float32 if matrix.activation_bits == 32 else torch.bfloat16
        self.weight = torch.empty(0)  # transformers casts inputs to its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.matrix.inputs).contiguous()
        out = rows.new_empty(len(rows), self.matrix.outputs)
        self.kernels.linear(rows, self.matrix, out, bias=self.bias)
        return out.view(*x.shape[:-1], -1)


class PackedPatches(nn.Module):
    """A convolution whose stride is its size, which is a linear layer over patches."""

    def __init__(self, linear: PackedLinear, patch_size: tuple[int, ...]) -> None:
        super().__init__()
        self.linear = linear
        self.weight = linear.weight
        self._patch_size = patch_size

    def forward(self, x: Tensor) -> Tensor:
        for axis, size in enumerate(self._patch_size, start=2):
            x = x.unfold(axis, size, size)
        channel_axis = len(self._patch_size) + 1
        return self.linear(x.movedim(1, channel_axis).flatten(channel_axis)).movedim(-1, 1)


class SpreadActivation(nn.Module):
    """Overwrites its input."""

    def __init__(self, activation: nn.Module, kernels: Kernels) -> None:
        super().__init__()
        self.activation = activation
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return self.activation(x)
        if isinstance(self.activation, GELUTanh):  # which our kernels have, as a gate
            rows = x.view(-1, x.shape[-1])
            self._kernels.gate(rows, rows.new_ones(x.shape[-1]).expand_as(rows), GELU_TANH)
        else:
            list(_pool().map(self._overwrite, x.view(-1).split(_ACTIVATIONS_AT_ONCE)))
        return x

    @torch.inference_mode()
    def _overwrite(self, x: Tensor) -> None:
        x.copy_(self.activation(x))


class WindowAttention(nn.Module):
    """Qwen2.5-VL's, which would make a call for each window. Here windows of one size are further heads of one call."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv = original.qkv
        self.proj = original.proj
        self._num_heads = original.num_heads

    def forward(self, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        query, key, value = self.qkv(x).view(len(x), 3, self._num_heads, -1).unbind(1)
        query, key = apply_rotary_pos_emb_vision(query, key, *position_embeddings)
        starts_by_size = defaultdict(list)
        for start, stop in pairwise(cu_seqlens.tolist()):
            starts_by_size[stop - start].append(start)
        out = torch.empty_like(value)
        for size, starts in starts_by_size.items():
            patches = (torch.arange(size)[:, None] + torch.tensor(starts)).to(x.device)  # [size, windows]
            q, k, v = (tensor[patches].flatten(1, 2) for tensor in (query, key, value))
            attended = self.qkv.kernels.unmasked_attention(q, k, v, self.qkv.attention_dtype)
            out[patches] = attended.unflatten(1, (len(starts), self._num_heads))
        return self.proj(out.flatten(1))


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Unmasked attention over [pictures, heads, patches, channels], on the kernels of the module's own matrices."""
    linear = next(child for child in module.modules() if isinstance(child, PackedLinear))
    dtype = linear.attention_dtype
    usual_scaling = query.shape[-1] ** -0.5
    if scaling != usual_scaling:
        query = query * (scaling / usual_scaling)
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    q, k, v = (tensor.permute(2, 0, 1, 3).flatten(1, 2) for tensor in (query, key, value))  # pictures are further heads
    attended = linear.kernels.unmasked_attention(q, k, v, dtype)
    return attended.unflatten(1, query.shape[:2]).transpose(0, 1).contiguous(), None


@contextmanager
def one_torch_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(default_threads(), "tower", initializer=torch.set_num_threads, initargs=(1,))
