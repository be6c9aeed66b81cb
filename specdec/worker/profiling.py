"""Measures a model's passes at start-up."""

import time

import numpy as np

from specdec.models.blocks.attention import Attention
from specdec.models.segments import Segment, StateUpdate, load_pass
from specdec.protocol.costs import CostModel
from specdec.protocol.steps import DrafterInfo
from specdec.runtime.drafters import DraftRunner
from specdec.runtime.runner import ModelRunner

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_TIMED_COUNTS = (8, 16, 32, 64, 128)
_USUAL_ROWS = 8  # the most that one stream's rounds have, as a rule
_COMPUTE_BOUND = 2.5  # times the cost of reading the weights: from here on, time grows in proportion
_SECONDS_PER_POINT = 0.2
_SAMPLES_PER_POINT = 5
_USUAL_CONTEXT = 2048  # tokens, of which a sliding layer is taken to read its window's share


def describe_drafter(runner: DraftRunner) -> DrafterInfo:
    if runner.kernels.captures_at_start:
        runner.capture()
    return DrafterInfo(
        measure_costs(runner),
        runner.hardware,
        shares_cache=runner.shares_cache,
        has_tower=runner.vision is not None,
        block_size=runner.block_size,
        catch_up_share=runner.catch_up_share,
        skips_middles=runner.skips_middles,
    )


def measure_costs(runner: ModelRunner) -> CostModel:
    """Overwrites the first slots of the cache, so it must be empty."""
    largest = min(runner.max_rows, runner.context_length, runner.decoder.cache.sizes.slots)
    rows = [count for count in _ROW_COUNTS if count <= largest]
    _time_pass(runner, 1)  # the first is slow
    one_row = _fastest_pass(runner, 1)
    if not runner.kernels.is_asynchronous:
        # Writing a pass down takes as long as a few of the drafter's. A short reply would not win that back.
        for count in range(2, min(largest, _USUAL_ROWS) + 1):
            runner.decoder.program(count)
    weights = runner.decoder.weights
    # With experts, more rows read more weights.
    reading = {count: weights.bytes_read(count) / weights.bytes_read(1) for count in rows}
    for count in [*(count for count in _TIMED_COUNTS if count < rows[-1]), rows[-1]]:
        many_rows = _fastest_pass(runner, count)
        if many_rows > _COMPUTE_BOUND * one_row * reading[count]:
            break
    row_seconds = many_rows / count
    rows = rows[: rows.index(count) + 3]

    # Attention is costed by its bytes and multiplications, at the rates that the weights showed.
    key_bytes, pair_products = _attention_work(runner)
    key_seconds = one_row * key_bytes / weights.bytes_read(1)
    product_seconds = row_seconds / weights.num_products
    seconds = [max(one_row * reading[count], count * row_seconds) for count in rows]
    pair_seconds = product_seconds * pair_products
    return CostModel(rows, seconds, key_seconds, pair_seconds, product_seconds, [reading[count] for count in rows])


def _attention_work(runner: ModelRunner) -> tuple[float, float]:
    """The bytes that a pass reads for each cached token, and its multiplications for each row that sees one."""
    decoder = runner.decoder
    key_bytes = pair_products = 0.0
    for layer in decoder.weights.layers:
        block = layer.residuals[0].branches[0].block
        if isinstance(block, Attention):
            share = min(1, (block.spec.window or _USUAL_CONTEXT) / _USUAL_CONTEXT)
            key_bytes += share * decoder.cache.layers[block.cache_layer][:, :, 0].nbytes
            pair_products += share * 2 * block.out.inputs
    return key_bytes, pair_products


def _fastest_pass(runner: ModelRunner, rows: int) -> float:
    samples = [_time_pass(runner, rows)]
    while len(samples) < _SAMPLES_PER_POINT and sum(samples) < _SECONDS_PER_POINT:
        samples.append(_time_pass(runner, rows))
    return min(samples)


def _time_pass(runner: ModelRunner, rows: int) -> float:
    decoder = runner.decoder
    segment = Segment(np.arange(rows, dtype=np.int32), range(rows), state=StateUpdate(target=1, store_length=1))
    # Equal tokens would all go to the same experts.
    token_ids = np.random.default_rng(0).integers(decoder.architecture.vocab_size, size=rows).tolist()
    padded_rows = load_pass(decoder, token_ids, [segment])
    started = time.perf_counter()
    runner.kernels.download(decoder.logits(decoder.forward(padded_rows)[:rows])[0, :1]).result()
    return time.perf_counter() - started
