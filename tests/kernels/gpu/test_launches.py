"""How many kernels a pass launches, and what the fast ones compile to."""

import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from specdec.doctor.decoders import logits_of, random_decoder
from specdec.doctor.sizes import REAL
from specdec.kernels.coded import Factor
from specdec.kernels.cuda import tiling
from specdec.kernels.cuda.linear import Epilogue, linear
from specdec.kernels.cuda.packing import empty_matrix, with_factors
from specdec.kernels.formats import BF16, FP8, FP8_BY_FP8, INT4
from specdec.models.segments import Segment
from tests.kernels.gpu.compiler import compiled_for
from tests.kernels.gpu.test_compilation import META, SHARED_BYTES, MetaKernels, MetaWeights, empty


class Launches(TorchDispatchMode):
    """Counts PyTorch's operators too, unless they only find or view memory."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += not operator.is_view and "empty" not in operator.name()
        return operator(*arguments, **options or {})


def count_launches(precision, layers, rows):
    whole = REAL.shapes["7B"]
    shape = replace(whole, layers=whole.layers[:layers], ties_embeddings=True)
    with patch("specdec.doctor.decoders.RandomWeights", MetaWeights), patch.object(JITFunction, "run") as launch:
        decoder = random_decoder(MetaKernels(), shape, precision, rows=128, slots=4096)
        step = Segment(np.arange(1000 + rows), range(1000, 1000 + rows))
        logits_of(decoder, [0] * rows, step)
        launch.reset_mock()
        with Launches() as others:
            logits_of(decoder, [0] * rows, step)
    return launch.call_count + others.count


@pytest.mark.parametrize("precision", REAL.precisions)
@pytest.mark.parametrize("rows", [1, 128])
def test_a_dense_layer_takes_at_most_7_kernels(precision, rows):
    assert 4 < count_launches(precision, 2, rows) - count_launches(precision, 1, rows) <= 7


def compile_product(capability, weight, rows, tile):
    x, out = empty(rows, weight.inputs), empty(rows, weight.outputs)
    with compiled_for(capability) as binaries:
        linear(x, weight, out, empty(9, dtype=torch.int32), None, Epilogue(None), tile)
    return binaries[-1]


def wide_matrix(weight_format, activation_bits=8):
    scales = Factor(empty(0), 128) if weight_format == FP8_BY_FP8 else Factor(empty(0, dtype=torch.bfloat16), 32)
    weight = empty_matrix(65536, 3584, weight_format, META)
    weight = with_factors(weight, {"scale": scales} if weight_format.is_scaled else {})
    return replace(weight, wanted_activation_bits=activation_bits)


@pytest.mark.parametrize(
    ("weight_format", "activation_bits", "operands"),
    [
        (BF16, 16, "f32.bf16.bf16"),
        (FP8_BY_FP8, 8, "f32.e4m3.e4m3"),
        (INT4, 16, "f32.bf16.bf16"),
        (INT4, 8, "s32.s8.s8"),
    ],
)
def test_large_products_load_with_tma_and_spill_nothing(weight_format, activation_bits, operands):
    weight = wide_matrix(weight_format, activation_bits)
    tiles = [tile for tile in tiling.candidates(weight, has_tma=True)[None] if tile.uses_tma]
    assert tiles
    for tile in tiles:
        product = compile_product(90, weight, 2048, tile)
        assert "cp.async.bulk.tensor.2d" in product.ptx
        assert re.search(rf"wgmma\.mma_async\S*m64n{tile.rows}k\d+\.{operands}", product.ptx)
        assert product.spilled_bytes == 0
        assert product.shared_bytes <= SHARED_BYTES[90]
        assert product.waits_first
        if weight_format == BF16:  # straight from shared memory, and with the next step under way
            assert not product.operand_widths
            assert re.search(r"wgmma\.wait_group\.sync\.aligned 1", product.ptx)


@pytest.mark.parametrize(("capability", "instruction"), [(89, r"mma\.sync"), (90, r"wgmma\.mma_async")])
def test_one_row_of_fp8_runs_on_the_fp8_tensor_cores(capability, instruction):
    """Hopper's two instructions sum differently, so a single row must take the same one as many."""
    product = compile_product(capability, wide_matrix(FP8_BY_FP8), 1, None)
    assert re.search(rf"{instruction}\S*k32\.\S*f32\.e4m3\.e4m3", product.ptx)
    assert product.spilled_bytes == 0


def test_a_product_asks_for_its_weights_before_it_waits():
    ptx = compile_product(90, wide_matrix(BF16), 1, None).ptx
    assert ptx.index("prefetch.global.L2") < ptx.index("griddepcontrol.wait")


def test_many_rows_of_fp8_fit_the_smallest_ampere():
    weight = replace(wide_matrix(FP8_BY_FP8), format=FP8)
    assert compile_product(80, weight, 2048, None).shared_bytes <= SHARED_BYTES[80]
