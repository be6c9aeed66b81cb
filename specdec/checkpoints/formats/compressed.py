"""The compressed-tensors format, which llmcompressor and `specdec quantize` write.

Its library takes seconds to import, and is asked only for what it alone knows: the schemes' defaults and its packing.
"""

from itertools import chain
from typing import Any

import torch

from specdec.architectures.architecture import Quantization
from specdec.architectures.keys import Keys, require_one_of, unsupported
from specdec.architectures.module_names import Names, matching
from specdec.checkpoints.formats import fp8
from specdec.checkpoints.formats.coverage import EMBEDDING, Described, ModuleBits
from specdec.checkpoints.formats.mxfp4 import decode_mxfp4
from specdec.checkpoints.formats.scales import (
    Shape,
    Tensors,
    check_group_size,
    code_bits,
    read_act_order,
    read_factors,
    scale_bits,
)
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded
from specdec.kernels.formats import INT8, INTEGERS

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
# Labels, and settings for the KV cache and for transformers' kernels.
INERT_KEYS = "version global_compression_ratio kv_cache_scheme run_compressed dequantize use_optimized_inference"
_INERT_GROUP_KEYS = "input_activations output_activations"
# How the codes were found, and what the tensors show.
_INERT_WEIGHT_KEYS = "observer observer_kwargs actorder scale_dtype zp_dtype"
_SCHEME_KEYS = ("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure")


def describe(settings: Keys) -> Described:
    if settings.get("transform_config"):
        raise ConfigError("compressed-tensors' transforms, such as SpinQuant and QuIP, are not supported")
    require_one_of("the sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    require_one_of("quantization_status", settings.get("quantization_status", "compressed"), "compressed", "frozen")
    usual_format = settings.get("format")
    targets = []
    for name, fields in (settings.get("config_groups") or {}).items():
        if not isinstance(fields, dict):
            raise unsupported("its quantization_config's config_groups", name, fields)
        group = Keys(fields)
        if group.get("weights"):
            require_one_of("the compressed-tensors format", group.get("format") or usual_format, *_FORMATS)
            targets.append(group.get("targets") or ["Linear"])
            where = f"its quantization_config's {name}"
            group.refuse_unread(where, _INERT_GROUP_KEYS)
            Keys(group["weights"]).refuse_unread(where, " ".join([*_SCHEME_KEYS, _INERT_WEIGHT_KEYS]))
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
    sizes = [each.num_bits + scale_bits(each.group_size, has_zero_points=not each.symmetric) for each in schemes]
    name = f"compressed-tensors {' and '.join(names)}"
    quantization = Quantization(name, narrowest.num_bits, max(sizes), is_integer=narrowest.type == "int")
    bits_by_target = {target: bits for group, bits in zip(targets, sizes, strict=True) for target in group}
    is_ignored = _by_target(dict.fromkeys(settings.get("ignore") or (), 1))
    bits_of = _by_target(bits_by_target)
    return quantization, lambda names: None if is_ignored(names) else bits_of(names)


def _by_target(values: dict[str, float]) -> ModuleBits:
    """A module's own name comes before a regular expression, and that before the name of its class."""
    patterns = [(matching([target[3:]]), values[target]) for target in sorted(values) if target.startswith("re:")]

    def value_of(names: Names) -> float | None:
        by_name = (values[name] for name in names if name in values)
        by_pattern = (value for matches, value in patterns if matches(names))
        by_class = values.get("Embedding" if names[0].endswith(EMBEDDING) else "Linear")
        return next(chain(by_name, by_pattern), by_class)

    return value_of


def decode(tensors: Tensors, shape: Shape, settings: dict[str, Any]) -> Coded:
    """Which scheme a module has shows in its tensors, so no pattern of `targets` needs matching."""
    from compressed_tensors.compressors.pack_quantized import unpack_from_int32

    schemes = _schemes(settings)
    group_sizes = _group_sizes(schemes)
    scales = tensors["weight_scale"]
    packed = tensors.get("weight_packed")
    if packed is None and tensors["weight"].dtype != torch.int8:
        return fp8.with_scales(tensors["weight"], scales, shape, group_sizes)
    if packed is not None and packed.dtype == torch.uint8:
        return decode_mxfp4(packed, scales)
    zero_points = tensors.get("weight_zero_point")
    if packed is None:
        codes, weight_format = tensors["weight"], INT8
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
    return [QuantizationArgs(**{key: fields[key] for key in _SCHEME_KEYS if key in fields}) for fields in weights]


def _group_sizes(schemes: list[Any]) -> set[int]:
    return {size for scheme in schemes for size in scheme.block_structure or [scheme.group_size or -1] if size > 0}
