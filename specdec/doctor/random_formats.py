"""Random matrices in each of the ways that checkpoints store them."""

import math

import torch

from specdec.kernels import formats
from specdec.kernels.coded import WHOLE_ROW, Coded, Factor
from specdec.kernels.formats import WeightFormat

_K_FACTORS = {"scale": (torch.float16, 256), "subscale": (torch.int8, 32)}
_K_OFFSETS = {"offset": (torch.float16, 256), "suboffset": (torch.int8, 32)}
_ZERO_POINTS = {"scale": (torch.float16, 128), "zero_point": (torch.int8, 128)}

# Each one's format, and its factors' types and spans.
STYLES: dict[str, tuple[WeightFormat, dict[str, tuple[torch.dtype, int]]]] = {
    "Q4_0": (formats.INT4, {"scale": (torch.float16, 32)}),
    "Q4_K": (formats.UINT4, _K_FACTORS | _K_OFFSETS),
    "Q5_1": (formats.UINT5, {"scale": (torch.float16, 32), "offset": (torch.float16, 32)}),
    "Q6_K": (formats.INT6, _K_FACTORS | {"subscale": (torch.int8, 16)}),
    "AWQ": (formats.INT4, _ZERO_POINTS),
    "act-order": (formats.INT4, _ZERO_POINTS),
    "int8 by row": (formats.INT8, {"scale": (torch.float32, WHOLE_ROW), "zero_point": (torch.int8, WHOLE_ROW)}),
    "split int8": (formats.SPLIT_INT8, {"scale": (torch.bfloat16, 32)}),
    "FP8": (formats.FP8, {"scale": (torch.float32, 128)}),
    "codebook": (formats.with_codebook("cubes", (torch.arange(-8, 8) / 8) ** 3), {"scale": (torch.float32, 64)}),
}


def random_coded(style: str, outputs: int, inputs: int, seed: int = 0) -> Coded:
    """Its weights have about the size that keeps a product's inputs at theirs."""
    generator = torch.Generator().manual_seed(seed)
    weight_format, kinds = STYLES[style]
    half = 1 << weight_format.bits - 1
    codes = torch.randint(-half, half, (outputs, inputs), generator=generator, dtype=torch.int8)
    if weight_format == formats.FP8:
        codes[codes & 127 == 127] = 0  # NaN
    size = 1 / (1 if weight_format.codebook else half) / math.sqrt(inputs) / (4 if "subscale" in kinds else 1)
    factors = {}
    for name, (dtype, span) in kinds.items():
        values = torch.randn(outputs, math.ceil(inputs / span), generator=generator)
        factors[name] = Factor((values * (4 if dtype == torch.int8 else size)).to(dtype), span)
    group_ids = torch.randperm(inputs, generator=generator) // 128 if style == "act-order" else None
    return Coded(weight_format, codes, factors, group_ids)
