"""Whole passes at real shapes, compiled but not run. The meta device holds no data, so a pass that read any on
the host, which a CUDA graph forbids, would fail here too."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specdec.doctor.decoders import logits_of
from specdec.doctor.random_formats import STYLES, random_coded
from specdec.doctor.random_weights import RandomWeights
from specdec.doctor.sizes import REAL
from specdec.kernels.activation import GELU_TANH, Weighting
from specdec.kernels.coded import Factor
from specdec.kernels.cuda.backend import TritonKernels
from specdec.kernels.cuda.linear import COUNTERS
from specdec.kernels.cuda.packing import empty_matrix, with_factors
from specdec.kernels.formats import FP16, format_of
from specdec.kernels.interface import DeltaRule, Experts, Heads, Norm, StateBatch
from specdec.kernels.low_rank import MAX_RANK, Adaptation, AdapterTable
from specdec.models.cache_layout import CacheLayout
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache
from specdec.models.segments import Segment, view_batch
from specdec.models.weights import load_weights
from specdec.parallel.sharding import WHOLE
from specdec.precision import Precision
from tests.kernels.gpu.compiler import compiled_for

META = torch.device("meta")
BF16 = {80: r"mma\.sync\.aligned\.m16n8k16\.\S*f32\.bf16\.bf16", 90: r"wgmma\.mma_async\S*m64n\d+k16\.f32\.bf16\.bf16"}
INT8 = {80: r"mma\.sync\.aligned\.m16n8k32\.\S*s32\.s8\.s8", 90: r"wgmma\.mma_async\S*m64n\d+k32\.s32\.s8\.s8"}
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # the first is sm_86's and sm_89's, which get the same code
SPILLED_BYTES = 320

pytestmark = pytest.mark.parametrize("capability", [80, 90])


class MetaKernels(TritonKernels):
    def __init__(self):
        self.device, self.name, self._programs, self._pads_rows, self._graphs = META, "meta", 264, False, None
        self._counters = torch.zeros(COUNTERS, dtype=torch.int32, device=META)

    def launch(self, *arguments, **options):
        """The round's operators are compiled elsewhere."""

    def pack(self, blocks, outputs, inputs, weight_format):
        scales = {"scale": Factor(empty(0, dtype=torch.bfloat16), 32)} if weight_format.is_scaled else {}
        return with_factors(empty_matrix(outputs, inputs, weight_format, META), scales)


class MetaWeights(RandomWeights):
    def read(self, name, *shape):
        return torch.empty(shape, device=META)


def compile_passes(capability, precision, row_counts):
    kernels = MetaKernels()
    with compiled_for(capability) as binaries:
        for whole in [REAL.shapes["7B"]] if precision is Precision.FP32 else REAL.shapes.values():
            shape = replace(whole, layers=whole.layers[:1], ties_embeddings=True)
            weights = load_weights(MetaWeights(shape, META), shape, kernels, precision)
            layout = CacheLayout.of(shape, WHOLE, precision)
            cache = KVCache(layout, layout.sizes(REAL.cache_slots, 1, 2048), kernels)
            decoder = Decoder(shape, weights, kernels, cache, max_rows=2048, max_sequences=1, context_length=2048)
            for rows in row_counts:
                logits_of(decoder, [0] * rows, Segment(np.arange(rows), range(rows)))
    return binaries


def named(binaries, name):
    found = [binary for binary in binaries if binary.name == name]
    assert found
    return found


@pytest.mark.parametrize("precision", REAL.precisions)
def test_a_pass_compiles_and_fits(capability, precision):
    binaries = compile_passes(capability, precision, (1, 3, 64, 2048))
    assert max(binary.shared_bytes for binary in binaries) <= SHARED_BYTES[capability]
    assert max(binary.spilled_bytes for binary in binaries) <= SPILLED_BYTES
    assert not any(binary.fuses_products for binary in binaries)
    assert all(binary.launches_early == (capability == 90) for binary in named(binaries, "_product"))
    assert all(binary.waits_first for binary in binaries if binary.launches_early)


