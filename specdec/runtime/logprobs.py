"""Log-probabilities: computed on the device, then read from the arrays that one fetch brings back."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from torch import Tensor

from specdec.kernels.interface import Draw, Kernels
from specdec.protocol.outputs import LogprobTable

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def compute(kernels: Kernels, logits: Tensor, token_ids: Tensor, count: int) -> list[Tensor]:
    """Three tensors, for each row's token in `token_ids` and its `count` best."""
    totals = kernels.log_sum_exp(logits)[:, None]
    top_ids, top = kernels.top_tokens(logits, [Draw()] * len(logits), max(count, 1))
    chosen = logits.gather(1, token_ids.long().view(-1, 1))
    return [chosen - totals, top_ids[:, :count], top[:, :count] - totals]


def read(arrays: Iterator[np.ndarray]) -> LogprobTable:
    """Takes the next three arrays."""
    chosen, top_ids, top = islice(arrays, 3)
    return LogprobTable(np.fmax(chosen.ravel(), _LOWEST_LOGPROB), top_ids, np.fmax(top, _LOWEST_LOGPROB))
