"""The number of threads decides how an operator is cut into tasks, and no bit of its result."""

import os
from pathlib import Path

import pytest
import torch

from specdec.kernels import machine
from specdec.kernels.cpu import backend, placement
from specdec.kernels.cpu.backend import CpuKernels, instruction_sets
from specdec.kernels.formats import BF16, INT8
from specdec.kernels.interface import Draw
from specdec.kernels.reference import ReferenceKernels
from specdec.models.segments import Segment
from specdec.precision import Precision
from tests.kernels.problems import (
    ATTENTION_TOLERANCES,
    LEAVES,
    AttentionProblem,
    DeltaProblem,
    mixed_draws,
    path_to,
    randn,
    run_experts,
    run_linear,
    run_on_ranks,
    run_style,
    tree_segment,
)

REFERENCE = ReferenceKernels()
TREE = [-1, 0, -1, 1, 0, 2, 5, 3, 6, 6]
needs_topology = pytest.mark.skipif(len(machine.allowed_cores()) < 2, reason="needs two cores, on Linux")


@pytest.fixture(scope="module", params=instruction_sets())
def teams(request):
    return [CpuKernels(threads, request.param) for threads in (1, 2, 7, 32)]


def on_any_threads(teams, run):
    first, *others = map(run, teams)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0, equal_nan=True)
    return first


def long_problem(kernels, dtype, window):
    """With a cache of 1,600 keys, which rows may take as their prompt's."""
    problem = AttentionProblem(kernels, 4, 2, 16, dtype, num_slots=1600)
    problem = problem.with_every_option(window) if window else problem
    width = problem.cache.shape[-1]
    if dtype == torch.int8:  # codes, and then a scale's bytes
        problem.cache[..., :-4] = (30 * randn(7, 2, 2, 1601, width - 4)).clamp(-127, 127)
        problem.cache[..., -4:] = torch.tensor([1 / 30]).view(torch.int8)
    else:
        problem.cache.zero_()[..., :16] = randn(7, 2, 2, 1601, 16)
    return problem, problem.slots(0)


# Each tree crosses the border of a span. The windows end within a span, and at its last key.
@pytest.mark.parametrize(
    ("stem", "window", "dtype"),
    [(254, None, torch.int8), (1277, None, torch.bfloat16), (1534, 769, torch.float32), (510, 2, torch.bfloat16)],
)
def test_long_attention_gives_a_row_the_same_bits_in_a_prompt_a_tree_and_alone(teams, stem, window, dtype):
    def run(kernels):
        problem, slots = long_problem(kernels, dtype, window)
        prompt = problem.run_chain(range(30), slots, stem - 30)
        tree = problem.run(range(200, 200 + len(TREE)), [tree_segment(slots, stem, TREE)])
        path = [*range(27, 30), *(200 + node for node in path_to(9, TREE))]
        alone = torch.cat([problem.run_chain([token], slots, stem - 3 + depth) for depth, token in enumerate(path)])
        return prompt, tree, alone, problem.run_chain(path, slots, stem - 3)

    prompt, tree, alone, chain = on_any_threads(teams, run)
    assert torch.equal(alone, torch.cat([prompt[27:], tree[path_to(9, TREE)]]))
    assert torch.equal(alone, chain)


@pytest.mark.parametrize("window", [None, 700])
def test_long_attention_matches_the_reference(teams, window):
    def run(kernels):
        problem, slots = long_problem(kernels, torch.float32, window)
        return problem.run(range(11), [tree_segment(slots, 1533, TREE), Segment(slots[[*range(300), -1]], [300])])

    torch.testing.assert_close(run(teams[-1]), run(REFERENCE), atol=ATTENTION_TOLERANCES[torch.float32], rtol=0)


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.W4A8, Precision.W4A4])
@pytest.mark.parametrize("rows", [1, 5, 50])
def test_products(teams, precision, rows):
    on_any_threads(teams, lambda kernels: run_on_ranks(kernels, None, precision, randn(0, rows, LEAVES[-1]), 1))
    on_any_threads(teams, lambda kernels: run_linear(kernels, precision, randn(0, rows, 4200), 34, fused=True))


