"""E4M3 weights with a scale for each tensor, row or block, as DeepSeek, Qwen and Meta publish them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from specdec.architectures.architecture import Quantization
from specdec.architectures.keys import Keys, require_one_of
from specdec.architectures.module_names import listed
from specdec.checkpoints.formats.coverage import Described, layers_except
from specdec.checkpoints.formats.scales import Shape, Tensors, check_group_size, read_factors
from specdec.kernels.coded import Coded
from specdec.kernels.formats import FP8

# For activations and the KV cache, and what the tensors show.
INERT_KEYS = """
    activation_scheme activation_scale_ub act_per_tensor kv_cache_scheme dequantize
    fmt scale_fmt weight_per_tensor is_checkpoint_fp8_serialized
"""


def describe(settings: Keys) -> Described:
    require_one_of("FP8's expert_dtype", settings.get("expert_dtype") or "fp8", "fp8")
    for size in settings.get("weight_block_size") or ():
        check_group_size(size)
    left_out = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    in_layers = layers_except(left_out, 8)
    is_added = listed(settings.get("modules_to_convert"))  # embeddings
    return Quantization("FP8", 8, 8, is_integer=False), lambda names: 8 if is_added(names) else in_layers(names)


def decode(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    # Despite its name, the first multiplies the weights too.
    scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"]
    return with_scales(tensors["weight"], scales, shape, settings.get("weight_block_size") or ())


def with_scales(weight: Tensor, scales: Tensor, shape: Shape, group_sizes: Collection[int]) -> Coded:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it holds {weight.dtype}, and of 8-bit floats only float8_e4m3fn is supported")
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}, and only floats are supported")
    return Coded(FP8, weight.view(torch.int8), read_factors(scales, None, shape, group_sizes, None))
