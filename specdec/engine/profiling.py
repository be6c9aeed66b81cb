"""Measures a model's passes at start-up."""

import time

import numpy as np

from specdec.engine.costs import CostModel
from specdec.engine.messages import DrafterInfo
from specdec.engine.runner import ModelRunner
from specdec.models.batch import Segment

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_COMPUTE_BOUND = 2.5  # times one row's cost: from here on, time grows in proportion
_SECONDS_PER_POINT = 0.1


def describe_drafter(runner: ModelRunner) -> DrafterInfo:
    return DrafterInfo(measure_costs(runner), runner.hardware, has_tower=runner.vision is not None)


def measure_costs(runner: ModelRunner) -> CostModel:
    """Overwrites the first slots of the cache, so it must be empty."""
    largest = min(runner.max_rows, runner.context_length, runner.decoder.cache.spare_slot)
    _time_pass(runner, 1)
    rows: list[int] = []
    seconds: list[float] = []
    for count in (count for count in _ROW_COUNTS if count <= largest):
        if runner.kernels.is_asynchronous:
            _time_pass(runner, count)  # compiles and captures
        samples = [_time_pass(runner, count)]
        while len(samples) < 5 and sum(samples) < _SECONDS_PER_POINT:
            samples.append(_time_pass(runner, count))
        rows.append(count)
        seconds.append(min(samples))
        if count >= 8 and seconds[-1] > _COMPUTE_BOUND * min(seconds):
            break

    # Attention is priced by its bytes and multiplications, at the rates that the weights showed.
    weights = runner.decoder.weights
    key_bytes = runner.decoder.cache.layers[:, :, :, 0].nbytes
    pair_products = 2 * sum(layer.attention_out.weight.inputs for layer in weights.layers)
    key_seconds = min(seconds) * key_bytes / weights.num_bytes
    product_seconds = seconds[-1] / rows[-1] / weights.num_products
    return CostModel(rows, seconds, key_seconds, product_seconds * pair_products, product_seconds)


def _time_pass(runner: ModelRunner, rows: int) -> float:
    started = time.perf_counter()
    segment = Segment(np.arange(rows, dtype=np.int32), range(rows))
    logits = runner.decoder.logits(runner.decoder.forward(runner.transfers.upload([0] * rows), [segment]))
    runner.transfers.fetch(logits[0, :1])
    return time.perf_counter() - started
