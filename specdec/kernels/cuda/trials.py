"""What only a real GPU can tell, found out while a model loads: whether a fast path keeps the bits, and which is best.

Timings are kept beside Triton's compiled kernels. Bits are compared at every start.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from specdec.kernels.cuda import dependent_launch, tiling
from specdec.kernels.cuda.attention import attend
from specdec.kernels.cuda.linear import COUNTERS, Epilogue, linear
from specdec.kernels.cuda.tiling import Tile
from specdec.kernels.formats import BF16
from specdec.kernels.interface import AttentionBatch, Heads, Kernels, Matrix, Norm

logger = logging.getLogger("specdec")

_TIMED_MATRICES = 8  # of a kind, in turn, so that the L2 cache does not hold the next
_LAPS = 3
_LARGE_ROWS = 2048
_MOST_RESULTS = 1 << 26  # the output layer is tried with fewer rows
_TRIAL_WIDTH = 2048
_TRIAL_LAYERS = 16
_TRIAL_PROMPT = 600  # rows, which fill more than a chunk of keys

# By GPU, cache type and head size: whether attention's tile for prompts gave the bits of decoding's.
HIGH_TILES: dict[tuple[torch.device, torch.dtype, int], bool] = {}


def try_dependent_launch(kernels: Kernels) -> None:
    """On a chain of layers in a graph, where kernels do overlap, and one that starts too soon reads stale numbers."""
    if kernels.device in dependent_launch.TRUSTED:
        return
    hidden, run = _trial_layers(kernels)
    with dependent_launch.forced(False):
        run()
    expected = hidden.clone()
    with dependent_launch.forced(True):
        replay = _checked(kernels, "dependent launch", run, hidden, expected)
    dependent_launch.TRUSTED[kernels.device] = replay is not None


def try_high_tile(kernels: Kernels, head_dim: int, dtype: torch.dtype) -> None:
    """On a prompt whose last row has a branch, so that both of the kernel's loops run."""
    key = kernels.device, dtype, head_dim
    if key in HIGH_TILES:
        return
    rows, heads = _TRIAL_PROMPT, Heads(head_dim, head_dim**-0.5)
    qkv = _seeded_randn(kernels)(rows, 4 * head_dim)
    out, expected = qkv.new_empty(2, rows, 2 * head_dim)
    cache = qkv.new_empty(2, 1, rows, kernels.cache_width(head_dim, dtype.itemsize), dtype=dtype)
    batch = _prompt(rows, kernels.device)
    batch.branch_offsets[-1] = 1
    with dependent_launch.forced(False):
        attend(qkv, cache, batch, None, expected, heads, programs=2, may_be_high=False)
    run = partial(attend, qkv, cache, batch, None, out, heads, programs=2, may_be_high=True)
    name = f"attention's high tile for heads of {head_dim} in {dtype}"
    HIGH_TILES[key] = _checked(kernels, name, run, out, expected) is not None


