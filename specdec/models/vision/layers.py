"""Stand-ins for the costly layers of transformers' vision towers, whose bits do not depend on the thread count.

PyTorch cuts an operator's work by the number of threads, and rounds differently at the cuts. So it is kept
to one thread, and its larger operators are cut here, by shape alone, and spread over a pool.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.activations import GELUTanh

from specdec.kernels.interface import Kernels, Matrix
from specdec.kernels.machine import default_threads

_ACTIVATIONS_AT_ONCE = 1 << 17  # stay in a core's cache
_MIN_KEYS_TO_SPREAD = 256


class PackedLinear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self._kernels = kernels
        self.matrix = matrix
        self.bias = bias
        self.weight = torch.empty(0)  # transformers casts inputs to its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.matrix.inputs).contiguous()
        out = rows.new_empty(len(rows), self.matrix.outputs)
        self._kernels.linear(rows, self.matrix, out, bias=self.bias)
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

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return self.activation(x)
        blocks = x.view(-1).split(_ACTIVATIONS_AT_ONCE)
        _spread(lambda index: self._overwrite(blocks[index]), len(blocks))
        return x

    def _overwrite(self, x: Tensor) -> None:
        if isinstance(self.activation, GELUTanh):
            # (1 + tanh(u)) / 2 is sigmoid(2u), which takes half the time.
            x.mul_(x.square().mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(8 / math.pi)).sigmoid_())
        else:
            x.copy_(self.activation(x))


def spread_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Unmasked attention over [pictures, heads, patches, channels], as transformers calls it."""
    if query.is_cuda or key.shape[2] < _MIN_KEYS_TO_SPREAD:
        return scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    out = query.new_empty(query.transpose(1, 2).shape)

    def attend(head: int) -> None:
        queries, keys, values = (tensor[:, head, None].contiguous() for tensor in (query, key, value))
        out[:, :, head] = scaled_dot_product_attention(queries, keys, values, scale=scaling)[:, 0]

    _spread(attend, query.shape[1])
    return out, None


@contextmanager
def one_torch_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _spread(work: Callable[[int], object], count: int) -> None:
    list(_pool().map(torch.inference_mode()(work), range(count)))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(default_threads(), "tower", initializer=torch.set_num_threads, initargs=(1,))
