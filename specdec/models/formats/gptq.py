"""GPTQ, as AutoGPTQ and GPTQModel save it, and AWQ, which differs in how it packs. Both lie [inputs, outputs]."""

from typing import Any

import torch
from torch import Tensor

from specdec.kernels.coded import Coded, signed, unpack_bits
from specdec.kernels.formats import INT4, INTEGERS
from specdec.models.architecture import Quantization
from specdec.models.families.common import require_one_of
from specdec.models.formats.scales import (
    Shape,
    Tensors,
    check_group_size,
    code_bits,
    read_act_order,
    read_factors,
    scale_bits,
)

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs among a word's nibbles


def describe_gptq(settings: dict[str, Any]) -> Quantization:
    require_one_of("GPTQ's checkpoint_format", _version(settings), "gptq", "gptq_v2")
    require_one_of("GPTQ's pack_dtype", settings.get("pack_dtype", "int32"), "int32")
    for bits in _all_values(settings, "bits"):
        require_one_of("GPTQ's bits", bits, 4, 8)
    for size in _all_values(settings, "group_size"):
        check_group_size(size)
    extra = scale_bits(settings["group_size"], has_zero_points=not settings.get("sym", True))
    return Quantization(f"{settings['bits']}-bit GPTQ", settings["bits"], settings["bits"] + extra)


def describe_awq(settings: dict[str, Any]) -> Quantization:
    require_one_of("AWQ's version", str(settings.get("version", settings.get("format", "gemm"))).lower(), "gemm")
    require_one_of("AWQ's bits", settings["bits"], 4)
    check_group_size(settings["group_size"])
    return Quantization("4-bit AWQ", 4, 4 + scale_bits(settings["group_size"], has_zero_points=True))


def decode_gptq(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    _, channels = shape
    bits = code_bits(len(tensors["qweight"]), channels, _all_values(settings, "bits"))
    codes = _unpack(tensors["qweight"].T, bits)[:, :channels]
    zero_points = tensors["qzeros"]
    if _version(settings) == "gptq":  # the first version stores each less one
        zero_points = zero_points + {4: 0x11111111, 8: 0x01010101}[bits]
    scales = tensors["scales"].T
    group_ids = read_act_order(tensors.get("g_idx"), channels, scales.shape[1])
    group_sizes = _all_values(settings, "group_size") - {-1}
    factors = read_factors(scales, _unpack(zero_points, bits).T, shape, group_sizes, group_ids)
    return Coded(INTEGERS[bits], codes, factors, group_ids)


def decode_awq(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    def by_output(name: str) -> Tensor:
        return _unpack(tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    factors = read_factors(tensors["scales"].T, by_output("qzeros"), shape, {settings["group_size"]} - {-1}, None)
    return Coded(INT4, by_output("qweight"), factors)


def _unpack(words: Tensor, bits: int) -> Tensor:
    packed = words.contiguous().view(torch.uint8)
    return signed(packed if bits == 8 else unpack_bits(packed, bits), bits)


def _version(settings: dict[str, Any]) -> str:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _all_values(settings: dict[str, Any], key: str) -> set[int]:
    """With those that GPTQModel's `dynamic` gives to some modules."""
    overrides = (settings.get("dynamic") or {}).values()
    return {settings[key], *(override[key] for override in overrides if override and key in override)}
