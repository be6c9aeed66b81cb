"""GPTQ, as AutoGPTQ and GPTQModel save it, and AWQ, which differs in how it packs. Both lie [inputs, outputs]."""

import re
from typing import Any

import torch
from torch import Tensor

from specdec.architectures.architecture import Quantization
from specdec.architectures.keys import Keys, require_one_of, unsupported
from specdec.architectures.module_names import Names, listed, matching
from specdec.checkpoints.formats.coverage import OUTPUT_LAYER, Described, is_table
from specdec.checkpoints.formats.scales import (
    Shape,
    Tensors,
    check_group_size,
    code_bits,
    read_act_order,
    read_factors,
    scale_bits,
)
from specdec.kernels.coded import Coded, signed, unpack_bits
from specdec.kernels.formats import INT4, INTEGERS

# How the codes were found (by GPTQModel, AutoGPTQ or Optimum, then by AutoRound), which kernels were to run them,
# and what the tensors show.
INERT_KEYS = """
    act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_* dataset hyb_act meta method mse
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block pack_impl pad_token_id
    static_groups tokenizer true_sequential
    amp autoround_version data_type enable_*_tuning enable_quanted_input gradient_accumulate_steps iters lr
    low_gpu_mem_usage minmax_lr n_samples nsamples provider quant_block_list scale_dtype seqlen to_quant_block_names
    train_bs use_quant_input act_bits act_data_type act_dynamic act_group_size act_sym
    backend disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse use_cuda_fp16
    use_exllama checkpoint_format format version q_group_size w_bit
    desc_act sym zero_point
"""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs among a word's nibbles


def describe_gptq(settings: Keys) -> Described:
    require_one_of("GPTQ's checkpoint_format", _version(settings), "gptq", "gptq_v2")
    return _describe(settings, "GPTQ", (4, 8), is_symmetric=settings.get("sym", True))


def describe_awq(settings: Keys) -> Described:
    version = settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm"
    require_one_of("AWQ's version", str(version).lower(), "gemm")
    if settings.get("backend") == "llm-awq":  # which packs in another way
        raise unsupported("its quantization_config", "backend", "llm-awq")
    return _describe(settings, "AWQ", (4,), is_symmetric=False)


def _describe(settings: Keys, name: str, widths: tuple[int, ...], *, is_symmetric: bool) -> Described:
    def bits_with(changes: Keys) -> float:
        bits, size = (changes.get(key, settings[key]) for key in ("bits", "group_size"))
        require_one_of(f"{name}'s bits", bits, *widths)
        require_one_of(f"{name}'s pack_dtype", changes.get("pack_dtype", "int32"), "int32")
        check_group_size(size)
        return bits + scale_bits(size, has_zero_points=not changes.get("sym", is_symmetric))

    usual_bits = bits_with(settings)
    # GPTQModel's `dynamic`: the first pattern that matches a module leaves it out, or gives it other settings.
    rules = []
    for pattern, fields in (settings.get("dynamic") or {}).items():
        changes = Keys(fields)
        bits = None if pattern.startswith("-:") else bits_with(changes)
        if bits:
            changes.refuse_unread(f"its quantization_config's dynamic {pattern!r}", INERT_KEYS)
        rules.append((matching([re.sub(r"^[-+]:", "", pattern)]), bits))
    is_left_out = listed(settings.get("modules_to_not_convert"))
    chosen = [module for step in settings.get("modules_in_block_to_quantize") or () for module in step]
    is_chosen = listed(chosen)
    has_output_layer = settings.get("lm_head")

    def bits_of(names: Names) -> float | None:
        is_covered = has_output_layer and OUTPUT_LAYER in names if is_table(names) else not chosen or is_chosen(names)
        if not is_covered or is_left_out(names):
            return None
        return next((bits for matches, bits in rules if matches(names)), usual_bits)

    return Quantization(f"{settings['bits']}-bit {name}", settings["bits"], usual_bits), bits_of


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

    group_sizes = _all_values(settings, "group_size") - {-1}
    factors = read_factors(tensors["scales"].T, by_output("qzeros"), shape, group_sizes, None)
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
