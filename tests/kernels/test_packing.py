"""The native packer writes the documented layout, with the reference's numbers."""

import pytest
import torch
from torch.nn.functional import pad

from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.cpu.packing import CompressedMatrix
from specdec.kernels.formats import BF16, FP32, INT4, INT5, INT8
from specdec.kernels.quantization import quantize_weights, split_groups
from tests.kernels.problems import randn

FORMATS = [FP32, BF16, INT8, INT4]


def in_panels(rows):
    return pad(rows.flatten(1), (0, 0, 0, -len(rows) % 32)).unflatten(0, (-1, 32))


def expand(matrix, instruction_set):
    """The planes that it would have as plain bf16."""
    tables, escapes, first_escapes = matrix.high_bytes
    lines = matrix.codes[0].transpose(0, 1).reshape(len(tables), -1, 3, 128)
    nibbles = torch.stack([lines[:, :, 2] & 15, lines[:, :, 2] >> 4], 2)
    highs = tables.gather(1, nibbles.flatten(1).long()).view(nibbles.shape)
    vector_bytes = {"avx2": 32, "avx512": 64, "amx": 64}.get(instruction_set.split("_")[0], 16)
    # [pairs of vectors, the line, runs of 16 bytes, the vector of the pair, 8 weights, low and high]
    weights = torch.stack([lines[:, :, :2], highs], -1).view(-1, 64 // vector_bytes, 2, vector_bytes // 16, 2, 8, 2)
    weights = weights.permute(0, 2, 1, 4, 3, 5, 6).reshape(len(first_escapes), -1, 2)
    for panel, first in zip(weights, first_escapes, strict=True):
        own = escapes[first:].tolist()
        for escape in own[: own.index(-1)]:
            panel[escape >> 8, 1] = escape & 255
    return weights.reshape(-1, 4, 128).transpose(0, 1)


def assert_holds(kernels, matrix, weight):
    bits = matrix.format.bits
    planes = expand(matrix, kernels.name) if isinstance(matrix, CompressedMatrix) else matrix.codes[0]
    if matrix.format.is_scaled:
        coded = quantize_weights(weight, matrix.format)
        values, expected_scales = in_panels(split_groups(coded.codes)), in_panels(coded.factors["scale"].values)
        assert torch.equal(matrix.factors["scale"].values.view(torch.int16), expected_scales.mT.view(torch.int16))
    else:
        values = in_panels(split_groups(weight.to(torch.float32 if bits == 32 else torch.bfloat16)))
    if bits == 4:
        low, high = (values + 8).unflatten(-1, (-1, 2, 4)).unbind(-2)
        values = (low | high << 4).flatten(-2)
    num_planes = 8 if bits == 8 else 4
    words = values.contiguous().view(torch.int32).unflatten(-1, (-1, num_planes))  # [panels, outputs, lines, planes]
    expected = words.permute(3, 0, 2, 1).flatten(1)
    assert torch.equal(planes.flatten(1).contiguous().view(torch.int32), expected)


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 1), (32, 64), (35, 45), (50, 300)])
def test_fused_slices_are_laid_out_as_one_matrix(cpu_kernels, weight_format, dtype, rows, inputs):
    first, second = randn(0, 2, rows, inputs + 5).to(dtype)[:, :, 3:-2]
    assert_holds(
        cpu_kernels,
        cpu_kernels.pack_fused([first, second[1:]], weight_format, gated=False),
        torch.cat([first, second[1:]]),
    )
    in_turn = torch.stack([first, second], 1).flatten(0, 1)
    assert_holds(cpu_kernels, cpu_kernels.pack_fused([first, second], weight_format, gated=True), in_turn)
    assert_holds(cpu_kernels, cpu_kernels.pack_fused([first.T], weight_format, gated=False), first.T)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_parts_may_differ_in_type(cpu_kernels, weight_format):
    parts = [randn(0, 20, 40).bfloat16(), randn(1, 20, 40)]
    assert_holds(cpu_kernels, cpu_kernels.pack_fused(parts, weight_format, gated=False), torch.cat(parts))


