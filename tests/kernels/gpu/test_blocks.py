"""Experts, adapters, the delta rule and the small operators."""

import pytest
import torch

from specdec.checkpoints.formats.mxfp4 import decode_mxfp4
from specdec.checkpoints.matrices import pack_matrix
from specdec.kernels.activation import Weighting
from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.selection import create_kernels
from specdec.precision import Precision
from tests.kernels.problems import (
    ADAPTER_SLOTS,
    DeltaProblem,
    multiply,
    path_to,
    randn,
    run_adapted,
    run_experts,
    run_small_operators,
)

pytestmark = pytest.mark.usefixtures("gpu_or_interpreter")

TREE = [-1, 0, -1, 1, 2, 4]


@pytest.mark.parametrize(
    ("precision", "weighting"),
    [*((Precision.FP32, weighting) for weighting in Weighting), (Precision.BF16, 0), (Precision.W4A8, 0)],
)
def test_experts_match_the_reference_and_are_row_invariant(precision, weighting):
    kernels, x, weighting = create_kernels("cuda"), randn(0, 36, 96), Weighting(weighting)
    together = run_experts(kernels, precision, x, weighting)
    expected = run_experts(ReferenceKernels(), precision, x, weighting)
    torch.testing.assert_close(together, expected, atol=1e-5 if precision is Precision.FP32 else 1e-2, rtol=0)
    assert torch.equal(run_experts(kernels, precision, x[-1:], weighting), together[-1:])


def test_a_row_of_nans_leaves_the_others_alone():
    kernels, x = create_kernels("cuda"), randn(0, 2, 32)
    expected = run_experts(kernels, Precision.FP32, x)
    x[0] = torch.nan
    assert torch.equal(run_experts(kernels, Precision.FP32, x)[1], expected[1])


@pytest.mark.parametrize(("dtype", "gated", "bound"), [(torch.float32, True, 2e-5), (torch.bfloat16, False, 4e-2)])
def test_adapters_match_the_reference_and_are_row_invariant(dtype, gated, bound):
    """Beside bf16 weights, the tensor cores take the activations in bf16 too."""
    kernels, x = create_kernels("cuda"), randn(0, len(ADAPTER_SLOTS), 205)
    together = run_adapted(kernels, dtype, x, ADAPTER_SLOTS, gated=gated)
    expected = run_adapted(ReferenceKernels(), dtype, x, ADAPTER_SLOTS, gated=gated)
    torch.testing.assert_close(together, expected, atol=bound, rtol=1e-5)
    for row in 3, 9:
        assert torch.equal(run_adapted(kernels, dtype, x[[row]], [ADAPTER_SLOTS[row]], gated=gated)[0], together[row])


def test_mxfp4_keeps_its_numbers():
    blocks = torch.arange(32 * 16).byte().view(32, 1, 16)
    kernels, weight = create_kernels("cuda"), decode_mxfp4(blocks, 110 + blocks[:, :1, 0] // 8)
    out = multiply(kernels, torch.eye(32), pack_matrix(kernels, [weight], Precision.NF4))
    assert torch.equal(out.T, weight.dense())


def test_the_small_operators_match_the_reference():
    x = 4 * randn(0, 2, 1100)
    x[0, :2] = torch.tensor([-200, 200])
    actual, expected = (run_small_operators(kernels, x) for kernels in (create_kernels("cuda"), ReferenceKernels()))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def test_the_delta_rule_matches_the_reference_and_gives_a_tree_the_bits_of_plain_decoding():
    prefill, tree = DeltaProblem(create_kernels("cuda"), 1).run_tree_after_a_prompt(5, TREE)
    torch.testing.assert_close((prefill, tree), DeltaProblem(ReferenceKernels(), 1).run_tree_after_a_prompt(5, TREE))
    for leaf in 3, 5:
        path = path_to(leaf, TREE)
        plain = DeltaProblem(create_kernels("cuda"), 1).decode([*range(5), *(100 + node for node in path)])
        assert torch.equal(plain, torch.cat([prefill, tree[path]]))
