"""The Open Compute Project's MXFP4: 4-bit floats, and a power of two for each group of 32."""

import torch
from torch import Tensor

from specdec.kernels.coded import Coded, Factor, signed, unpack_bits
from specdec.kernels.formats import MXFP4
from specdec.precision import GROUP_SIZE

_BF16_FRACTION_BITS = 7


def decode_mxfp4(packed: Tensor, exponents: Tensor) -> Coded:
    """The very same numbers. Both are uint8, and the earlier channel lies in the low half of a byte."""
    if exponents.dtype != torch.uint8 or exponents.numel() * GROUP_SIZE != 2 * packed.numel():
        raise ValueError(f"MXFP4 needs a byte's exponent for each {GROUP_SIZE} weights")
    scales = (exponents.to(torch.int16) << _BF16_FRACTION_BITS).view(torch.bfloat16)  # both have the bias 127
    return Coded(MXFP4, signed(unpack_bits(packed.flatten(1), 4), 4), {"scale": Factor(scales, GROUP_SIZE)})
