from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton.language as tl

from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.selection import create_kernels
from specdec.models.batch import Segment
from specdec.models.cache_layout import MAX_TREE_SIZE
from tests.kernels.problems import ATTENTION_TOLERANCES, AttentionProblem, path_to, randn, tree_segment

pytestmark = pytest.mark.usefixtures("interpreter")

TREE = [-1, 0, -1, 1, 2, 4]


class CachedProblem(AttentionProblem):
    """Starts from cached keys: the interpreter would take minutes to prefill them."""

    NUM_SLOTS = 2400

    def __init__(self, kernels, heads, kv_heads, head_dim, dtype=torch.bfloat16, qk_norm=False):
        super().__init__(kernels, heads, kv_heads, head_dim, dtype, qk_norm)
        self.head_dim = head_dim

    def with_keys(self, slots, count):
        """Returns `slots`, having filled the first `count`."""
        cached = randn(count, 2, self.cache.shape[1], count, self.head_dim).to(self.cache.dtype)
        self.cache[:, :, slots[:count]] = torch.nn.functional.pad(cached, (0, self.cache.shape[3] - self.head_dim))
        return slots


def assert_matches(run, *shape, dtype=torch.bfloat16, qk_norm=False):
    actual, expected = (
        run(CachedProblem(k, *shape, dtype, qk_norm)) for k in (create_kernels("cuda"), ReferenceKernels())
    )
    torch.testing.assert_close(actual, expected, atol=ATTENTION_TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(
    ("shape", "dtype", "qk_norm"),
    [
        ((2, 2, 64), torch.float32, True),
        ((6, 2, 80), torch.bfloat16, True),
        ((7, 1, 128), torch.bfloat16, False),
        ((20, 1, 8), torch.float32, False),
    ],
)
def test_a_ragged_batch_matches_the_reference(shape, dtype, qk_norm):
    def run(problem):
        first, second, third, fourth = problem.slots(0).reshape(4, -1)
        segments = [
            Segment(problem.with_keys(first, 122)[:133], range(122, 133)),
            Segment(second[:2], range(2)),
            tree_segment(problem.with_keys(third, 381), 381, TREE),
            Segment(problem.with_keys(fourth, 70)[:71], [70]),
        ]
        return problem.run(range(20), segments, padding=2)

    assert_matches(run, *shape, dtype=dtype, qk_norm=qk_norm)


def test_more_chunks_than_parts_match_the_reference():
    def run(problem):
        with patch("specdec.kernels.cuda.attention._PART_PROGRAMS", 1):
            return problem.run_chain(range(2), problem.with_keys(problem.slots(0), 2238), 2238)

    assert_matches(run, 2, 1, 16, dtype=torch.float32)


def test_the_longest_branch_matches_the_reference():
    def run(problem):
        parents = [-1, -1, *range(1, MAX_TREE_SIZE - 1)]
        whole = tree_segment(problem.with_keys(problem.slots(0), 128 + MAX_TREE_SIZE), 129, parents)
        return problem.run([0], [Segment(whole.slots, whole.positions[-1:], parents)])

    assert_matches(run, 2, 1, 16, dtype=torch.float32)


@pytest.mark.parametrize("stem", [1, 125, 189, 381])
def test_a_tree_gets_the_bits_of_plain_decoding(stem):
    """Each tree straddles a border: of the body, of a block, or of a chunk."""
    problem, plain = (CachedProblem(create_kernels("cuda"), 3, 1, 32) for _ in range(2))
    slots = problem.with_keys(problem.slots(0), stem)
    tree = problem.run(range(len(TREE)), [tree_segment(slots, stem, TREE)], padding=2)

    slots = plain.with_keys(plain.slots(1), stem)
    for leaf in (3, 5):
        for depth, node in enumerate(path_to(leaf, TREE)):
            assert torch.equal(plain.run_chain([node], slots, stem + depth)[0], tree[node])


@pytest.mark.parametrize("window", [2, 50, 150, 300])
def test_a_window_matches_the_reference_and_gives_a_tree_the_bits_of_plain_decoding(window):
    def run_tree(problem):
        slots = problem.with_every_option(window).with_keys(problem.slots(0), 573)
        problem.forget(slots[: 574 - window])
        return problem.run(range(len(TREE)), [tree_segment(slots, 573, TREE)], padding=1)

    assert_matches(run_tree, 3, 1, 32, dtype=torch.float32)
    problem, plain = (CachedProblem(create_kernels("cuda"), 3, 1, 32) for _ in range(2))
    tree, slots = run_tree(problem), plain.with_every_option(window).with_keys(plain.slots(1), 573)
    for depth, node in enumerate(path_to(5, TREE)):
        assert torch.equal(plain.run_chain([node], slots, 573 + depth)[0], tree[node])


def test_neither_chunks_nor_neighbours_change_a_row():
    problem = CachedProblem(create_kernels("cuda"), 7, 1, 16)
    first, second = (problem.with_keys(slots, 180) for slots in problem.slots(0).reshape(2, -1))
    whole = problem.run_chain(range(20), first, 180)
    pieces = [problem.run_chain(range(3), second, 180)]
    beside = [Segment(first[:201], [200]), Segment(second[:200], range(183, 200))]
    pieces.append(problem.run([99, *range(3, 20)], beside)[1:])
    assert torch.equal(torch.cat(pieces), whole)


def test_a_pass_of_several_slabs_matches_the_reference():
    def run(problem):
        first, second = (problem.with_keys(slots, 130) for slots in problem.slots(0).reshape(2, -1))
        with patch("specdec.kernels.cuda.attention._SLAB", tl.constexpr(8)):
            return problem.run(
                range(19), [Segment(first[:135], range(130, 135)), Segment(second[:144], range(130, 144))]
            )

    assert_matches(run, 2, 1, 16, dtype=torch.float32)


def test_a_cache_may_have_more_elements_than_int32_counts():
    small, large = (CachedProblem(create_kernels("cuda"), 2, 1, 128) for _ in range(2))
    large.cache = large.kernels.new_cache(1, 1, 2**23 + 2**10, 128, torch.bfloat16)[0]  # mapped, but hardly touched
    slots = np.arange(131, dtype=np.int32)
    results = [p.run_chain([0], p.with_keys(slots + first, 130), 130) for p, first in ((small, 0), (large, 2**23))]
    assert torch.equal(*results)
