"""Seeded kernel inputs, and how to run them on any back end."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from specdec.checkpoints.formats.bitsandbytes import quantize_nf4
from specdec.checkpoints.matrices import Storage, pack_matrix, pack_stack
from specdec.doctor.random_formats import STYLES, random_coded
from specdec.kernels.activation import GELU_TANH, SILU, Activation, Weighting
from specdec.kernels.cpu.packing import CompressedMatrix
from specdec.kernels.interface import DeltaRule, Draw, Experts, Heads, Norm, StateBatch
from specdec.kernels.leaves import add_in_pairs
from specdec.kernels.low_rank import MAX_RANK, NO_ADAPTER, Adaptation, AdapterTable, LowRank, in_panels
from specdec.kernels.reference import ReferenceKernels
from specdec.models.segments import Segment, StateUpdate, View, flatten, flatten_states, view_batch
from specdec.precision import Precision

TABLE_STYLES = [style for style in STYLES if style not in ("act-order", "codebook")]
STYLE_CASES = [(style, Precision.W4A8) for style in STYLES]
STYLE_CASES += [(style, Precision.W4A16) for style in ("Q4_0", "Q4_K", "AWQ", "act-order")]
# Beside any cache but fp32's, queries and softmax weights are rounded to bf16.
ATTENTION_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.int8: 2e-2}


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def multiply(kernels, x, weight):
    kernels.linear(x.to(kernels.device), weight, out := torch.empty(len(x), weight.outputs, device=kernels.device))
    return out.cpu()


def look_up(kernels, token_ids, table):
    out = torch.empty(len(token_ids), table.inputs, device=kernels.device)
    kernels.embed(torch.tensor(token_ids, dtype=torch.int32, device=kernels.device), table, out)
    return out.cpu()


def run_linear(kernels, precision, x, outputs, *, fused=False, gated=False, activations=None):
    device, inputs = kernels.device, x.shape[1]
    weight = pack_matrix(kernels, [randn(1, outputs, inputs) / inputs**0.5], precision)
    weight = replace(weight, wanted_activation_bits=activations.activation_bits) if activations else weight
    out = torch.ones(len(x), outputs // 2 if gated else outputs, device=device)
    extras = {"norm": Norm(randn(2, inputs).to(device), 1e-5), "bias": randn(3, outputs).to(device), "accumulate": True}
    kernels.linear(x.to(device), weight, out, gated=gated, **(extras if fused else {}))
    return out.cpu()


def run_style(kernels, style, precision, x, outputs=70, *, drafts=False):
    """A checkpoint's format, with a norm, into some columns of a wider output."""
    device, inputs = kernels.device, x.shape[1]
    weight = pack_matrix(kernels, [random_coded(style, outputs, inputs)], precision)
    out = torch.zeros(len(x), outputs + 5, device=device)
    norm = Norm(randn(2, inputs).to(device), 1e-5)
    kernels.linear(x.to(device), weight.for_drafting(8) if drafts else weight, out[:, 3:-2], norm=norm)
    return out.cpu()


LEAVES = (0, 128, 384, 512, 640, 768, 1024, 1152, 1248)  # uneven, and the last ends within a GPU's step
SHARED_CASES = [(None, precision) for precision in Precision]
SHARED_CASES += [case for case in STYLE_CASES if case[0] != "act-order"]


