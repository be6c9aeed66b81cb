"""Tiles and their trials, under the interpreter. Its clock is replaced, and the GPU's faults are planted."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError

from specdec.checkpoints.matrices import pack_matrix
from specdec.doctor.random_formats import STYLES, random_coded
from specdec.kernels.cuda import dependent_launch, parts, tiling, trials
from specdec.kernels.cuda.linear import COUNTERS, Epilogue, linear
from specdec.kernels.interface import Norm
from specdec.kernels.selection import create_kernels
from specdec.precision import Precision
from tests.kernels.problems import randn

pytestmark = pytest.mark.usefixtures("interpreter")


@pytest.mark.parametrize("inputs", [200, 700])
@pytest.mark.parametrize("style", ["bf16", "w8a8", "w4a16", "w4a8", "FP8"])
def test_every_tile_gives_the_same_bits(style, inputs):
    """With one part and with two, which one program sums in turn."""
    kernels, x, norm = create_kernels("cuda"), randn(0, 2, inputs), Norm(randn(1, inputs), 1e-6)
    part = random_coded(style, 130, inputs) if style in STYLES else randn(2, 130, inputs)
    weight = pack_matrix(kernels, [part], Precision.W4A8 if style in STYLES else Precision(style))
    assert parts.count_parts(weight) == 1 + inputs // 512
    kernels.linear(x, weight, expected := torch.empty(2, 130), norm=norm)
    choices = tiling.candidates(weight, has_tma=True)
    counters = torch.zeros(COUNTERS, dtype=torch.int32)
    # Tiles that differ only in warps and stages are the same to the interpreter.
    tiles = {tile._replace(warps=4, stages=1) for each in choices.values() for tile in each}
    for tile in tiles if inputs > 512 else [tile for tile in tiles if tile.holds_one_part]:
        with patch.object(parts, "count_sharers", return_value=1):
            linear(x, weight, out := torch.empty(2, 130), counters, norm, Epilogue(None), tile)
        assert torch.equal(out, expected), tile
        assert not counters.any()


NARROW, WIDE, WITH_TMA = tiling.Tile(64, 16, 4, 2), tiling.Tile(128, 16, 4, 2), tiling.Tile(128, 32, 4, 2, True)


@contextmanager
def starting(folder, fault=None):
    """Like a new process, on a GPU where later tiles are faster. Yields its clock and its warnings."""

    def faulty_linear(x, weight, out, counters, norm, epilogue, tile):
        linear(x, weight, out, counters, norm, epilogue, tile)
        if fault and tile.uses_tma:
            fault(out)

    with (
        triton.knobs.cache.scope(),
        patch.dict(tiling.TUNED, clear=True),
        patch.object(tiling, "candidates", return_value={3: [NARROW, WIDE, WITH_TMA]}),
        patch.object(trials, "linear", faulty_linear),
        patch.object(trials, "_seconds", side_effect=[3, 2, 1]) as clock,
        patch.object(trials.logger, "warning") as warning,
        patch("specdec.kernels.cuda.backend.TritonKernels.capture", lambda kernels, run: run() or run),
    ):
        triton.knobs.cache.dir = str(folder)
        yield clock, warning


def tuned_tile():
    kernels = create_kernels("cuda")
    matrices = [pack_matrix(kernels, [randn(seed, 40, 64)], Precision.BF16) for seed in range(2)]
    trials.tune_tiles(kernels, matrices, has_tma=True)
    return tiling.choose_tile(matrices[0], 3)


def flip_a_bit(out):
    out.view(torch.int32)[-1, -1] ^= 1


def test_the_fastest_tile_is_found_once(tmp_path):
    for timings in 3, 0:
        with starting(tmp_path) as (clock, warning):
            assert tuned_tile() == tuned_tile() == WITH_TMA
        assert (clock.call_count, warning.call_count) == (timings, 0)
    (stored,) = tmp_path.glob("*/tile")
    stored.write_bytes(b"\xff")
    with starting(tmp_path):
        assert tuned_tile() == WITH_TMA


def test_a_tile_that_changes_a_bit_is_left_unused_even_if_it_was_chosen_before(tmp_path):
    for fault, tile in (flip_a_bit, WIDE), (None, WITH_TMA), (flip_a_bit, WIDE):
        with starting(tmp_path, fault) as (_, warning):
            assert tuned_tile() == tile
        assert ("changes a result" in str(warning.call_args)) == bool(fault)


@pytest.mark.parametrize("fits", [True, False])
def test_a_tile_that_does_not_compile_or_fit_is_left_unused(tmp_path, fits):
    def fail(out):
        raise PTXASError("no such instruction") if fits else OutOfResources(2, 1, "shared memory")

    with starting(tmp_path, fail) as (_, warning):
        assert tuned_tile() == WIDE
    assert warning.call_count == fits


@pytest.mark.parametrize("races", [False, True])
def test_dependent_launch_is_used_only_if_it_changes_no_bit(tmp_path, races):
    kernels = create_kernels("cuda")
    attention = kernels.attention

    def is_early():
        return dependent_launch.launch_options(kernels.device)["launch_pdl"]

    def racing_attention(qkv, *arguments):
        attention(qkv.roll(1, 0) if races and is_early() else qkv, *arguments)

    with (
        starting(tmp_path) as (_, warning),
        patch.dict(dependent_launch.TRUSTED, clear=True),
        patch.multiple(trials, _TRIAL_WIDTH=128, _TRIAL_LAYERS=1, _LAPS=1),
        patch.object(kernels, "attention", racing_attention),
    ):
        assert not is_early()
        trials.try_dependent_launch(kernels)
        assert is_early() != races
    assert warning.call_count == races
