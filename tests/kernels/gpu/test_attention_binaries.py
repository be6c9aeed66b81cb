"""Attention at real shapes, compiled but not run."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specdec.kernels.interface import Heads, Norm
from specdec.models.segments import view_batch
from tests.kernels.gpu.compiler import compiled_for
from tests.kernels.gpu.test_compilation import BF16, MetaKernels, assert_fit, empty, named

KERNELS = {"_rotate_and_cache", "_attend", "_merge_parts"}


class Allocations(TorchDispatchMode):
    num_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.num_bytes += result.nbytes if "empty" in function.name() else 0
        return result


def attend(rows, heads=32, kv_heads=8, dtype=torch.bfloat16):
    """Returns the bytes of scratch memory."""
    kernels, norm = MetaKernels(), Norm(empty(128), 1e-6)
    cache, batch = kernels.new_cache(1, kv_heads, 999, 128, dtype)[0], view_batch(empty(10**5, dtype=torch.int32), rows)
    qkv, rotation, out = empty(rows, (heads + 2 * kv_heads) * 128), empty(99, 128), empty(rows, heads * 128)
    with Allocations() as allocations:
        kernels.attention(qkv, cache, batch, rotation, out, Heads(128, 0.1, norm, norm))
    return allocations.num_bytes


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, torch.bfloat16), (80, torch.int8), (90, torch.bfloat16), (90, torch.int8)]
)
def test_a_prompts_tile_and_decodings_fit_and_hand_the_tensor_cores_channels_alike(capability, dtype):
    with compiled_for(capability) as binaries:
        for rows in 1, 2048:
            attend(rows, dtype=dtype)
    assert_fit(binaries, capability, KERNELS)
    tiles = named(binaries, "_attend")
    assert len({each.operand_widths for each in tiles}) == 1
    assert not any(each.sum_lengths for each in tiles)
    assert all(re.search(BF16[capability], each.ptx) and "cp.async.cg" in each.ptx for each in tiles)


def test_every_rank_runs_the_same_three_binaries_which_wait_for_their_inputs():
    with compiled_for(90) as binaries:
        for heads, kv_heads in (32, 4), (16, 2), (8, 1), (4, 1), (1, 1):
            attend(3, heads, kv_heads)
    assert sorted(binary.name for binary in binaries) == sorted(KERNELS)
    assert all(binary.launches_early and binary.waits_first for binary in binaries)


def test_a_row_adds_only_four_integers_to_the_scratch_memory():
    with compiled_for(90):
        one, many = attend(1), attend(2048)
    assert many - one == 2047 * 16
    assert one < 70 << 20
