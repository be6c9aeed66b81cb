"""Each kernel against the reference, and against itself among other rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints.matrices import pack_matrix
from specdec.doctor.random_formats import STYLES, random_coded
from specdec.doctor.sizes import Sizes, matrix_shapes
from specdec.kernels.cache_rows import encode
from specdec.kernels.formats import SPLIT_INT8
from specdec.kernels.interface import Draw, Heads, Kernels, Matrix, Norm
from specdec.kernels.reference import ReferenceKernels
from specdec.models.segments import Segment, flatten, view_batch
from specdec.precision import Precision

_REFERENCE = ReferenceKernels()
_REFERENCE_ROWS = 3
# Of the relative error. Any precision but fp32 may round an activation the other way, which with 4 bits is a
# long way. 4-bit weights that meet bf16 are rounded to it, as are attention's queries and weights.
_TOLERANCES = {Precision.FP32: 1e-5, Precision.W4A16: 1e-2, Precision.W4A4: 1e-2}
_USUAL_TOLERANCE = 1e-3
_ATTENTION_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.int8: 1e-2}


class Check(NamedTuple):
    name: str
    passed: bool
    evidence: str


def all_same(name: str, matches: list[bool]) -> Check:
    return Check(name, all(matches), f"{matches.count(False)} of {len(matches)} results differ")


def compare_bits(name: str, pairs: Iterable[tuple[Tensor, Tensor]]) -> Check:
    return all_same(name, [torch.equal(*pair) for pair in pairs])


def _compare_values(name: str, pairs: list[tuple[Tensor, Tensor]], tolerance: float) -> Check:
    error = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    return Check(name, error <= tolerance, f"relative error {error:.1e}, at most {tolerance:.0e}")


def check_kernels(kernels: Kernels, sizes: Sizes) -> Iterator[Check]:
    for precision in sizes.precisions:
        yield from _check_linear(kernels, sizes, precision)
    yield from _check_formats(kernels, sizes)
    yield _check_embed(kernels, sizes)
    for dtype in _ATTENTION_TOLERANCES:
        results = [_attend(kernels, sizes, architecture, dtype) for architecture in sizes.shapes.values()]
        name = f"attention in {dtype}"
        yield _compare_values(name, [(tree, exact) for tree, _, exact in results], _ATTENTION_TOLERANCES[dtype])
        yield compare_bits(f"{name}: a tree's rows and plain decoding's", [(tree, plain) for tree, plain, _ in results])
    yield from _check_sampling(kernels, sizes)


def _check_linear(kernels: Kernels, sizes: Sizes, precision: Precision) -> Iterator[Check]:
    randn = partial(torch.randn, device=kernels.device)
    products = [product for shape in sizes.shapes.values() for product in matrix_shapes(shape).items()]
    values = []
    matches = []
    for name, (outputs, inputs) in products:
        dense = randn(outputs, inputs) / inputs**0.5
        x = randn(sizes.max_rows, inputs)
        ours = pack_matrix(kernels, [dense], precision)
        exact = pack_matrix(_REFERENCE, [dense], precision)
        multiply = partial(_multiply, name=name, norm=Norm(randn(inputs), 1e-6), bias=randn(outputs))
        together = multiply(kernels, ours, x)
        values.append((together[-_REFERENCE_ROWS:].clone(), multiply(_REFERENCE, exact, x[-_REFERENCE_ROWS:])))
        # A race between a sum's parts would show only now and then.
        for rows in sizes.checked_rows * sizes.repeats:
            matches.append(torch.equal(multiply(kernels, ours, x[-rows:]), together[-rows:]))
    label = f"linear in {precision}"
    yield _compare_values(label, values, _TOLERANCES.get(precision, _USUAL_TOLERANCE))
    yield all_same(f"{label}: rows alone and together", matches)


def _check_formats(kernels: Kernels, sizes: Sizes) -> Iterator[Check]:
    """Those of quantised checkpoints, and QSpec's high nibbles."""
    size = sizes.model.hidden_size
    x = torch.randn(sizes.max_rows, size, device=kernels.device)
    multiply = partial(_multiply, name="out", norm=None, bias=None)
    values = []
    matches = []
    for style in STYLES:
        coded = random_coded(style, size, size)
        ours, exact = (pack_matrix(each, [coded], Precision.W4A8) for each in (kernels, _REFERENCE))
        pairs = [(ours, replace(exact, format=ours.format))]  # a GPU may round FP8's activations too
        if coded.format == SPLIT_INT8:
            pairs.append((ours.for_drafting(8), exact.for_drafting(8)))
        for our_matrix, exact_matrix in pairs:
            together = multiply(kernels, our_matrix, x)
            values.append((together[-1:].cpu(), multiply(_REFERENCE, exact_matrix, x[-1:].cpu())))
            matches.append(torch.equal(multiply(kernels, our_matrix, x[-1:]), together[-1:]))
    yield _compare_values("linear in checkpoints' formats", values, _TOLERANCES[Precision.W4A16])
    yield all_same("linear in checkpoints' formats: rows alone and together", matches)