def test_a_product_with_reordered_inputs(teams):
    on_any_threads(teams, lambda kernels: run_style(kernels, "act-order", Precision.W4A8, randn(0, 5, 1312)))


@pytest.mark.parametrize("rows", [1, 3])
def test_experts(teams, rows):
    on_any_threads(teams, lambda kernels: run_experts(kernels, Precision.W4A8, randn(0, rows, 4200), inner=8))


def test_the_delta_rule(teams):
    on_any_threads(teams, lambda kernels: DeltaProblem(kernels, 3, 70).run_tree_after_a_prompt(5, TREE))


@pytest.mark.parametrize("count", [1, 20, 1500])
def test_sampling_from_a_large_vocabulary(teams, count):
    logits, draws = 2 * randn(0, 14, 20001), mixed_draws(14)
    logits[7:] = logits[7:].round()  # ties
    logits[::5, :9000] = -torch.inf
    tokens, scores = on_any_threads(teams, lambda kernels: kernels.top_tokens(logits, draws, count))
    expected_tokens, expected_scores = REFERENCE.top_tokens(logits, draws, count)
    assert torch.equal(tokens[:, :20], expected_tokens[:, :20])
    torch.testing.assert_close(scores[:, :20], expected_scores[:, :20])


def test_a_nan_hides_no_other_token(teams):
    logits = randn(0, 2, 8192)
    logits[:, ::2048], logits[:, 4097] = torch.nan, 100
    draws = REFERENCE.draws([Draw(), Draw(temperature=1, top_p=0.9)])
    assert on_any_threads(teams, lambda kernels: kernels.top_tokens(logits, draws))[0].tolist() == [[4097]] * 2


@needs_topology
def test_helpers_are_pinned_and_the_caller_runs_anywhere():
    cores, allowed, before = machine.allowed_cores(), os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    kernels = CpuKernels(len(cores), cores=cores)
    helpers = set(os.listdir("/proc/self/task")) - before
    assert {core.processors for core in cores} <= {tuple(sorted(os.sched_getaffinity(int(each)))) for each in helpers}

    expected = run_linear(CpuKernels(1), Precision.BF16, randn(0, 2, 64), 2000)
    for core in cores[1], cores[0]:
        os.sched_setaffinity(0, core.processors)
        os.sched_setaffinity(0, allowed)
        assert torch.equal(run_linear(kernels, Precision.BF16, randn(0, 2, 64), 2000), expected)
        assert os.sched_getaffinity(0) == allowed


@needs_topology
@pytest.mark.parametrize("one_stream", [False, True])
@pytest.mark.parametrize("weight_format", [BF16, INT8], ids=["bf16", "int8"])
def test_weights_are_placed_on_their_readers_node_and_a_refusal_does_no_harm(monkeypatch, one_stream, weight_format):
    first, second = machine.allowed_cores()[:2]
    monkeypatch.setattr(backend, "has_several_nodes", lambda: True)
    prefer_node, stretches = placement._native.prefer_node, []
    monkeypatch.setattr(placement._native, "prefer_node", lambda *asked: stretches.append((asked, prefer_node(*asked))))
    kernels = CpuKernels(2, one_stream=one_stream, cores=[first, second._replace(node=999)])
    weight, x, outs = randn(0, 2048, 1024), randn(1, 1, 1024), torch.empty(2, 1, 2048)
    for each, out in zip((CpuKernels(1), kernels), outs, strict=True):
        each.linear(x, matrix := each.pack_fused([weight], weight_format, gated=False), out)
    assert torch.equal(*outs)

    for panels in *matrix.codes[0], *(factor.values for factor in matrix.factors.values()):
        for share, node in zip(panels.chunk(2), (first.node, 999), strict=True):
            middle = share[len(share) // 2].data_ptr()
            assert {asked[2] for asked, _ in stretches if asked[0] <= middle < asked[1]} == {node}
    assert not any(is_granted for asked, is_granted in stretches if asked[2] == 999)
    if any(is_granted for _, is_granted in stretches):  # a container may forbid it
        assert f"prefer:{first.node}" in Path("/proc/self/numa_maps").read_text()
