from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton.language as tl

from specdec.kernels.cache_rows import encode
from specdec.kernels.cuda import attention, trials
from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.selection import create_kernels
from specdec.models.cache_layout import MAX_TREE_SIZE
from specdec.models.segments import Segment
from tests.kernels.problems import ATTENTION_TOLERANCES, AttentionProblem, path_to, randn, tree_segment

pytestmark = pytest.mark.usefixtures("gpu_or_interpreter")

TREE = [-1, 0, -1, 1, 2, 4]


class CachedProblem(AttentionProblem):
    """Starts from cached keys: the interpreter would take minutes to prefill them."""

    NUM_SLOTS = 2400

    def __init__(self, kernels, heads, kv_heads, head_dim, dtype=torch.bfloat16, qk_norm=False):
        super().__init__(kernels, heads, kv_heads, head_dim, dtype, qk_norm)
        self.head_dim = head_dim

    def with_keys(self, slots, count):
        """Returns `slots`, having filled the first `count`."""
        keys = randn(count, 2, self.cache.shape[1], count, self.head_dim).to(self.cache.device)
        self.cache[:, :, slots[:count]] = encode(keys, self.cache)
        return slots


def assert_matches(run, *shape, dtype=torch.bfloat16, qk_norm=False):
    actual, expected = (
        run(CachedProblem(k, *shape, dtype, qk_norm)) for k in (create_kernels("cuda"), ReferenceKernels())
    )
    torch.testing.assert_close(actual, expected, atol=ATTENTION_TOLERANCES[dtype], rtol=0)
    return actual


def with_tasks(run, **settings):
    """What it returns, and which rows of its last pass were spread, with these of the module's constants."""
    lists, list_tasks = [], attention.rotate_and_cache

    def watched(*arguments):
        lists.append(list_tasks(*arguments))
        return lists[-1]

    with patch.multiple(attention, rotate_and_cache=watched, **settings):
        return run(), (lists[-1].first_parts[:-1] >= 0).tolist()


@pytest.mark.parametrize(
    ("shape", "dtype", "qk_norm"),
    [
        ((2, 2, 64), torch.float32, True),
        ((6, 2, 80), torch.bfloat16, True),
        ((7, 1, 128), torch.bfloat16, False),
        ((20, 1, 8), torch.float32, False),
        ((4, 2, 48), torch.int8, False),
    ],
)
def test_a_ragged_batch_matches_the_reference(shape, dtype, qk_norm):
    def run(problem):
        first, second, third, fourth = problem.slots(0).reshape(4, -1)
        segments = [
            Segment(problem.with_keys(first, 122)[:133], range(122, 133)),
            Segment(second[:2], range(2)),
            tree_segment(problem.with_keys(third, 189), 189, TREE),
            Segment(problem.with_keys(fourth, 520)[:521], [520]),
        ]
        return problem.run(range(20), segments, padding=2)

    assert_matches(run, *shape, dtype=dtype, qk_norm=qk_norm)


def test_padding_alone_writes_only_the_spare_slot():
    problem = CachedProblem(create_kernels("cuda"), 2, 1, 16)
    problem.run([], [], padding=2)
    assert problem.cache[:, :, :-1].isnan().all() and problem.cache[:, :, -1].isfinite().all()


def test_the_longest_branch_matches_the_reference():
    def run(problem):
        parents = [-1, -1, *range(1, MAX_TREE_SIZE - 1)]
        whole = tree_segment(problem.with_keys(problem.slots(0), 128 + MAX_TREE_SIZE), 129, parents)
        return problem.run([0], [Segment(whole.slots, whole.positions[-1:], parents)])

    assert_matches(run, 2, 1, 16, dtype=torch.float32)


@pytest.mark.parametrize(
    ("stem", "dtype"), [(1, torch.bfloat16), (125, torch.int8), (510, torch.bfloat16), (1022, torch.bfloat16)]
)
def test_a_tree_gets_the_bits_of_plain_decoding(stem, dtype):
    """Each tree straddles a border: of a block, of a chunk, or of a chunk while it is spread."""
    problem, plain = (CachedProblem(create_kernels("cuda"), 3, 1, 32, dtype) for _ in range(2))
    slots = problem.with_keys(problem.slots(0), stem)
    tree = problem.run(range(len(TREE)), [tree_segment(slots, stem, TREE)], padding=2)

    slots = plain.with_keys(plain.slots(1), stem)
    for leaf in (3, 5):
        for depth, node in enumerate(path_to(leaf, TREE)):
            assert torch.equal(plain.run_chain([node], slots, stem + depth)[0], tree[node])