def _multiply(kernels: Kernels, weight: Matrix, x: Tensor, name: str, norm: Norm | None, bias: Tensor | None) -> Tensor:
    """With what the decoder fuses into the product of this name."""
    gated = name == "gate_up"
    accumulate = name in ("out", "down")
    width = weight.outputs // 2 if gated else weight.outputs
    out = x.new_full((len(x), width), 0.1 if accumulate else torch.nan)
    kernels.linear(
        x,
        weight,
        out,
        norm=None if accumulate else norm,
        bias=bias if name == "qkv" else None,
        gated=gated,
        accumulate=accumulate,
    )
    return out


def _check_embed(kernels: Kernels, sizes: Sizes) -> Check:
    table = torch.randn(sizes.model.vocab_size, sizes.model.hidden_size, device=kernels.device)
    token_ids = kernels.upload(np.array([len(table) - 1, 0, 33], np.int32))
    pairs = []
    for precision in {precision.for_vocabulary for precision in sizes.precisions}:
        actual = torch.zeros_like(table[:3])
        expected = torch.ones_like(table[:3])
        kernels.embed(token_ids, pack_matrix(kernels, [table], precision), actual)
        _REFERENCE.embed(token_ids, pack_matrix(_REFERENCE, [table], precision), expected)
        pairs.append((actual, expected))
    return compare_bits("embed", pairs)


def _attend(kernels: Kernels, sizes: Sizes, shape: Architecture, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """A branch's rows after a long context: within a tree, decoded in turn, and by the reference."""
    spec = shape.blocks(AttentionSpec)[0]
    assert spec.rope
    stem = sizes.long_context
    spare = sizes.cache_slots
    randn = partial(torch.randn, device=kernels.device)
    slots = np.random.default_rng(0).choice(spare, stem + 4, replace=False).astype(np.int32)
    cache = kernels.new_cache(1, spec.num_kv_heads, spare + 1, spec.head_dim, dtype)[0]
    cache.view(torch.uint8).fill_(255)  # NaN in every type
    cache[:, :, kernels.upload(slots[:stem])] = encode(randn(2, spec.num_kv_heads, stem, spec.head_dim), cache)
    rotation = kernels.upload(spec.rope.table(stem + 4))
    qkv = randn(max(5, sizes.max_rows), matrix_shapes(shape)["qkv"][0])
    norm = Norm(randn(spec.head_dim), 1e-6)

    def run(back_end: Kernels, rows: Tensor, segment: Segment) -> Tensor:
        batch = view_batch(kernels.upload(flatten([segment], len(rows), spare)), len(rows))
        out = rows.new_full((len(rows), spec.num_heads * spec.head_dim), torch.nan)
        back_end.attention(rows, cache, batch, rotation, out, Heads(spec.head_dim, spec.scale, norm, norm))
        return out

    # The other rows are padding, which makes the tiles those of a prompt.
    tree = Segment(slots, [stem, stem, stem + 1, stem + 1], [-1, -1, 0, 1])
    branch = [1, 3]
    in_tree = run(kernels, qkv, tree)[branch]
    steps = [Segment(slots[: stem + depth + 1], [stem + depth]) for depth in range(len(branch))]
    in_turn = torch.cat([run(kernels, qkv[[node]], step) for node, step in zip(branch, steps, strict=True)])
    return in_tree, in_turn, run(_REFERENCE, qkv, tree)[branch]


def _check_sampling(kernels: Kernels, sizes: Sizes) -> Iterator[Check]:
    settings = [Draw(), Draw(1.0), Draw(0.7, top_p=0.9), Draw(1.5, top_k=40, top_p=0.5), Draw(1.0, min_p=0.05)]
    draws = [
        draw._replace(noise_key=0x9E3779B97F4A7C15 * row % 2**64) for row, draw in enumerate(settings * sizes.repeats)
    ]
    on_host = 3 * torch.randn(len(draws), sizes.model.vocab_size)
    on_host[::3].round_()  # ties
    logits = kernels.upload(on_host.numpy())
    tokens, scores = kernels.top_tokens(logits, kernels.draws(draws), 2)
    totals = kernels.log_sum_exp(logits)

    exact_tokens, exact_scores = _REFERENCE.top_tokens(on_host, _REFERENCE.draws(draws), 2)
    yield compare_bits("top_tokens: tokens", zip(tokens.cpu(), exact_tokens, strict=True))
    yield _compare_values("top_tokens: scores", [(scores[:, 0].cpu(), exact_scores[:, 0])], 1e-5)
    yield _compare_values("log_sum_exp", [(totals.cpu(), _REFERENCE.log_sum_exp(on_host))], 1e-5)
    pairs = []
    for row, alone in enumerate(logits.split(1)):
        pairs.append((kernels.top_tokens(alone, kernels.draws([draws[row]]), 2)[1][0], scores[row]))
        pairs.append((kernels.log_sum_exp(alone)[0], totals[row]))
    yield compare_bits("top_tokens and log_sum_exp: rows alone and together", pairs)
