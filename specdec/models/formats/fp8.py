"""E4M3 weights with a scale for each tensor, row or block, as DeepSeek, Qwen and Meta publish them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from specdec.kernels.coded import Coded
from specdec.kernels.formats import FP8
from specdec.models.architecture import Quantization
from specdec.models.formats.scales import Shape, Tensors, check_group_size, read_factors


def describe(settings: dict[str, Any]) -> Quantization:
    for size in settings.get("weight_block_size") or ():
        check_group_size(size)
    return Quantization("FP8", 8, 8, is_integer=False)


def decode(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    # Despite its name, the first multiplies the weights too.
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    return with_scales(tensors["weight"], scales, shape, settings.get("weight_block_size") or ())


def with_scales(weight: Tensor, scales: Tensor, shape: Shape, group_sizes: Collection[int]) -> Coded:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it holds {weight.dtype}, and of 8-bit floats only float8_e4m3fn is supported")
    return Coded(FP8, weight.view(torch.int8), read_factors(scales, None, shape, group_sizes, None))