def run_on_ranks(kernels, style, precision, x, size, outputs=33):
    """A product whose inputs are divided. Without a style, the weights are rounded to the precision."""
    whole = random_coded(style, outputs, LEAVES[-1]) if style else randn(1, outputs, LEAVES[-1])
    whole = quantize_nf4(pad(whole, (0, 32)))[:, : LEAVES[-1]] if precision is Precision.NF4 else whole
    parts = []
    for rank in range(size):
        borders = LEAVES[8 * rank // size : 8 * (rank + 1) // size + 1]
        own = slice(borders[0], borders[-1])
        weight = pack_matrix(kernels, [whole[:, own]], precision)
        weight = replace(weight, leaves=tuple(border - own.start for border in borders))
        parts.append(multiply(kernels, x[:, own].contiguous(), weight))
    return add_in_pairs(parts)


def look_up_style(kernels, style, inputs):
    """Some rows as the back end finds them, and as they are."""
    coded, token_ids = random_coded(style, 70, inputs), [0, 31, 32, 69, 5]
    return look_up(kernels, token_ids, pack_matrix(kernels, [coded], Precision.W4A16)), coded.dense()[token_ids]


def run_fp16(kernels, x):
    """The product with fp16 weights, and the same in fp64. Some are subnormal."""
    weight = (randn(1, 70, x.shape[1]) * 10 ** -(3 * randn(2, 70, 1).abs())).half()
    matrix = pack_matrix(kernels, [weight[:40], weight[40:]], Precision.BF16, storage=Storage(keeps_fp16=True))
    assert torch.equal(look_up(kernels, range(70), matrix), weight.float())
    return multiply(kernels, x, matrix), (x.bfloat16().double() @ weight.double().T).float()


class AttentionProblem:
    """One cache layer. A token's query, key and value are a function of its id."""

    NUM_SLOTS = 700

    def __init__(self, kernels, heads, kv_heads, head_dim, dtype, qk_norm=False, num_slots=None):
        self.NUM_SLOTS = num_slots or self.NUM_SLOTS
        self.kernels = kernels
        self.width = heads * head_dim
        self.qkv = randn(4, 256, (heads + 2 * kv_heads) * head_dim)
        self.cache = kernels.new_cache(1, kv_heads, self.NUM_SLOTS + 1, head_dim, dtype)[0]
        self.forget(range(self.NUM_SLOTS + 1))
        angles = randn(5, self.NUM_SLOTS, head_dim // 2)
        self.rotation = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
        names = ["query_norm", "key_norm"] if qk_norm else []
        norms = {name: Norm(randn(seed, head_dim).to(kernels.device), 1e-6) for seed, name in enumerate(names)}
        self.heads = Heads(head_dim, head_dim**-0.5, **norms)
        self.view = View()

    def with_every_option(self, window):
        """A window, sinks, half the channels rotated, factors on the queries and scores, and normalised values."""
        device, size = self.kernels.device, self.heads.size
        sinks = 2 * randn(6, self.width // size).to(device)
        self.heads = self.heads._replace(scale=0.2, value_norm=Norm(torch.ones(size, device=device), 1e-6), sinks=sinks)
        self.rotation = torch.cat([self.rotation[:, ::2], 1 + self.rotation[:, :1] / 4], 1)
        self.view = View(window)
        return self

    def forget(self, slots):
        """As when pages behind the window have gone to others. These bytes are NaN, in int8's scale too."""
        self.cache.view(torch.uint8)[:, :, torch.as_tensor(slots).long()] = 255

    def slots(self, seed):
        return np.random.default_rng(seed).permutation(self.NUM_SLOTS).astype(np.int32)

    def run(self, token_ids, segments, padding=0):
        device, rows = self.kernels.device, len(token_ids) + padding
        batch = view_batch(torch.from_numpy(flatten(segments, rows, self.NUM_SLOTS, self.view)).to(device), rows)
        qkv, out = self.qkv[[*token_ids, *[0] * padding]].to(device), torch.empty(rows, self.width, device=device)
        self.kernels.attention(qkv, self.cache, batch, self.rotation, out, self.heads)
        return out[: len(token_ids)].cpu()

    def run_chain(self, token_ids, slots, start=0):
        stop = start + len(token_ids)
        return self.run(token_ids, [Segment(slots[:stop], range(start, stop))])


class DeltaProblem:
    """One recurrent layer, whose two value heads for each key head fill no whole vector."""

    NUM_SLOTS = 200

    def __init__(self, kernels, key_heads=2, key_size=12, value_size=40):
        heads, device = 2 * key_heads, kernels.device
        channels = 2 * key_heads * key_size + heads * value_size
        small = randn(0, 4, channels), randn(1, heads).exp() / 4, randn(2, heads)
        self.kernels = kernels
        self.rule = DeltaRule(key_heads, key_size, heads, value_size, *(tensor.to(device) for tensor in small))
        self.inputs = randn(3, 256, channels + 2 * heads)
        self.cache = kernels.new_cache(1, 1, self.NUM_SLOTS + 1, channels + 2 * heads, torch.float32)[0].fill_(
            torch.nan
        )
        self.states = kernels.new_states(4, heads, key_size, value_size).fill_(torch.nan)
        self.slots = np.random.default_rng(0).permutation(self.NUM_SLOTS).astype(np.int32)

    def run(self, token_ids, segments, padding=0):
        device, rows = self.kernels.device, len(token_ids) + padding
        batch = view_batch(torch.from_numpy(flatten(segments, rows, self.NUM_SLOTS, View(4))).to(device), rows)
        states = StateBatch(*torch.from_numpy(flatten_states(segments, rows)).to(device).split(rows))
        out = torch.empty(rows, self.rule.value_heads * self.rule.value_size, device=device)
        x = self.inputs[[*token_ids, *[0] * padding]].to(device)
        self.kernels.delta_rule(x, self.cache, self.states, batch, states, self.rule, out)
        return out[: len(token_ids)].cpu()

    def run_tree_after_a_prompt(self, stem, parents):
        """Beside another sequence, from a state that lags by two tokens. Returns the prompt's rows and the tree's."""
        prompt = Segment(self.slots[:stem], range(stem), state=StateUpdate(0, 0, 2 if stem > 2 else -1, stem - 2))
        prefill = self.run(range(stem), [prompt])
        tree = tree_segment(self.slots, stem, parents)._replace(state=StateUpdate(2, stem - 2, 3, stem))
        rows = self.run([255, *range(100, 100 + len(parents))], [Segment(self.slots[-1:], [0]), tree], padding=2)
        return prefill, rows[1:]

    def decode(self, token_ids):
        """A token a pass, each from the state that the pass before it stored."""
        rows = []
        for index, token_id in enumerate(token_ids):
            state = StateUpdate(index % 2, index, 1 - index % 2, index + 1)
            rows.append(self.run([token_id], [Segment(self.slots[: index + 1], [index], state=state)]))
        return torch.cat(rows)


def run_experts(kernels, precision, x, weighting=Weighting.SOFTMAX_OF_CHOSEN, count=6, top_k=3, inner=40):
    """The router's logits are each row's first channels, rounded so that some tie."""
    device, hidden = kernels.device, x.shape[1]
    gate_up = pack_stack(kernels, randn(1, count, 2, inner, hidden) / hidden**0.5, precision, gated=True)
    down = pack_stack(kernels, randn(2, count, 1, hidden, inner) / inner**0.5, precision, gated=False)
    vectors = (randn(3, size).to(device) for size in (gate_up.outputs, down.outputs, count))
    experts = Experts(count, (0, 1, 3, 3, count), top_k, weighting, Activation(1.7, 0, 1.5, 1), gate_up, down, *vectors)
    out, logits = x.to(device, copy=True), x[:, :count].round().to(device)
    kernels.experts(out, logits, experts, out, norm=Norm(randn(4, hidden).to(device), 1e-5), scale=0.3, accumulate=True)
    return out.cpu()


ADAPTER_SLOTS = [1, 1, 1, 0, 2, 3, 3, 1, 2, 2, 2, 2, 0, 0, 3, 3, 3, 3, 1]


def run_adapted(kernels, dtype, x, slots, *, gated=False):
    """Two projections of 300 channels. The three adapters have odd ranks, and the last leaves a projection alone."""
    device, inputs, outputs = kernels.device, x.shape[1], 300

    def change(seed, rank):
        down, up = randn(seed, rank, inputs) / inputs**0.5, randn(seed + 1, rank, outputs) / rank**0.5
        return LowRank(*(in_panels(each).to(device, dtype) for each in (down, up)), scale=seed / 20)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    table = AdapterTable(3, dtype, device)
    for slot, ranks in enumerate([(16, 16), (1, 23), (0, 6)], NO_ADAPTER + 1):
        table.put(slot, [None, *(change(10 * slot + 2 * i, rank) if rank else None for i, rank in enumerate(ranks))])
    projections = [(1 + i, i, 2, outputs) if gated else (1 + i, i * outputs, 1, outputs) for i in range(2)]
    adaptation = Adaptation(table, integers(slots), integers(projections), integers([0, 32, 32, 192, inputs]))

    x, weight = x.to(device), pack_matrix(kernels, [randn(1, 2 * outputs, inputs) / inputs**0.5], Precision.FP32)
    reduced, addend = (x.new_full((len(x), *shape), torch.nan) for shape in ((4, 2, MAX_RANK), (2 * outputs,)))
    out = x.new_empty(len(x), outputs if gated else 2 * outputs)
    if any(slots):
        kernels.shrink(x, adaptation, reduced)
        kernels.expand(reduced, adaptation, addend)
    bias = randn(3, 2 * outputs).to(device)
    kernels.linear(x, weight, out, addend=addend if any(slots) else None, bias=bias, gated=gated)
    return out.cpu()


def run_small_operators(kernels, x):
    device, results = kernels.device, []
    norm = Norm(randn(1, x.shape[1]).to(device), 1e-6)
    values = torch.cat([x, x.sin()], 1).to(device)[:, x.shape[1] :]
    for operate in (
        lambda out: kernels.rescale(out, out, scale=3),
        lambda out: kernels.rescale(x.cos().to(device), out, norm=norm, scale=0.5, accumulate=True),
        lambda out: kernels.gate(out, values, None),
        lambda out: kernels.gate(out, values, SILU),
        lambda out: kernels.gate(out, values, GELU_TANH),
        lambda out: kernels.soft_cap(out, 5),
    ):
        results.append(x.to(device, copy=True))
        operate(results[-1])
    return torch.stack(results).cpu()


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def tree_segment(slots, stem, parents):
    positions = [stem + len(path_to(node, parents)) - 1 for node in range(len(parents))]
    return Segment(slots[: stem + len(parents)], positions, parents)


def mixed_draws(count):
    settings = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.5, "min_p": 0.01},
        {"temperature": 1.0, "top_k": 10**6, "top_p": 1e-6},
    ]
    keys = [row * 0x9E3779B97F4A7C15 % 2**64 for row in range(count)]
    return ReferenceKernels().draws(
        [Draw(**settings[row % len(settings)], noise_key=key) for row, key in enumerate(keys)]
    )


def uncompressed_bytes(matrix):
    """What it would take on any device, which is what `specdec plan` counts."""
    if isinstance(matrix, CompressedMatrix):
        return matrix.codes[0].nbytes * 4 // 3
    return sum(tensor.nbytes for tensor in matrix.tensors)
