"""The order of a sum that ranks may share, which makes its bits the same on any number of them.

Its terms are cut into 1, 2, 4 or 8 runs, the *leaves*, by the model's shape alone. Each leaf is summed from zero, and
they are added in pairs: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). A rank holds a subtree, and a collective adds
the ranks' sums in the same way.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `specdec plan` does without torch
    from torch import Tensor

MAX_LEAVES = 8


def add_in_pairs(terms: Sequence["Tensor"]) -> "Tensor":
    half = len(terms) // 2
    return add_in_pairs(terms[:half]) + add_in_pairs(terms[half:]) if half else terms[0]