@pytest.mark.parametrize("precision", [precision for precision in REAL.precisions if precision is not Precision.FP32])
def test_products_and_attention_use_tensor_cores(capability, precision):
    binaries = compile_passes(capability, precision, (1, 64, 2048))
    instruction = (BF16 if precision.activation_bits == 16 else INT8)[capability]
    products = [
        binary for binary in named(binaries, "_product") if binary.constants["form"][1] == precision.weight_bits
    ]
    assert len(products) > 1
    assert all(re.search(instruction, binary.ptx) and "cp.async" in binary.ptx for binary in products)
    assert all(re.search(BF16[capability], binary.ptx) for binary in named(binaries, "_attend"))


def test_fp32_stays_off_the_tensor_cores(capability):
    binaries = compile_passes(capability, Precision.FP32, [1])
    assert {"_product", "_attend"} <= {binary.name for binary in binaries}
    assert not any("mma" in binary.ptx for binary in binaries)


@pytest.mark.parametrize("precision", REAL.precisions)
def test_only_tiles_follow_the_row_count(capability, precision):
    """Another binary may sum in another order. A product's tiles must hand the tensor cores channels alike.

    `_prepare` is the part of a product that many rows launch apart. Two numbers have only one sum.
    """
    one, many = (compile_passes(capability, precision, counts) for counts in ([1], (3, 16, 17, 64, 257, 2048)))
    assert named(many, "_product")
    assert {binary.name for binary in set(many) - set(one)} <= {"_product", "_prepare", "_attend"}
    assert set().union(*(each.sum_lengths for each in named(many, "_product") + named(many, "_prepare"))) == {2}
    if precision.activation_bits == 16:
        products = [
            binary for binary in named(many, "_product") if binary.constants["form"][1] == precision.weight_bits
        ]
        assert len({binary.operand_widths for binary in products}) == 1


def test_the_passes_that_are_captured_at_start_up_compile_all_that_any_other_needs(capability):
    sizes = {TritonKernels.padded_rows(SimpleNamespace(_pads_rows=True), rows) for rows in range(1, 2049)}
    at_start, later = (
        compile_passes(capability, Precision.BF16, each) for each in (sizes, (3, 17, 49, 129, 257, 2047))
    )
    assert set(later) <= set(at_start)


@pytest.mark.parametrize("precision", REAL.precisions)
def test_products_spill_nothing(capability, precision):
    """Before Hopper, those of decoding: there both operands of a large tile pass through the registers."""
    row_counts = (16, 64, 2048) if capability == 90 else (16, 64)
    products = named(compile_passes(capability, precision, row_counts), "_product")
    assert [(each.constants["tile_rows"], each.spilled_bytes) for each in products if each.spilled_bytes] == []


@pytest.mark.parametrize("style", [*STYLES, "high nibbles", "fp16"])
def test_checkpoints_formats_compile_for_the_tensor_cores(capability, style):
    kernels, x = MetaKernels(), torch.empty(1, 3584, device=META)
    if style == "fp16":
        weight = kernels.pack([], 3584, 3584, FP16)
    else:
        coded, order = random_coded(style if style in STYLES else "split int8", 1, 3584).in_groups()
        weight = with_factors(empty_matrix(3584, 3584, coded.format, META), coded.factors)
        weight = replace(weight, order=order if order is None else order.to(META))
        weight = weight if style in STYLES else weight.for_drafting(8)
    with compiled_for(capability) as binaries:
        kernels.linear(x, weight, x, norm=Norm(x[0], 1e-6))
        if style in ("Q6_K", "fp16"):
            kernels.embed(empty(1, dtype=torch.int32), weight, x)
    (product,) = named(binaries, "_product")
    assert re.search((BF16 if style in ("FP8", "codebook", "fp16") else INT8)[capability], product.ptx)
    assert product.shared_bytes <= SHARED_BYTES[capability]
    assert product.spilled_bytes <= (0 if style == "codebook" else SPILLED_BYTES)