@pytest.mark.parametrize("window", [2, 50, 64, 300])
def test_a_window_matches_the_reference_and_gives_a_tree_the_bits_of_plain_decoding(window):
    """With 64, the window's start crosses into the next chunk within the tree."""

    def run_tree(problem):
        slots = problem.with_every_option(window).with_keys(problem.slots(0), 573)
        problem.forget(slots[: 574 - window])
        return problem.run(range(len(TREE)), [tree_segment(slots, 573, TREE)], padding=1)

    assert_matches(run_tree, 3, 1, 32, dtype=torch.float32)
    problem, plain = (CachedProblem(create_kernels("cuda"), 3, 1, 32) for _ in range(2))
    tree, slots = run_tree(problem), plain.with_every_option(window).with_keys(plain.slots(1), 573)
    for depth, node in enumerate(path_to(5, TREE)):
        assert torch.equal(plain.run_chain([node], slots, 573 + depth)[0], tree[node])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_prompts_sums_in_registers_have_the_bits_of_spread_chunks(dtype):
    def run(problem=None):
        problem = problem or CachedProblem(create_kernels("cuda"), 2, 1, 16, dtype)
        slots = problem.with_every_option(None).with_keys(problem.slots(0), 1022)
        return problem.run_chain(range(4), slots, 1022)

    spread, rows = with_tasks(lambda: assert_matches(run, 2, 1, 16, dtype=dtype))
    assert rows == [True] * 4
    whole, rows = with_tasks(run, _BUSY_LANES=0, _FEW_ROWS=0)
    assert rows == [False] * 4
    overflowing, rows = with_tasks(run, _POOL_CHANNELS=8 * 16)  # the rows have 2, 2, 3 and 3 chunks
    assert rows == [True, True, True, False]
    assert torch.equal(whole, spread) and torch.equal(overflowing, spread)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("fault", [0, 1e-6])
def test_a_high_tile_that_changes_a_bit_is_left_unused(fault):
    def faulty(*arguments, programs, may_be_high):
        attention.attend(*arguments, programs, may_be_high)
        arguments[4][-1] += fault * may_be_high

    problem = CachedProblem(create_kernels("cuda"), 2, 1, 16)
    with (
        patch.multiple(trials, attend=faulty, HIGH_TILES={}, _TRIAL_PROMPT=3),
        patch.object(trials.logger, "warning") as warning,
        patch.object(attention, "_FEW_ROWS", 0),
        patch.object(attention, "_choose_tile", wraps=attention._choose_tile) as choose_tile,
    ):
        trials.try_high_tile(problem.kernels, 16, torch.bfloat16)
        problem.run_chain([0], problem.slots(0))
    assert warning.called == bool(fault)
    assert choose_tile.call_args.args[-1] == (not fault)


def test_neither_chunks_nor_neighbours_change_a_row():
    problem = CachedProblem(create_kernels("cuda"), 7, 1, 16)
    first, second = (problem.with_keys(slots, 180) for slots in problem.slots(0).reshape(2, -1))
    whole = problem.run_chain(range(20), first, 180)
    pieces = [problem.run_chain(range(3), second, 180)]
    beside = [Segment(first[:201], [200]), Segment(second[:200], range(183, 200))]
    with patch("specdec.kernels.cuda.attention_tasks._ROWS_AT_ONCE", tl.constexpr(8)):
        pieces.append(problem.run([99, *range(3, 20)], beside)[1:])
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(("heads", "kv_head"), [(range(4, 8), 1), (range(3, 4), 0)], ids=["2 ranks", "8 ranks"])
def test_a_head_has_the_same_bits_on_any_number_of_ranks(heads, kv_head):
    whole, rank = (
        CachedProblem(create_kernels("cuda"), *shape, 16, qk_norm=True) for shape in ((8, 2), (len(heads), 1))
    )
    slots = whole.with_keys(whole.slots(0), 600)
    rank.cache = whole.cache[:, [kv_head]].contiguous()
    rank.qkv = whole.qkv.unflatten(1, (-1, 16))[:, [*heads, 8 + kv_head, 10 + kv_head]].flatten(1)
    together, alone = (each.run_chain(range(9), slots, 600).unflatten(1, (-1, 16)) for each in (whole, rank))
    assert torch.equal(alone, together[:, heads])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_towers_attention_matches_the_reference_and_keeps_a_heads_bits(dtype):
    def run(kernels, first_head=0):
        operands = randn(0, 3, 70, 2, 24)[:, :, first_head:].to(kernels.device)
        return kernels.unmasked_attention(*operands, dtype).cpu()

    actual = run(create_kernels("cuda"))
    torch.testing.assert_close(actual, run(ReferenceKernels()), atol=ATTENTION_TOLERANCES[dtype], rtol=0)
    assert torch.equal(run(create_kernels("cuda"), first_head=1), actual[:, 1:])


def test_a_cache_may_have_more_elements_than_int32_counts():
    small, large = (CachedProblem(create_kernels("cuda"), 2, 1, 128) for _ in range(2))
    large.cache = large.kernels.new_cache(1, 1, 2**23 + 2**10, 128, torch.bfloat16)[0]  # mapped, but hardly touched
    slots = np.arange(131, dtype=np.int32)
    results = [p.run_chain([0], p.with_keys(slots + first, 130), 130) for p, first in ((small, 0), (large, 2**23))]
    assert torch.equal(*results)
