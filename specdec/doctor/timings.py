"""What products and whole steps cost, beside cuBLAS, transformers and the memory's bandwidth."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from specdec.checkpoints.configs import describe
from specdec.checkpoints.matrices import pack_matrix
from specdec.doctor.decoders import random_decoder
from specdec.doctor.limits import Limits, Row, seconds_of, seconds_per_call
from specdec.doctor.sizes import Sizes, matrix_shapes
from specdec.kernels.formats import BF16
from specdec.kernels.interface import Draw, Kernels, Matrix
from specdec.models.decoder import Decoder
from specdec.models.segments import Segment, load_pass
from specdec.precision import Precision


def time_products(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """Our times include rounding the fp32 input, which cuBLAS is given in bf16."""
    precisions = _timed_precisions(sizes)
    yield ["matrix", "rows", "cuBLAS bf16: µs", *(f"{precision}: speed over it" for precision in precisions)]
    for model, architecture in sizes.shapes.items():
        for name, (outputs, inputs) in matrix_shapes(architecture).items():
            dense = torch.randn(outputs, inputs, device=kernels.device, dtype=torch.bfloat16)
            theirs = _copies(Matrix(BF16, outputs, inputs, (dense,)), sizes)
            ours = [_copies(pack_matrix(kernels, [dense], precision), sizes) for precision in precisions]
            kernels.tune(copy for copies in ours for copy in copies)
            for rows in (*sizes.timed_rows, sizes.max_rows):
                x = torch.randn(rows, inputs, device=kernels.device)
                out = torch.randn(rows, outputs, device=kernels.device)
                bf16_x = x.bfloat16()
                bf16_out = out.bfloat16()
                cublas = [partial(torch.mm, bf16_x, copy.tensors[0].T, out=bf16_out) for copy in theirs]
                triton = [[partial(kernels.linear, x, copy, out) for copy in copies] for copies in ours]
                laps = 1 if rows == sizes.max_rows else sizes.repeats
                baseline = seconds_per_call(kernels, sizes, cublas * laps)
                times = [seconds_per_call(kernels, sizes, calls * laps) for calls in triton]
                yield [f"{model} {name}", str(rows), f"{1e6 * baseline:.1f}", *(f"{baseline / t:.2f}" for t in times)]


def time_steps(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """A step runs from token ids on the host to the greedy tokens back on it."""
    bandwidth = Limits.measure(kernels, sizes).bytes_per_second
    baseline = _transformers_step(kernels, sizes)
    one, draft = sizes.timed_rows[:2]
    prefill = sizes.max_rows
    short = sizes.prompt_length
    long = sizes.long_context
    architecture = describe(sizes.model)
    precisions = _timed_precisions(sizes)
    columns = []
    for precision in precisions:
        decoder = random_decoder(kernels, architecture, precision, prefill, long + prefill)
        for group in decoder.cache.groups.values():
            group.normal_()
        step = partial(_time_step, decoder, sizes)
        decoding = step(one, short)
        verifying = step(draft, short)
        bytes_per_second = decoder.weights.bytes_read() / decoding
        figures = {
            f"rows {one}, cached {short}: ms": 1e3 * decoding,
            f"its share of the bandwidth ({bandwidth / 1e9:.0f} GB/s)": bytes_per_second / bandwidth,
            f"its speed over transformers' in bf16 ({1e3 * baseline:.2f} ms)": baseline / decoding,
            f"the cost of {draft} rows over its cost": verifying / decoding,
        }
        for cached in (long // 10, long):
            figures |= {f"rows {rows}, cached {cached}: ms": 1e3 * step(rows, cached) for rows in (one, draft)}
        figures[f"rows {prefill}, cached 0: ms"] = 1e3 * step(prefill, 0, wanted=1)
        columns.append(figures)
    yield ["step", *precisions]
    for name in columns[0]:
        yield [name, *(f"{figures[name]:.2f}" for figures in columns)]


def time_sampling(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    logits = 3 * torch.randn(sizes.timed_rows[1], sizes.model.vocab_size, device=kernels.device)
    yield [f"top_tokens, {len(logits)} rows", "µs"]
    for name, draw in {"greedy": Draw(), "temperature": Draw(0.8), "top-p": Draw(0.8, top_p=0.9)}.items():
        draws = kernels.draws([draw] * len(logits))
        yield [name, f"{1e6 * seconds_of(kernels, sizes, partial(kernels.top_tokens, logits, draws)):.0f}"]


def _timed_precisions(sizes: Sizes) -> list[Precision]:
    return [precision for precision in sizes.precisions if precision is not Precision.FP32]


def _copies(matrix: Matrix, sizes: Sizes) -> list[Matrix]:
    count = math.ceil(sizes.working_set / sum(tensor.nbytes for tensor in matrix.tensors))
    return [deepcopy(matrix) for _ in range(count)]


def _time_step(decoder: Decoder, sizes: Sizes, rows: int, cached: int, wanted: int | None = None) -> float:
    kernels = decoder.kernels
    wanted = wanted or rows
    token_ids = np.random.default_rng(0).integers(decoder.architecture.vocab_size, size=rows, dtype=np.int32)
    segment = Segment(np.arange(cached + rows, dtype=np.int32), range(cached, cached + rows))
    padded_rows = load_pass(decoder, token_ids.tolist(), [segment])

    def step() -> list[list[int]]:
        hidden = decoder.forward(padded_rows)[rows - wanted : rows]
        return kernels.top_tokens(decoder.logits(hidden), kernels.greedy(wanted))[0].tolist()

    return seconds_of(kernels, sizes, step)


@torch.inference_mode()
def _transformers_step(kernels: Kernels, sizes: Sizes) -> float:
    """A token's share of `generate`, with its defaults and without the prompt's pass."""
    with kernels.device:
        model = AutoModelForCausalLM.from_config(sizes.model, dtype=torch.bfloat16).eval()
        prompt = torch.randint(sizes.model.vocab_size, (1, sizes.prompt_length))
    first = seconds_of(kernels, sizes, partial(model.generate, prompt, max_new_tokens=1))
    whole = seconds_of(kernels, sizes, partial(model.generate, prompt, max_new_tokens=sizes.reply_length))
    return (whole - first) / (sizes.reply_length - 1)