@pytest.mark.parametrize("weight_format", FORMATS)
def test_ties_zeros_and_extremes_round_as_in_the_reference(cpu_kernels, weight_format):
    halves = torch.arange(-15, 17) / 2
    rows = [
        halves,  # with 4 bits the scale is -1, so every other code is a tie
        halves.where(halves < 8, 127),  # and with 8 bits
        halves.where(halves > -7.5, -8),  # a peak of either sign
        torch.zeros(32),
        1 + torch.arange(32) / 256,  # ties of bf16
        *(randn(0, 32) * 10.0**exponent for exponent in (-44, -39, -37, 37)),
    ]
    weight = torch.stack(rows)
    assert_holds(cpu_kernels, cpu_kernels.pack_fused([weight], weight_format, gated=False), weight)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_nan_weight_spoils_its_output_alone(cpu_kernels, weight_format):
    weight = randn(0, 3, 32)
    weight.view(torch.int32)[1, 7] = 0x7FFFFFFF  # which rounding would carry over into -0
    out = torch.empty(1, 3)
    cpu_kernels.linear(torch.ones(1, 32), cpu_kernels.pack_fused([weight], weight_format, gated=False), out)
    assert out.isnan().tolist() == [[False, True, False]]


def test_five_bits_round_as_in_the_reference(cpu_kernels):
    weight = randn(0, 50, 96)
    weight[0, :32], weight[1] = torch.arange(-15, 17).where(torch.arange(32) % 2 == 1, 2.5), 0  # ties, and zeros
    rounded = torch.empty_like(weight)
    cpu_kernels.embed(torch.arange(50, dtype=torch.int32), cpu_kernels.pack_fused([weight], INT5, gated=False), rounded)
    assert torch.equal(rounded, quantize_weights(weight, INT5).dense())
    assert (rounded - weight).norm() < 0.05 * weight.norm()


@pytest.mark.parametrize("weight_format", [INT8, INT4])
def test_blocks_may_be_quantised_already(cpu_kernels, weight_format):
    weight = randn(0, 100, 45)
    blocks = [quantize_weights(rows, weight_format) for rows in weight.split(64)]
    assert_holds(cpu_kernels, cpu_kernels.pack(blocks, 100, 45, weight_format), weight)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([torch.ones(65, 32)], "more rows than outputs"),
        ([torch.ones(64, 33)], "shapes do not match"),
        ([torch.ones(5, 32), torch.ones(32, 32)], "must start at a panel"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(cpu_kernels, blocks, message):
    with pytest.raises(ValueError, match=message):
        cpu_kernels.pack(blocks, 64, 32, INT8)


def every_finite_bf16():
    numbers = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    return numbers[numbers.isfinite()][torch.randperm(65280, generator=torch.Generator().manual_seed(0))].view(-1, 340)


@pytest.mark.parametrize(
    "weight",
    [randn(0, 100, 1000), randn(0, 70, 300) * randn(1, 70, 1).mul(4).exp(), every_finite_bf16(), torch.zeros(3, 5)],
    ids=["usual", "rows of all sizes", "mostly escapes", "zeros"],
)
def test_compressing_bf16_changes_no_bit(cpu_kernels, weight):
    outputs, inputs = weight.shape
    results = []
    for compresses in False, True:
        kernels = CpuKernels(2, cpu_kernels.name, compresses=compresses)
        matrix = kernels.pack(weight.bfloat16().split(64), outputs, inputs, BF16)
        assert_holds(cpu_kernels, matrix, weight)
        rows = torch.empty(outputs, inputs)
        kernels.embed(torch.arange(outputs, dtype=torch.int32), matrix, rows)
        assert torch.equal(rows.view(torch.int32), weight.bfloat16().float().view(torch.int32))
        results.append(torch.empty(43, outputs))
        for x, out in zip(randn(2, 43, inputs).split([1, 13, 29]), results[-1].split([1, 13, 29]), strict=True):
            kernels.linear(x / 1e4, matrix, out)  # many rows share an expanded copy, and a few do without
    assert torch.equal(results[0].view(torch.int32), results[1].view(torch.int32))


@pytest.mark.parametrize("share_of_zeros", [0, 0.5])
def test_compressed_bf16_takes_a_quarter_less(share_of_zeros):
    weight = randn(0, 64, 2048) / 50
    weight[:, : int(2048 * share_of_zeros)] = 0  # as in a pruned model
    matrix = CpuKernels(1, compresses=True).pack_fused([weight], BF16, gated=False)
    bits = 8 * sum(tensor.nbytes for tensor in matrix.tensors) / weight.numel()
    assert bits == pytest.approx(12 + 1 / 8, abs=0.01)  # a table of 16 bytes serves 1,024 weights
