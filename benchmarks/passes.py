"""What a pass costs by its rows, beside the machine's memory bandwidth: the limits of any speculation on a CPU.

Run as `python -m benchmarks.passes MODEL`.

A pass is at its limit when it takes only the longer of its reading and its arithmetic. Both are reckoned at the best
rate of the run: bytes by a plain read or by any pass, and products by any pass. Passes of 1 and of 48 rows always take
part. So the last column shows what a few rows lose by being few, and not how near the processor's peak many rows come.
"""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated

import numpy as np
import torch
import typer

from specdec.config import InstructionSet, ModelConfig
from specdec.kernels.cpu.packing import on_huge_pages
from specdec.models.decoder import Decoder
from specdec.models.segments import Segment, StateUpdate, load_pass, run_segments
from specdec.plan.checks import read_architectures
from specdec.precision import Precision
from specdec.worker.loading import load_verifier

_REPEATS = 15
_ROWS_AT_THE_LIMITS = (1, 48)
_PENDING_TOKENS = 3  # that have yet to enter a recurrent state, as after a usual round
_SPIN_SECONDS = 0.05  # PyTorch's threads keep the cores busy for a while after their work


def sample_pass(decoder: Decoder, context: int) -> Callable[..., None]:
    """Fills the context. Returns a function that runs so many rows after it: a chain, or a tree with these parents."""
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(decoder.architecture.vocab_size, (decoder.max_rows,), generator=generator).tolist()
    slots = np.arange(context + decoder.max_rows, dtype=np.int32)
    stored = max(0, context - _PENDING_TOKENS)
    prompt = Segment(slots[:context], range(context), state=StateUpdate(1, 0, 0, stored))
    run_segments(decoder, token_ids[:context], [prompt])

    @cache
    def as_a_round_replays_it(rows: int) -> Callable[[], None]:
        def compute() -> None:
            decoder.logits(decoder.forward(rows))

        return decoder.kernels.graph(compute) or compute

    def run(rows: int, parents: Sequence[int] = ()) -> None:
        state = StateUpdate(0, stored, 1, context)
        segment = Segment(slots[: context + rows], range(context, context + rows), parents, state=state)
        as_a_round_replays_it(load_pass(decoder, token_ids[:rows], [segment]))()

    return run


def time_in_turns(
    decoder: Decoder, row_counts: list[int], context: int, probe: torch.Tensor
) -> tuple[float, list[float]]:
    """Median seconds of a read of the probe by all of PyTorch's threads, then of each pass.

    They take turns, so that the machine's drift hits them alike.
    """
    run = sample_pass(decoder, context)
    read_seconds = []
    pass_seconds: list[list[float]] = [[] for _ in row_counts]
    for _ in range(_REPEATS):
        read_seconds.append(timeit.timeit(probe.sum, number=1))
        time.sleep(_SPIN_SECONDS)
        for rows, samples in zip(row_counts, pass_seconds, strict=True):
            samples.append(timeit.timeit(partial(run, rows), number=1))
    return statistics.median(read_seconds), [statistics.median(samples) for samples in pass_seconds]


def main(
    model: str,
    precision: Annotated[list[Precision] | None, typer.Option(help="By default bf16.")] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="By default from 1 to 16.")] = None,
    context: Annotated[int, typer.Option(min=1, help="Cached tokens before the rows.")] = 64,
    instruction_set: Annotated[InstructionSet | None, typer.Option(help="By default the processor's best.")] = None,
    probe_mebibytes: Annotated[int, typer.Option(min=1, help="The memory that the bandwidth is read from.")] = 2048,
) -> None:
    rows = rows or [1, 2, 3, 4, 5, 6, 8, 16]
    timed_rows = sorted({*rows, *_ROWS_AT_THE_LIMITS})
    probe = on_huge_pages(probe_mebibytes << 20).view(torch.float32).fill_(1)
    for each in precision or [Precision.BF16]:
        length = context + max(timed_rows)
        worker = {"model": model, "precision": each, "device": "cpu", "cache_tokens": length}
        worker["instruction_set"] = instruction_set
        config = ModelConfig.parse({"name": model, "verifier": worker, "max_rows": length})
        decoder = load_verifier(config, read_architectures(config)).runner.decoder
        label = decoder.architecture.label(each)
        read_seconds, pass_seconds = time_in_turns(decoder, timed_rows, context, probe)
        seconds = dict(zip(timed_rows, pass_seconds, strict=True))
        byte_rates = {count: decoder.weights.bytes_read(count) / seconds[count] for count in timed_rows}
        product_rates = {count: count * decoder.weights.num_products / seconds[count] for count in timed_rows}
        plain_rate = probe.nbytes / read_seconds
        best_bytes, best_products = max(plain_rate, *byte_rates.values()), max(product_rates.values())
        best = f"{best_bytes / 1e9:.1f} GB/s and {best_products / 1e9:.0f} GMAC/s"
        print(f"a plain read: {plain_rate / 1e9:.1f} GB/s; the best rates: {best}")
        print("precision rows      ms   GB/s  GMAC/s  over its limit")
        for count in rows:
            over_limit = min(best_bytes / byte_rates[count], best_products / product_rates[count])
            rates = f"{byte_rates[count] / 1e9:6.1f} {product_rates[count] / 1e9:7.0f} {over_limit:15.2f}"
            print(f"{label:9} {count:4} {1000 * seconds[count]:7.1f} {rates}")


if __name__ == "__main__":
    typer.run(main)