def test_sampling_compiles_once_for_every_row_count(capability):
    kernels = MetaKernels()
    with compiled_for(capability) as binaries:
        for rows in (1, 3, 16):
            logits = torch.empty(rows, REAL.model.vocab_size, device=META)
            kernels.top_tokens(logits, kernels.greedy(rows), count=rows)
            kernels.log_sum_exp(logits)
    assert sorted(binary.name for binary in binaries) == ["_log_sum_exp", "_top_tokens"]
    assert not any(binary.spilled_bytes for binary in binaries)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def assert_fit(binaries, capability, names):
    assert names <= {binary.name for binary in binaries}
    assert all(binary.waits_first for binary in binaries if binary.launches_early)
    assert max(binary.shared_bytes for binary in binaries) <= SHARED_BYTES[capability]
    assert [(b.name, b.spilled_bytes) for b in binaries if b.spilled_bytes > SPILLED_BYTES] == []


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.W4A8])
def test_experts_route_and_multiply_on_the_device(capability, precision):
    """At Qwen3-30B-A3B's shape."""
    kernels, x = MetaKernels(), empty(8, 2048)
    matrices = [kernels.pack([], *shape, format_of(precision)) for shape in ((128 * 1536, 2048), (128 * 2048, 768))]
    with compiled_for(capability) as binaries:
        experts = Experts(128, tuple(range(0, 129, 16)), 8, Weighting.SOFTMAX_OF_CHOSEN, GELU_TANH, *matrices)
        kernels.experts(x, empty(8, 128), experts, x, norm=Norm(x[0], 1e-6), accumulate=True)
    assert_fit(binaries, capability, {"_route", "_list_pairs", "_add_up"})
    instruction = (BF16 if precision is Precision.BF16 else INT8)[capability]
    assert all(re.search(instruction, binary.ptx) for binary in named(binaries, "_expert_product"))


def test_adapters_multiply_on_the_tensor_cores_with_one_binary_for_any_rows(capability):
    kernels, table = MetaKernels(), AdapterTable(3, torch.bfloat16, META)
    weight = kernels.pack([], 4608, 3584, format_of(Precision.BF16))
    with compiled_for(capability) as binaries:
        for rows in 1, 2048:
            x, reduced, out = empty(rows, 3584), empty(rows, 8, 3, MAX_RANK), empty(rows, 4608)
            adaptation = Adaptation(table, *(empty(*shape, dtype=torch.int32) for shape in ((rows,), (3, 4), (9,))))
            kernels.shrink(x, adaptation, reduced)
            kernels.expand(reduced, adaptation, out)
            kernels.linear(x, weight, empty(rows, 4608), addend=out)
    assert_fit(binaries, capability, {"_product"})
    for name in "_shrink", "_expand":
        [binary] = named(binaries, name)
        assert re.search(r"mma\.sync\S*bf16", binary.ptx)


@pytest.mark.parametrize(("size", "writes_cache"), [(256, True), (512, False)])
def test_gemmas_wide_heads_compile(capability, size, writes_cache):
    kernels, norm = MetaKernels(), Norm(empty(size), 1e-6)
    cache, batch = kernels.new_cache(1, 2, 999, size, torch.bfloat16)[0], view_batch(empty(999, dtype=torch.int32), 8)
    heads = Heads(size, 1, norm, norm, norm, sinks=empty(8))
    with compiled_for(capability) as binaries:
        qkv = empty(8, (12 if writes_cache else 8) * size)
        kernels.attention(qkv, cache, batch, empty(99, size // 4), empty(8, 8 * size), heads)
    assert_fit(binaries, capability, {"_rotate_and_cache", "_attend", "_merge_parts"})


def test_the_delta_rule_and_the_small_operators_compile(capability):
    """At Qwen3.5's shape."""
    kernels, out = MetaKernels(), empty(8, 4096)
    rule = DeltaRule(16, 128, 32, 128, empty(4, 8192), empty(32), empty(32))
    storage = kernels.new_cache(1, 1, 99, 8256, torch.float32)[0], kernels.new_states(2, 32, 128, 128)
    batches = view_batch(empty(999, dtype=torch.int32), 8), StateBatch(*empty(4, 8, dtype=torch.int32))
    with compiled_for(capability) as binaries:
        kernels.delta_rule(empty(8, 8256), *storage, *batches, rule, out)
        kernels.rescale(out, out, norm=Norm(out[0], 1e-6), accumulate=True)
        kernels.gate(out, out, None)
        kernels.gate(out, out, GELU_TANH)
        kernels.soft_cap(out, 30)
    assert_fit(binaries, capability, {"_prepare_steps", "_walk", "_rescale", "_gate", "_soft_cap"})
