"""bitsandbytes' 4-bit matrices, read from its checkpoints or made by it on load."""

import json
import math
import re
import sys
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from specdec.architectures.architecture import Quantization
from specdec.architectures.keys import Keys
from specdec.checkpoints.formats.coverage import Described, layers_except
from specdec.checkpoints.formats.scales import Shape, Tensors
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded, Factor, signed
from specdec.kernels.formats import with_codebook
from specdec.precision import GROUP_SIZE

# For its 8-bit form, for the activations, and what each matrix's own state says.
INERT_KEYS = """
    _load_in_4bit llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_threshold
    bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_use_double_quant
"""
NF4_BLOCK_SIZE = 64
_ELEMENTS_AT_ONCE = 1 << 20
_STATE = re.compile(r"weight\.((nested_)?(absmax|quant_map)|quant_state.*)")


def describe(settings: Keys) -> Described:
    if not settings.get("load_in_4bit"):
        raise ConfigError("checkpoints quantised with 8-bit bitsandbytes are not supported, only its NF4 and FP4")
    quantization = Quantization(settings.get("bnb_4bit_quant_type", "fp4"), 4, 4.5, is_integer=False)
    return quantization, layers_except(settings.get("llm_int8_skip_modules"), quantization.bits_per_weight)


def decode_module(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded | Tensor:
    state = {name.removeprefix("weight."): tensors[name] for name in tensors if _STATE.fullmatch(name)}
    return decode(tensors["weight"], state)


def decode(packed: Tensor, state: Mapping[str, Tensor]) -> Coded | Tensor:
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
    span = math.gcd(block_size, channels)  # a block may run on into the next row
    scales = peaks.float().repeat_interleave(block_size // span)[: rows * channels // span].view(rows, -1)
    weight_format = with_codebook(settings["quant_type"], state["quant_map"])
    return Coded(weight_format, signed(_unpack(nibbles), 4).view(rows, channels), {"scale": Factor(scales, span)})


def quantize_nf4(weight: Tensor) -> Coded | Tensor:
    """What transformers makes of a matrix with `load_in_4bit` and `bnb_4bit_quant_type="nf4"`."""
    height = max(1, _ELEMENTS_AT_ONCE // weight.shape[1] // NF4_BLOCK_SIZE) * NF4_BLOCK_SIZE
    quantize = _functional().quantize_4bit
    blocks = [quantize(rows.contiguous(), blocksize=NF4_BLOCK_SIZE, quant_type="nf4") for rows in weight.split(height)]
    packed, states = zip(*blocks, strict=True)
    state = states[0]
    state.shape = weight.shape
    state.absmax = torch.cat([block_state.absmax for block_state in states])
    return decode(torch.cat(packed), state.as_dict(packed=True))


def quantize_nf4_columns(weight: Tensor, columns: slice, device: torch.device) -> Coded | Tensor:
    """A rank's part of `quantize_nf4(weight)`, from the blocks that hold it and no others."""
    width = weight.shape[1]
    start, stop, _ = columns.indices(width)
    first, last = 0, width
    if width % NF4_BLOCK_SIZE == 0:  # or else a block runs on into the next row
        first = start - start % NF4_BLOCK_SIZE
        last = stop + -stop % NF4_BLOCK_SIZE
    return quantize_nf4(weight[:, first:last].to(device))[:, start - first : stop - first]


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