def tune_tiles(kernels: Kernels, matrices: Iterable[Matrix], has_tma: bool) -> None:
    kinds: dict[tuple[Hashable, ...], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        kinds[tiling.kind_of(matrix)].append(matrix)
    for kind, alike in kinds.items():
        if kind not in tiling.TUNED:
            choices = tiling.candidates(alike[0], has_tma).items()
            tuned = {limit: _best_tile(kernels, alike[:_TIMED_MATRICES], limit, tiles) for limit, tiles in choices}
            tiling.TUNED[kind] = tuned


def _best_tile(kernels: Kernels, matrices: list[Matrix], limit: int | None, tiles: list[Tile]) -> Tile:
    """The fastest of those that give the plain path's bits: a single row's tile, with no TMA and no overlap."""
    first = matrices[0]
    rows = (limit or min(_LARGE_ROWS, max(256, _MOST_RESULTS // first.outputs))) - 1  # so that a tile is not full
    randn = _seeded_randn(kernels)
    x, norm, bias = randn(rows, first.inputs), Norm(randn(first.inputs), 1e-6), randn(first.outputs)
    out, expected = (x.new_empty(rows, first.outputs) for _ in range(2))
    counters = x.new_zeros(COUNTERS, dtype=torch.int32)
    plain = tiling.default_tile(first, 1)._replace(prepares_input=False)
    with dependent_launch.forced(False):
        linear(x, matrices[-1], expected, counters, norm, Epilogue(bias), plain)

    def multiply(tile: Tile) -> None:
        for matrix in matrices:
            linear(x, matrix, out, counters, norm, Epilogue(bias), tile)

    def checked(tile: Tile) -> Callable[[], None] | None:
        counters.zero_()
        name = f"{tile} for {first.outputs} x {first.inputs} in {first.format.name}"
        return _checked(kernels, name, partial(multiply, tile), out, expected)

    identity = kernels.name, kernels.build, tiling.kind_of(first)[1:], limit
    cache = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
    path = cache.get_file("tile")
    stored = Path(path).read_bytes() if path else None
    for tile in tiles:
        if repr(tile).encode() == stored and checked(tile):
            return tile
    replays = {}
    for tile in tiles:
        with suppress(OutOfResources):  # a tile for a larger multiprocessor
            replays[tile] = checked(tile)
    seconds = {tile: _seconds(kernels, replay) for tile, replay in replays.items() if replay}
    best = min(seconds, key=seconds.__getitem__, default=plain)
    if all(replays.values()):  # a fault may pass, and until then it is worth its line in the log
        cache.put(repr(best).encode(), "tile")
    return best


def _checked(
    kernels: Kernels, name: str, run: Callable[[], None], out: Tensor, expected: Tensor
) -> Callable[[], None] | None:
    """`run` as a graph, if it works here and writes the expected bits each time."""
    try:
        replay = kernels.capture(run)
    except OutOfResources:
        raise
    except (TritonError, RuntimeError) as error:
        logger.warning("%s is left unused, because it fails on the %s: %s", name, kernels.name, error)
        return None
    for _ in range(_LAPS):
        out.fill_(torch.nan)
        replay()
        if not torch.equal(out.view(torch.int32), expected.view(torch.int32)):
            logger.warning("%s is left unused, because it changes a result on the %s", name, kernels.name)
            return None
    return replay


def _seconds(kernels: Kernels, replay: Callable[[], None]) -> float:
    replay()  # keeps the GPU busy while the host launches the next
    stopwatch = kernels.start_stopwatch()
    for _ in range(_LAPS):
        replay()
    stopwatch.stop()
    return stopwatch.seconds()


def _seeded_randn(kernels: Kernels) -> Callable[..., Tensor]:
    return partial(torch.randn, device=kernels.device, generator=torch.Generator(kernels.device).manual_seed(0))


def _prompt(rows: int, device: torch.device) -> AttentionBatch:
    places = torch.arange(rows, dtype=torch.int32, device=device)
    zeros = places.new_zeros(rows + 1)
    offsets = torch.cat([zeros[:1], zeros[1:] + rows])
    return AttentionBatch(places, places, places + 1, torch.zeros_like(places), zeros, offsets, offsets, places)


def _trial_layers(kernels: Kernels) -> tuple[Tensor, Callable[[], None]]:
    """The hidden states of a prompt of four tokens, and what computes them."""
    rows, width, heads = 4, _TRIAL_WIDTH, Heads(128, 128**-0.5)
    randn = _seeded_randn(kernels)
    qkv_weight, out_weight = (
        kernels.pack([randn(outputs, width) / width**0.5], outputs, width, BF16) for outputs in (3 * width, width)
    )
    start, hidden, attended = randn(3, rows, width)
    qkv, norm = randn(rows, 3 * width), Norm(randn(width), 1e-6)
    cache = kernels.new_cache(1, width // heads.size, rows, heads.size, torch.bfloat16)[0]
    batch = _prompt(rows, kernels.device)

    def run() -> None:
        kernels.rescale(start, hidden)
        for _ in range(_TRIAL_LAYERS):
            kernels.linear(hidden, qkv_weight, qkv, norm=norm)
            kernels.attention(qkv, cache, batch, None, attended, heads)
            kernels.linear(attended, out_weight, hidden, accumulate=True)

    return hidden, run
