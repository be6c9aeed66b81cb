"""AASD's conditional verification: a row takes its token from the prompt if that is likely enough for the entropy."""

import math

import torch
from torch import Tensor

from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import Sequence


def favour(runner: ModelRunner, logits: Tensor, place: int, sequence: Sequence, max_nodes: int) -> None:
    """In place, for the sequence at this place in the batch. A row at a time, so that its sums keep their order."""
    assert sequence.request.sampling.conditional
    alpha, beta = sequence.request.sampling.conditional
    rows, token_ids = torch.empty(2, 1 + max_nodes, 1, dtype=torch.int64, device=logits.device)
    runner.kernels.launch("find_favoured", len(rows), runner.address, place, rows.data_ptr(), token_ids.data_ptr())
    for row, token_id in zip(rows, token_ids, strict=True):
        own, index = logits[row][0], token_id.clamp(min=0)
        probabilities = own.double().softmax(0)
        threshold = torch.minimum(alpha * torch.special.entr(probabilities).sum() + beta, probabilities.max())
        is_taken = (token_id >= 0) & (probabilities[index] >= threshold)
        logits[row] = own.masked_fill(is_taken, -math.inf).index_copy_(0, index, own[index])
