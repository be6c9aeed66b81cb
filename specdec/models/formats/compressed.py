"""The compressed-tensors format, which llmcompressor and `specdec quantize` write.

Its library takes seconds to import, and is asked only for what it alone knows: the schemes' defaults and its packing.
"""

from typing import Any

import torch

from specdec.errors import ConfigError
from specdec.kernels.coded import Coded
from specdec.kernels.formats import INT8, INTEGERS
from specdec.models.architecture import Quantization
from specdec.models.families.common import require_one_of
from specdec.models.formats import fp8
from specdec.models.formats.mxfp4 import decode_mxfp4
from specdec.models.formats.scales import (
    Shape,
    Tensors,
    check_group_size,
    code_bits,
    read_act_order,
    read_factors,
    scale_bits,
)

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")


def describe(settings: dict[str, Any]) -> Quantization:
    if settings.get("transform_config"):
        raise ConfigError("compressed-tensors' transforms, such as SpinQuant and QuIP, are not supported")
    require_one_of("the sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    require_one_of("quantization_status", settings.get("quantization_status", "compressed"), "compressed", "frozen")
    for group in (settings.get("config_groups") or {}).values():
        if isinstance(group, dict) and group.get("weights"):
            require_one_of("the compressed-tensors format", group.get("format") or settings.get("format"), *_FORMATS)
    schemes = _schemes(settings)
    if not schemes:
        raise ConfigError("its quantization_config has no group of quantised weights")
    for scheme in schemes:
        widths = INTEGERS if scheme.type == "int" else (4, 8)
        require_one_of(f"compressed-tensors' {scheme.type} num_bits", scheme.num_bits, *widths)
    for size in _group_sizes(schemes):
        check_group_size(size)

    narrowest = min(schemes, key=lambda scheme: scheme.num_bits)
    names = sorted({f"{'fp' if scheme.type == 'float' else 'int'}{scheme.num_bits}" for scheme in schemes})
    # Without the tensors it cannot be told how many weights each scheme has, so this is an upper bound.
    sizes = [each.num_bits + scale_bits(each.group_size, has_zero_points=not each.symmetric) for each in schemes]
    name = f"compressed-tensors {' and '.join(names)}"
    return Quantization(name, narrowest.num_bits, max(sizes), is_integer=narrowest.type == "int")


def decode(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    """Which scheme a module has shows in its tensors, so no pattern of `targets` needs matching."""
    from compressed_tensors.compressors.pack_quantized import unpack_from_int32

    schemes = _schemes(settings)
    group_sizes = _group_sizes(schemes)
    scales = tensors["weight_scale"]
    zero_points = tensors.get("weight_zero_point")
    packed = tensors.get("weight_packed")
    if packed is None and tensors["weight"].dtype != torch.int8:
        return fp8.with_scales(tensors["weight"], scales, shape, group_sizes)
    if packed is None:
        codes, weight_format = tensors["weight"], INT8
    elif packed.dtype == torch.uint8:
        return decode_mxfp4(packed, scales)
    else:
        bits = code_bits(packed.shape[1], shape[1], {scheme.num_bits for scheme in schemes if scheme.type == "int"})
        codes, weight_format = unpack_from_int32(packed, bits, torch.Size(shape)), INTEGERS[bits]
        if zero_points is not None and zero_points.dtype == torch.int32:
            zero_points = unpack_from_int32(zero_points, bits, scales.shape, packed_dim=0)
    if zero_points is None and not any(scheme.symmetric for scheme in schemes):
        raise KeyError("weight_zero_point")
    group_ids = read_act_order(tensors.get("weight_g_idx"), shape[1], scales.shape[-1] if scales.ndim else 1)
    return Coded(weight_format, codes, read_factors(scales, zero_points, shape, group_sizes, group_ids), group_ids)


def _schemes(settings: dict[str, Any]) -> list[Any]:
    from compressed_tensors.quantization import QuantizationArgs

    groups = (settings.get("config_groups") or {}).values()
    weights = [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]
    # The library has dropped `actorder: group`, which older checkpoints have, and versions differ in other keys.
    keys = ("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure")
    return [QuantizationArgs(**{key: fields[key] for key in keys if key in fields}) for fields in weights]


def _group_sizes(schemes: list[Any]) -> set[int]:
    return {size for scheme in schemes for size in scheme.block_structure or [scheme.group_size or -1] if size > 0}
