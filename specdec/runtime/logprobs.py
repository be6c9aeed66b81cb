"""Log-probabilities: computed on the device, and read from the one array that brings them back."""

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.protocol.outputs import LogprobTable

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def width(count: int) -> int:
    return 2 + 2 * count


def compute(kernels: Kernels, logits: Tensor, token_ids: Tensor, count: int) -> Tensor:
    """For each row: how many beat its token, that token's logprob, those of the `count` best, and their ids' bits.

    It overwrites the logits.
    """
    totals = kernels.log_sum_exp(logits)[:, None]
    top_ids, top = kernels.top_tokens(logits, kernels.greedy(len(logits)), max(count, 1))
    chosen = logits.gather(1, token_ids.long().view(-1, 1))
    num_better = logits.gt_(chosen).sum(1, keepdim=True)
    return torch.cat([num_better, chosen - totals, top[:, :count] - totals, top_ids[:, :count].view(torch.float32)], 1)


def read(array: np.ndarray, count: int) -> LogprobTable:
    """With the first `count` of each row's best."""
    first_id = array.shape[1] // 2 + 1
    values = np.fmax(array[:, 1 : 2 + count], _LOWEST_LOGPROB)
    top_ids = array[:, first_id : first_id + count].view(np.int32)
    return LogprobTable(values[:, 0], array[:, 0].astype(np.int32) + 1, top_ids, values[:, 1:])
