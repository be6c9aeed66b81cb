"""The choices that a model's config makes for the kernels. It needs no torch."""

import math
from enum import IntEnum
from typing import NamedTuple


class Activation(NamedTuple):
    """`x * sigmoid(slope * x + cubic * x**3)`. The defaults give SiLU.

    In a gated product, the gate is cut off at `limit`. Its partner is held within ±`limit`, then gets `up_offset`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 1e38
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # (1 + tanh(u)) / 2 is sigmoid(2u)


class Weighting(IntEnum):
    """How the router's logits become the weights of the chosen experts."""

    SOFTMAX_OF_CHOSEN = 0
    SOFTMAX_OF_ALL = 1
    SIGMOID = 2
