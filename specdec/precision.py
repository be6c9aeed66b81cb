"""The number formats that a model can run in."""

from enum import StrEnum
from typing import Literal

GROUP_SIZE = 32  # the channels that share a scale in the integer formats

CachePrecision = Literal["bf16", "int8"]  # a model in fp32 has fp32 in place of bf16


class Precision(StrEnum):
    """`wXaY` is X-bit weights times Y-bit activations."""

    FP32 = "fp32"
    BF16 = "bf16"
    W8A8 = "w8a8"
    W5A8 = "w5a8"
    W4A16 = "w4a16"
    W4A8 = "w4a8"
    W4A4 = "w4a4"
    NF4 = "nf4"  # bitsandbytes' codebook, times 16-bit activations

    @property
    def weight_bits(self) -> int:
        return {"fp32": 32, "bf16": 16, "w8a8": 8, "w5a8": 5}.get(self, 4)

    @property
    def activation_bits(self) -> int:
        return {"fp32": 32, "w8a8": 8, "w5a8": 8, "w4a8": 8, "w4a4": 4}.get(self, 16)

    @property
    def is_quantized(self) -> bool:
        return self.weight_bits <= 8

    @property
    def is_rotated(self) -> bool:
        """QSpec's pair. A rotation suits 4-bit activations, but costs the weights a little accuracy."""
        return self in (Precision.W4A16, Precision.W4A4)

    @property
    def for_vocabulary(self) -> "Precision":
        """The precision of the embedding, the output layer and a vision tower, which 4 bits would hurt the most."""
        if self is Precision.NF4:
            return Precision.BF16  # as bitsandbytes leaves them
        return Precision.W8A8 if self.weight_bits == 4 else self
