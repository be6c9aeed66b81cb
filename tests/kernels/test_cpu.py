import pytest
import torch

from specdec.checkpoints.matrices import Storage, pack_matrix
from specdec.doctor.random_formats import STYLES, random_coded
from specdec.errors import ConfigError
from specdec.kernels.activation import Weighting
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.cpu.graphs import POOL_BYTES
from specdec.kernels.formats import INT8
from specdec.kernels.quantization import quantize_weights, round_activations
from specdec.kernels.reference import ReferenceKernels
from specdec.models.segments import Segment
from specdec.precision import Precision
from tests.kernels.problems import (
    ADAPTER_SLOTS,
    ATTENTION_TOLERANCES,
    LEAVES,
    SHARED_CASES,
    STYLE_CASES,
    TABLE_STYLES,
    AttentionProblem,
    DeltaProblem,
    look_up_style,
    mixed_draws,
    path_to,
    randn,
    run_adapted,
    run_experts,
    run_fp16,
    run_linear,
    run_on_ranks,
    run_small_operators,
    run_style,
    tree_segment,
)

REFERENCE = ReferenceKernels()
HEAD_SHAPES = [(4, 4, 64), (9, 3, 64), (4, 2, 16), (6, 1, 80), (56, 1, 8)]
TREE = [-1, 0, -1, 1, 0, 2, 5, 3, 6, 6]


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 32, 32), (3, 70, 45), (13, 96, 576), (150, 34, 300)])
def test_linear_matches_the_reference(cpu_kernels, precision, rows, outputs, inputs):
    x = randn(0, rows, inputs)
    x[0, :32] = 0
    actual, expected = (run_linear(kernels, precision, x, outputs) for kernels in (cpu_kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, atol=1e-3 if precision.is_rotated else 1e-4, rtol=0)


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("gated", [False, True])
def test_fused_linear_matches_the_reference(cpu_kernels, precision, gated):
    x = randn(0, 5, 96 if gated else 100)
    actual, expected = (run_linear(k, precision, x, 70, fused=True, gated=gated) for k in (cpu_kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, atol=1e-3 if precision.activation_bits == 16 else 1e-4, rtol=0)


@pytest.mark.parametrize("precision", Precision)
def test_the_largest_products_do_not_overflow(cpu_kernels, precision):
    signs = torch.tensor([[1.0], [-1.0]])
    weight = signs.repeat(16, 64)
    weight[:, ::32] *= -1  # the peak takes the lowest code, so the rest take the highest
    outs = [torch.empty(2, 32), torch.empty(2, 32)]
    for kernels, out in zip((cpu_kernels, REFERENCE), outs, strict=True):
        kernels.linear(signs.repeat(1, 64), pack_matrix(kernels, [weight], precision), out)
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize(("style", "precision"), SHARED_CASES)
def test_any_number_of_ranks_gives_the_same_bits(cpu_kernels, style, precision):
    x = randn(0, 3, LEAVES[-1])
    whole, expected = (run_on_ranks(kernels, style, precision, x, 1) for kernels in (cpu_kernels, REFERENCE))
    assert (whole - expected).norm() < 1e-3 * expected.norm()
    for size in 2, 4, 8:
        assert torch.equal(run_on_ranks(cpu_kernels, style, precision, x, size), whole)


@pytest.mark.parametrize("precision", Precision)
def test_linear_is_row_invariant(cpu_kernels, precision):
    x = randn(0, 300, 320)
    together = run_linear(cpu_kernels, precision, x, 100, fused=True, gated=True)
    other_threads = CpuKernels(5, cpu_kernels.name)
    for rows in range(1, 35):
        part = run_linear(other_threads, precision, x[rows : 2 * rows], 100, fused=True, gated=True)
        assert torch.equal(part, together[rows : 2 * rows])


def test_many_rows_that_share_the_widening_of_their_weights_keep_their_bits(cpu_kernels):
    x, one_thread = randn(0, 72, 200), CpuKernels(1, cpu_kernels.name)
    few_at_a_time = torch.cat([run_linear(cpu_kernels, Precision.BF16, rows, 32) for rows in x.split(6)])
    for rows in range(60, 73):
        assert torch.equal(run_linear(one_thread, Precision.BF16, x[:rows], 32), few_at_a_time[:rows])


def test_torch_may_use_the_matrix_unit_between_two_products(cpu_kernels):
    """Both give AMX's registers shapes, which stay with the thread."""
    kernels, x = CpuKernels(1, cpu_kernels.name), randn(0, 21, 128)
    square = randn(1, 200, 200).bfloat16()
    theirs = square @ square
    ours = run_linear(kernels, Precision.BF16, x, 64)
    assert torch.equal(square @ square, theirs)
    assert torch.equal(run_linear(kernels, Precision.BF16, x, 64), ours)


@pytest.mark.parametrize("precision", Precision)
def test_shards_hold_the_same_numbers_as_the_whole(cpu_kernels, precision):
    weight, x = randn(0, 64, 192), randn(1, 3, 192)
    whole, summed, upper = torch.empty(3, 64), torch.zeros(3, 64), torch.empty(3, 24)
    cpu_kernels.linear(x, pack_matrix(cpu_kernels, [weight], precision), whole)
    for columns in (slice(0, 128), slice(128, 192)):
        shard = pack_matrix(cpu_kernels, [weight[:, columns]], precision)
        cpu_kernels.linear(x[:, columns].contiguous(), shard, summed, accumulate=True)
    cpu_kernels.linear(x, pack_matrix(cpu_kernels, [weight[40:]], precision), upper)
    torch.testing.assert_close(summed, whole)
    assert torch.equal(upper, whole[:, 40:])


@pytest.mark.parametrize("stored", [Precision.W4A16, Precision.W4A8, Precision.NF4])
@pytest.mark.parametrize("activations", [Precision.W4A16, Precision.W4A8, Precision.W4A4])
def test_4_bit_weights_take_any_activations(cpu_kernels, stored, activations):
    x = randn(0, 3, 128)
    actual, expected = (run_linear(k, stored, x, 40, activations=activations) for k in (cpu_kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    exact = run_linear(REFERENCE, Precision.FP32, x, 40)
    assert 0.05 < (actual - exact).norm() / exact.norm() < (0.16 if activations is Precision.W4A4 else 0.11)


@pytest.mark.parametrize("precision", sorted({precision.for_vocabulary for precision in Precision}))
def test_embed_matches_the_reference(cpu_kernels, precision):
    token_ids = torch.tensor([0, 31, 32, 69, 5], dtype=torch.int32)
    outs = [torch.empty(5, 72), torch.empty(5, 72)]
    for kernels, out in zip((cpu_kernels, REFERENCE), outs, strict=True):
        kernels.embed(token_ids, pack_matrix(kernels, [randn(0, 70, 72)], precision), out)
    assert torch.equal(*outs)


@pytest.mark.parametrize(("style", "precision"), STYLE_CASES)
@pytest.mark.parametrize("inputs", [45, 1312])
def test_checkpoints_formats_match_the_reference_and_are_row_invariant(cpu_kernels, style, precision, inputs):
    x = randn(0, 150, inputs)
    together = run_style(cpu_kernels, style, precision, x)
    expected = run_style(REFERENCE, style, precision, x[:5])
    assert (together[:5] - expected).norm() < 3e-4 * expected.norm()
    for rows in range(1, 10):
        assert torch.equal(run_style(cpu_kernels, style, precision, x[rows : 2 * rows]), together[rows : 2 * rows])


@pytest.mark.parametrize("style", TABLE_STYLES)
def test_a_lookup_gives_a_checkpoints_own_values(cpu_kernels, style):
    actual, expected = look_up_style(cpu_kernels, style, 300)
    # A zero point times an fp32 scale is the only product that is not exact.
    torch.testing.assert_close(actual, expected, atol=1e-7 if style == "int8 by row" else 0, rtol=0)


@pytest.mark.parametrize("style", STYLES)
def test_extreme_codes_do_not_overflow(cpu_kernels, style):
    coded = random_coded(style, 4, 64)
    half = 1 << coded.format.bits - 1
    coded.codes[:] = torch.tensor([[-half], [half - 2 if style == "FP8" else half - 1], [-half], [0]])
    coded.codes[2, 2::4] = coded.codes[2, 3::4] = coded.codes[1, 0]
    x = torch.tensor([[1.0] * 4, [-1.0] * 4, [1, 1, -1, -1], [-1, -1, 1, 1]]).repeat(1, 16)
    cpu_kernels.linear(x, pack_matrix(cpu_kernels, [coded], Precision.W4A8), out := torch.empty(4, 4))
    torch.testing.assert_close(out, x @ coded.dense().T, atol=1e-4, rtol=1e-4)


def test_fp16_weights_are_not_rounded(cpu_kernels):
    actual, expected = run_fp16(cpu_kernels, randn(0, 13, 100))
    assert ((actual - expected).norm(dim=0) <= 1e-6 * expected.norm(dim=0)).all()


def test_split_bytes_give_the_same_bits_and_a_drafter_their_high_nibbles(cpu_kernels):
    weight, x = randn(0, 70, 600), randn(1, 9, 600)
    whole = pack_matrix(cpu_kernels, [weight], Precision.W8A8)
    split = pack_matrix(cpu_kernels, [weight], Precision.W8A8, storage=Storage(splits_bytes=True))
    outs = torch.empty(3, 9, 70)
    for matrix, out in zip((whole, split, split.for_drafting(8)), outs, strict=True):
        cpu_kernels.linear(x, matrix, out)
    assert torch.equal(outs[0], outs[1])

    coded = quantize_weights(weight, INT8)
    middles = ((coded.codes & -16) + 7.5) * coded.factors["scale"].values.float().repeat_interleave(32, 1)[:, :600]
    expected = round_activations(x) @ middles.T
    assert (outs[2] - expected).norm() < 1e-3 * expected.norm() < (outs[2] - outs[0]).norm() / 50


@pytest.mark.parametrize("shape", HEAD_SHAPES)
@pytest.mark.parametrize(("dtype", "qk_norm"), [(torch.float32, True), (torch.bfloat16, False), (torch.int8, False)])
def test_attention_matches_the_reference(cpu_kernels, shape, dtype, qk_norm):
    def run(kernels):
        problem = AttentionProblem(kernels, *shape, dtype, qk_norm)
        first, second, third = problem.slots(0)[:600].reshape(3, -1)
        prefill = problem.run(range(100), [Segment(first[:70], range(70)), Segment(second[:30], range(30))])
        segments = [Segment(first[:71], [70]), tree_segment(second, 30, TREE), Segment(third[:1], [0])]
        return torch.cat([prefill, problem.run(range(100, 112), segments, padding=3)])

    torch.testing.assert_close(run(cpu_kernels), run(REFERENCE), atol=ATTENTION_TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 8), (64, 3, 80), (729, 2, 72)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unmasked_attention_matches_the_reference(cpu_kernels, shape, dtype):
    actual, expected = (k.unmasked_attention(*randn(0, 3, *shape), dtype) for k in (cpu_kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, atol=ATTENTION_TOLERANCES[dtype], rtol=0)


def test_attention_gives_a_prompt_the_same_bits_at_every_length(cpu_kernels):
    problem = AttentionProblem(cpu_kernels, 1, 1, 160, torch.bfloat16)
    slots = problem.slots(0)
    one_by_one = torch.cat([problem.run_chain([token], slots, token) for token in range(110)])
    for length in range(40, 110):
        assert torch.equal(problem.run_chain(range(length), slots), one_by_one[:length])


@pytest.mark.parametrize("shape", HEAD_SHAPES)
@pytest.mark.parametrize(
    ("stem", "dtype"), [*((stem, torch.bfloat16) for stem in (1, 29, 32, 63, 100)), (61, torch.int8)]
)
def test_attention_gives_a_tree_the_bits_of_plain_decoding(cpu_kernels, shape, stem, dtype):
    problem = AttentionProblem(cpu_kernels, *shape, dtype)
    slots = problem.slots(0)
    prefill = problem.run_chain(range(stem), slots)
    tree = problem.run(range(200, 200 + len(TREE)), [tree_segment(slots, stem, TREE)])

    plain = AttentionProblem(CpuKernels(1, cpu_kernels.name), *shape, dtype)
    slots = plain.slots(1)
    assert torch.equal(prefill, torch.cat([plain.run_chain([token], slots, token) for token in range(stem)]))
    for node in range(len(TREE)):
        steps = [plain.run_chain([200 + step], slots, stem + depth) for depth, step in enumerate(path_to(node, TREE))]
        assert torch.equal(steps[-1][0], tree[node])


@pytest.mark.parametrize("shape", [(4, 2, 16), (6, 1, 80)])
@pytest.mark.parametrize(
    ("window", "dtype"), [*((window, torch.bfloat16) for window in (1, 2, 33, 70)), (33, torch.int8)]
)
def test_a_window_matches_the_reference_and_gives_a_tree_the_bits_of_plain_decoding(cpu_kernels, shape, window, dtype):
    def run(kernels, dtype):
        problem = AttentionProblem(kernels, *shape, dtype).with_every_option(window)
        slots = problem.slots(0)
        prefill = problem.run_chain(range(93), slots)
        problem.forget(slots[: 94 - window])
        return prefill, problem.run(range(200, 200 + len(TREE)), [tree_segment(slots, 93, TREE)])

    torch.testing.assert_close(run(cpu_kernels, torch.float32), run(REFERENCE, torch.float32), atol=2e-5, rtol=0)
    prefill, tree = run(cpu_kernels, dtype)
    plain = AttentionProblem(cpu_kernels, *shape, dtype).with_every_option(window)
    slots = plain.slots(1)
    assert torch.equal(prefill, torch.cat([plain.run_chain([token], slots, token) for token in range(93)]))
    for node in range(len(TREE)):
        steps = [plain.run_chain([200 + step], slots, 93 + depth) for depth, step in enumerate(path_to(node, TREE))]
        assert torch.equal(steps[-1][0], tree[node])


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("weighting", Weighting)
def test_experts_match_the_reference(cpu_kernels, precision, weighting):
    actual, expected = (run_experts(k, precision, randn(0, 9, 96), weighting) for k in (cpu_kernels, REFERENCE))
    torch.testing.assert_close(actual, expected, atol=1e-5 if precision is Precision.FP32 else 1e-2, rtol=0)


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.W4A8])
def test_experts_are_row_invariant(cpu_kernels, precision):
    x = randn(0, 400, 70)  # some expert gets more rows than one task takes
    together, other_threads = run_experts(cpu_kernels, precision, x), CpuKernels(5, cpu_kernels.name)
    for rows in 1, 2, 7, 150:
        assert torch.equal(run_experts(other_threads, precision, x[-rows:]), together[-rows:])


@pytest.mark.parametrize(("dtype", "gated"), [(torch.float32, True), (torch.bfloat16, False)])
def test_adapters_match_the_reference_and_are_row_invariant(cpu_kernels, dtype, gated):
    x = randn(0, len(ADAPTER_SLOTS), 205)
    together = run_adapted(cpu_kernels, dtype, x, ADAPTER_SLOTS, gated=gated)
    expected = run_adapted(ReferenceKernels(), dtype, x, ADAPTER_SLOTS, gated=gated)
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=1e-5)
    for row in 1, 3, 9, 17:
        assert torch.equal(
            run_adapted(cpu_kernels, dtype, x[[row]], [ADAPTER_SLOTS[row]], gated=gated)[0], together[row]
        )


def test_the_small_operators_match_the_reference_and_are_row_invariant(cpu_kernels):
    x = 4 * randn(0, 500, 77)
    x[0, :2] = torch.tensor([-200, 200])
    together = run_small_operators(cpu_kernels, x)
    torch.testing.assert_close(together, run_small_operators(REFERENCE, x), atol=2e-5, rtol=1e-5)
    assert torch.equal(run_small_operators(cpu_kernels, x[:1])[[0, 5]], together[[0, 5], :1])


@pytest.mark.parametrize("stem", [2, 3, 37])
def test_the_delta_rule_matches_the_reference_and_gives_a_tree_the_bits_of_plain_decoding(cpu_kernels, stem):
    prefill, tree = DeltaProblem(cpu_kernels).run_tree_after_a_prompt(stem, TREE)
    torch.testing.assert_close((prefill, tree), DeltaProblem(REFERENCE).run_tree_after_a_prompt(stem, TREE))
    for leaf in 4, 7, 8, 9:
        path = path_to(leaf, TREE)
        plain = DeltaProblem(CpuKernels(1, cpu_kernels.name)).decode([*range(stem), *(100 + node for node in path)])
        assert torch.equal(plain, torch.cat([prefill, tree[path]]))


@pytest.mark.parametrize(("vocab_size", "count"), [(3, 3), (1001, 1), (1001, 20)])
def test_sampling_matches_the_reference(cpu_kernels, vocab_size, count):
    logits, draws = 2 * randn(0, 350, vocab_size), mixed_draws(350)
    logits[::3] = logits[::3].round()  # ties
    logits[::5, 1] = -torch.inf
    torch.testing.assert_close(cpu_kernels.top_tokens(logits, draws, count), REFERENCE.top_tokens(logits, draws, count))
    torch.testing.assert_close(cpu_kernels.log_sum_exp(logits), REFERENCE.log_sum_exp(logits))


def test_a_tie_goes_to_the_lowest_id(cpu_kernels):
    logits = torch.zeros(1, 100)
    logits[0, [83, 37, 99]] = 1
    assert cpu_kernels.top_tokens(logits, cpu_kernels.greedy(1), 4)[0].tolist() == [[37, 83, 99, 0]]


def test_a_captured_pass_sees_its_buffers_change(cpu_kernels):
    weight, x, out = pack_matrix(cpu_kernels, [torch.eye(32)], Precision.FP32), torch.zeros(2, 32), torch.empty(2, 32)
    replay = cpu_kernels.capture(lambda: cpu_kernels.linear(x, weight, out))
    x += 3
    replay()
    assert torch.equal(out, x)


@pytest.mark.parametrize("rows", [2, POOL_BYTES // 128])
def test_a_graph_repeats_both_kinds_of_operator_and_its_python_only_if_it_is_too_large(rows):
    kernels, calls = CpuKernels(2), []
    weight, x = pack_matrix(kernels, [torch.eye(32)], Precision.FP32), torch.zeros(rows, 32)
    best = torch.empty(rows, dtype=torch.int32)

    def stage():
        calls.append(None)
        out = x.new_empty(rows, 32)
        kernels.linear(x.flip(1), weight, out)
        best.copy_(kernels.top_tokens(out.neg_(), kernels.greedy(rows))[0][:, 0])

    graph = kernels.graph(stage)
    for token in 5, 9, 20:
        x[:, token] = -token
        graph()
        assert best.unique().tolist() == [31 - token]
    assert len(calls) == (2 if rows == 2 else 4)


def test_a_graph_refuses_to_hand_a_value_to_python():
    with pytest.raises(AssertionError, match="cannot hand"):
        CpuKernels(1).graph(torch.ones(1).item)()


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ConfigError, match="cannot run the sse9 kernels"):
        CpuKernels(1, "sse9")
