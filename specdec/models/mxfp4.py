"""The Open Compute Project's MXFP4: 4-bit floats, and a power of two for each group of 32."""

import torch
from torch import Tensor

from specdec.models.bitsandbytes import CodebookMatrix

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODEBOOK = _MAGNITUDES + tuple(-magnitude for magnitude in _MAGNITUDES)
_BF16_FRACTION_BITS = 7


def decode_mxfp4(blocks: Tensor, exponents: Tensor) -> CodebookMatrix:
    """The very same numbers. `blocks` is uint8 [rows, groups, 16], the earlier channel in the low half of a byte."""
    nibbles = (blocks << 4 | blocks >> 4).flatten(1)
    scales = (exponents.to(torch.int16) << _BF16_FRACTION_BITS).view(torch.bfloat16)  # both have the bias 127
    return CodebookMatrix(nibbles, scales, _CODEBOOK)
