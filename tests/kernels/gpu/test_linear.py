from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from specdec.checkpoints.matrices import pack_matrix
from specdec.doctor.random_formats import random_coded
from specdec.kernels.activation import SILU, Weighting
from specdec.kernels.coded import WHOLE_ROW, Coded, Factor
from specdec.kernels.formats import FP8, FP8_BY_FP8, INT4
from specdec.kernels.interface import Experts
from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.selection import create_kernels
from specdec.precision import Precision
from tests.kernels.problems import (
    LEAVES,
    STYLE_CASES,
    TABLE_STYLES,
    look_up,
    look_up_style,
    multiply,
    randn,
    run_fp16,
    run_linear,
    run_on_ranks,
    run_style,
)

pytestmark = pytest.mark.usefixtures("gpu_or_interpreter")


class HopperReference(ReferenceKernels):
    def pack(self, blocks, outputs, inputs, weight_format):
        return super().pack(blocks, outputs, inputs, FP8_BY_FP8 if weight_format == FP8 else weight_format)


REFERENCE = HopperReference()


def assert_matches(run, tolerance):
    actual, expected = run(create_kernels("cuda")), run(REFERENCE)
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def tolerance(*precisions):
    """Where 4-bit weights meet bf16, the tensor cores need them rounded to it."""
    return 8e-3 if precisions[-1] is Precision.W4A16 or Precision.NF4 in precisions else 1e-5


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 32, 32), (3, 130, 45), (19, 40, 1120), (131, 34, 200)])
def test_linear_matches_the_reference(precision, rows, outputs, inputs):
    x = randn(0, rows, inputs)
    x[-1, :31] = 0
    x[0, 32:64] = 0
    assert_matches(lambda kernels: run_linear(kernels, precision, x, outputs), tolerance(precision))


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(("gated", "inputs"), [(False, 100), (True, 96)])
def test_fused_linear_matches_the_reference(precision, gated, inputs):
    x = randn(0, 5, inputs)
    assert_matches(
        lambda kernels: run_linear(kernels, precision, x, 134, fused=True, gated=gated), tolerance(precision)
    )


@pytest.mark.parametrize("stored", [Precision.W4A16, Precision.W4A8, Precision.NF4])
@pytest.mark.parametrize("activations", [Precision.W4A16, Precision.W4A8, Precision.W4A4])
def test_4_bit_weights_take_any_activations(stored, activations):
    x = randn(0, 3, 192)
    assert_matches(lambda k: run_linear(k, stored, x, 40, activations=activations), tolerance(stored, activations))


@pytest.mark.parametrize("codebook", [None, tuple(index**2 / 64 - 1 for index in range(16))])
def test_weights_that_bf16_holds_are_multiplied_exactly(codebook):
    codes = (4 * randn(0, 40, 160)).clamp(-8, 7).to(torch.int8)
    scales = (2 ** randn(1, 40, 5).round()).bfloat16()
    coded = Coded(replace(INT4, codebook=codebook), codes, {"scale": Factor(scales, 32)})

    def run(kernels):
        weight = kernels.pack([coded[:32, :], coded[32:, :]], 40, 160, coded.format)
        return multiply(kernels, randn(2, 3, 160), replace(weight, wanted_activation_bits=16))

    assert_matches(run, 1e-6)


@pytest.mark.parametrize(("style", "precision"), STYLE_CASES)
def test_checkpoints_formats_match_the_reference_and_are_row_invariant(style, precision):
    x = randn(0, 50, 672)
    together = run_style(create_kernels("cuda"), style, precision, x, 40)
    is_rounded = precision is Precision.W4A16 or style == "codebook"
    expected = run_style(REFERENCE, style, precision, x[:3], 40)
    assert (together[:3] - expected).norm() < (8e-3 if is_rounded else 1e-5) * expected.norm()
    assert torch.equal(run_style(create_kernels("cuda"), style, precision, x[7:8], 40), together[7:8])


