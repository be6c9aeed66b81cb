"""The number formats that a model can run in."""

from enum import StrEnum


class Precision(StrEnum):
    """`wXaY` is X-bit weights times Y-bit activations."""

    FP32 = "fp32"
    BF16 = "bf16"
    W8A8 = "w8a8"
    W4A16 = "w4a16"
    W4A8 = "w4a8"

    @property
    def weight_bits(self) -> int:
        return {"fp32": 32, "bf16": 16, "w8a8": 8, "w4a16": 4, "w4a8": 4}[self]

    @property
    def is_quantized(self) -> bool:
        return self.weight_bits <= 8

    @property
    def for_vocabulary(self) -> "Precision":
        """The precision of the embedding and the output layer, which 4 bits would hurt the most."""
        return Precision.W8A8 if self.is_quantized else self
