"""bitsandbytes' 4-bit matrices, read from its checkpoints or made by it on load."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from specdec.kernels.quantization import CODEBOOK_UNIT, GROUP_SIZE, Coded, split_groups

_NF4_BLOCK_SIZE = 64
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class CodebookMatrix:
    """A weight is `codebook[nibble]` times its group's scale. Slices as a tensor does, at group borders."""

    nibbles: Tensor  # uint8 [rows, channels / 2], the earlier channel in the high half
    scales: Tensor  # bf16 [rows, groups]
    codebook: tuple[float, ...]

    def __len__(self) -> int:
        return len(self.nibbles)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.nibbles), 2 * self.nibbles.shape[1]

    def __getitem__(self, index: tuple[slice, slice]) -> "CodebookMatrix | Tensor":
        rows, channels = index
        start, stop, _ = channels.indices(self.shape[1])
        if start % GROUP_SIZE or stop % GROUP_SIZE:
            return self.dense()[index]
        scales = self.scales[rows, start // GROUP_SIZE : stop // GROUP_SIZE]
        return replace(self, nibbles=self.nibbles[rows, start // 2 : stop // 2], scales=scales)

    def dense(self) -> Tensor:
        values = torch.tensor(self.codebook)[_unpack(self.nibbles).int()]
        return (split_groups(values) * self.scales[..., None]).flatten(1)


def as_coded(nibbles: Tensor, scales: Tensor) -> Coded:
    return Coded(split_groups(_unpack(nibbles).to(torch.int8) - 8), scales)


def decode(packed: Tensor, state: Mapping[str, Tensor]) -> CodebookMatrix | Tensor:
    """`state` holds the tensors that are saved beside the weight, by their last names.

    A matrix whose rows do not end at a group's border comes out dense.
    """
    settings_bytes = next(tensor for name, tensor in state.items() if name.startswith("quant_state"))
    settings = json.loads(settings_bytes.numpy().tobytes())
    rows, channels = settings["shape"]
    block_size = settings["blocksize"]
    peaks = state["absmax"]
    if "nested_absmax" in state:  # double quantisation
        outer = state["nested_absmax"].repeat_interleave(settings["nested_blocksize"])[: len(peaks)]
        peaks = state["nested_quant_map"][peaks.int()] * outer + settings["nested_offset"]
    nibbles = packed.flatten().view(torch.uint8)
    if channels % GROUP_SIZE:
        values = state["quant_map"][_unpack(nibbles).int()][: rows * channels]
        return (values * peaks.repeat_interleave(block_size)[: len(values)]).view(rows, channels)
    scales = peaks.bfloat16().repeat_interleave(block_size // GROUP_SIZE)[: rows * channels // GROUP_SIZE]
    codebook = (state["quant_map"].double() * CODEBOOK_UNIT).round() / CODEBOOK_UNIT
    return CodebookMatrix(nibbles.view(rows, -1), scales.view(rows, -1), tuple(codebook.tolist()))


def quantize_nf4(weight: Tensor) -> CodebookMatrix | Tensor:
    """What transformers makes of a matrix with `load_in_4bit` and `bnb_4bit_quant_type="nf4"`."""
    height = max(1, _ELEMENTS_AT_ONCE // weight.shape[1] // _NF4_BLOCK_SIZE) * _NF4_BLOCK_SIZE
    quantize = _functional().quantize_4bit
    blocks = [quantize(rows.contiguous(), blocksize=_NF4_BLOCK_SIZE, quant_type="nf4") for rows in weight.split(height)]
    packed, states = zip(*blocks, strict=True)
    state = states[0]
    state.shape = weight.shape
    state.absmax = torch.cat([block_state.absmax for block_state in states])
    return decode(torch.cat(packed), state.as_dict(packed=True))


def _unpack(nibbles: Tensor) -> Tensor:
    return torch.stack([nibbles >> 4, nibbles & 15], -1).flatten(-2)


@cache
def _functional() -> ModuleType:
    # On some processors its import runs code from the hub, unless it cannot find the `kernels` package.
    installed = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from bitsandbytes import functional
    finally:
        del sys.modules["kernels"]
        if installed:
            sys.modules["kernels"] = installed
    return functional