@pytest.mark.parametrize("span", [32, 64, 128, WHOLE_ROW])
def test_fp8_weights_meet_fp8_activations_with_a_scale_for_each_row(span):
    """The rows differ widely in size, and the first has its peak in another task than its other channels."""
    x = randn(0, 4, 2100) * torch.tensor([[1], [1e-6], [1e6], [0]])
    x[0, -1] = 3000  # so that most of the row is subnormal
    scales = Factor(randn(1, 40, -(-2100 // span)), span)
    coded = replace(random_coded("FP8", 40, 2100), factors={"scale": scales})

    def run(kernels):
        return multiply(kernels, x, pack_matrix(kernels, [coded], Precision.BF16))

    assert_matches(run, 1e-5)
    unrounded = run(ReferenceKernels())
    assert 0.01 < (run(REFERENCE) - unrounded)[1].norm() / unrounded[1].norm() < 0.05


def test_without_fp8_tensor_cores_the_activations_keep_16_bits():
    kernels, x = create_kernels("cuda"), randn(0, 3, 672)
    kernels._capability = 8, 6
    actual, expected = (run_style(each, "FP8", Precision.BF16, x) for each in (kernels, ReferenceKernels()))
    assert (actual - expected).norm() < 8e-3 * expected.norm()


def test_fp8_experts_match_the_reference():
    def run(kernels):
        gate_up, down = (pack_matrix(kernels, [random_coded("FP8", 128, size)], Precision.BF16) for size in (64, 32))
        experts = Experts(2, (0, 2), 1, Weighting.SOFTMAX_OF_ALL, SILU, gate_up, down)
        x, logits = randn(0, 5, 64).to(kernels.device), randn(1, 5, 2).to(kernels.device)
        kernels.experts(x, logits, experts, out := torch.empty_like(x))
        return out.cpu()

    assert_matches(run, 1e-5)


def test_a_drafter_reads_the_high_nibbles():
    assert_matches(lambda k: run_style(k, "split int8", Precision.W8A8, randn(0, 3, 200), drafts=True), 1e-5)


@pytest.mark.parametrize("style", TABLE_STYLES)
def test_a_lookup_gives_a_checkpoints_own_values(style):
    actual, expected = look_up_style(create_kernels("cuda"), style, 300)
    torch.testing.assert_close(actual, expected, atol=1e-7 if style == "int8 by row" else 0, rtol=0)


def test_fp16_weights_are_not_rounded():
    actual, expected = run_fp16(create_kernels("cuda"), randn(0, 3, 100))
    assert ((actual - expected).norm(dim=0) <= 1e-6 * expected.norm(dim=0)).all()


@pytest.mark.parametrize("precision", sorted(set(Precision) - {Precision.W4A4}))  # which is for drafters only
def test_linear_is_row_invariant(precision):
    """The row counts reach every tile, and the sum over channels has two parts."""
    kernels, x = create_kernels("cuda"), randn(0, 130, 544)
    together = run_linear(kernels, precision, x, 20, fused=True, gated=True)
    for rows in (slice(7, 8), slice(40, 90)):
        assert torch.equal(run_linear(kernels, precision, x[rows], 20, fused=True, gated=True), together[rows])


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.W4A8])
def test_parts_sum_to_the_same_bits_in_one_program_as_in_many(precision):
    kernels, x = create_kernels("cuda"), randn(0, 2, 1600)
    spread = run_linear(kernels, precision, x, 130)
    with patch("specdec.kernels.cuda.parts.count_sharers", return_value=1) as choice:
        assert torch.equal(run_linear(kernels, precision, x, 130), spread)
    choice.assert_called_once()


@pytest.mark.parametrize(
    ("style", "precision", "sharers"),
    [(None, Precision.BF16, 2), ("FP8", Precision.BF16, 1), ("Q4_K", Precision.W4A8, 4), ("AWQ", Precision.W4A16, 8)],
)
def test_any_number_of_ranks_gives_the_same_bits(style, precision, sharers):
    kernels, x = create_kernels("cuda"), randn(0, 2, LEAVES[-1]) * torch.linspace(1, 9, LEAVES[-1])
    with patch("specdec.kernels.cuda.parts.count_sharers", return_value=sharers):
        whole = run_on_ranks(kernels, style, precision, x, 1)
    expected = run_on_ranks(REFERENCE, style, precision, x, 1)
    assert (whole - expected).norm() < tolerance(precision) * expected.norm()
    for size in 2, 8:
        assert torch.equal(run_on_ranks(kernels, style, precision, x, size), whole)


def test_a_share_of_the_outputs_is_cut_as_the_whole_is():
    kernels, x, weight = create_kernels("cuda"), randn(0, 1, 1024), randn(1, 256, 1024)
    with patch("specdec.kernels.cuda.parts.RESIDENT_PROGRAMS", 4):  # which the whole fills with one part
        whole = multiply(kernels, x, pack_matrix(kernels, [weight], Precision.BF16))
        share = pack_matrix(kernels, [weight[64:128]], Precision.BF16)
        for whole_outputs in 256, None:
            out = multiply(kernels, x, replace(share, whole_outputs=whole_outputs))
            assert torch.equal(out, whole[:, 64:128]) == bool(whole_outputs)


@pytest.mark.usefixtures("interpreter")
def test_eight_parts_sum_to_the_same_bits_in_any_order_of_arrival():
    kernels, x, enter = create_kernels("cuda"), randn(0, 2, 4200), InterpreterBuilder.set_grid_idx
    in_order = run_linear(kernels, Precision.BF16, x, 40)
    torch.testing.assert_close(in_order, run_linear(REFERENCE, Precision.BF16, x, 40))

    def enter_backwards(builder, *program):
        enter(builder, *(size - 1 - index for size, index in zip(builder.grid_dim, program, strict=True)))

    with patch.object(InterpreterBuilder, "set_grid_idx", enter_backwards):
        assert torch.equal(run_linear(kernels, Precision.BF16, x, 40), in_order)


@pytest.mark.parametrize("precision", sorted({precision.for_vocabulary for precision in Precision}))
def test_embed_matches_the_reference(precision):
    def run(kernels):
        return look_up(kernels, [0, 31, 32, 69, 5], pack_matrix(kernels, [randn(0, 70, 1100)], precision))

    assert torch.equal(run(create_kernels("cuda")), run(REFERENCE))


@pytest.mark.usefixtures("interpreter")
def test_threads_may_share_the_interpreter():
    def run(seed):
        return run_linear(create_kernels("cuda"), Precision.BF16, randn(seed, 3, 200), 70)

    with ThreadPoolExecutor(3) as threads:
        together = torch.stack(list(threads.map(run, range(3))))
    assert torch.equal(together, torch.stack(list(map(run, range(3)))))
