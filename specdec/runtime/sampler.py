"""A request's sampling settings, applied to rows of logits.

A row is known by its path: the draft tokens between the sequence's end and the row. Its token depends on
the sequence plus that path, so a draft's row chooses what plain decoding would have chosen there.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import Draw, Kernels
from specdec.kernels.noise import noise_key
from specdec.runtime.sequences import SequenceState
from specdec.runtime.transfers import Transfers

Paths = Sequence[list[int]]


def draws(sequence: SequenceState, paths: Paths) -> list[Draw]:
    sampling = sequence.sampling
    if sampling.temperature == 0:
        return [Draw()] * len(paths)
    keys = [noise_key(sampling.seed, sequence.num_output_tokens + len(path), sequence.choice) for path in paths]
    return [Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key) for key in keys]


def add_bias(logits: Tensor, sequence: SequenceState, kernels: Kernels) -> None:
    # A drafter's vocabulary may end before the verifier's.
    bias = {token_id: value for token_id, value in sequence.sampling.logit_bias.items() if token_id < logits.shape[1]}
    if bias:
        token_ids = kernels.upload(np.array(list(bias), np.int32))
        logits[:, token_ids] += kernels.upload(np.array(list(bias.values()), np.float32))


def is_constrained(sequence: SequenceState) -> bool:
    sampling = sequence.sampling
    return sequence.num_output_tokens < sampling.min_tokens or bool(sampling.grammar or sampling.conditional)


def bar_early_stops(logits: Tensor, sequence: SequenceState, paths: Paths, transfers: Transfers) -> None:
    sampling = sequence.sampling
    vocab_size = logits.shape[1]
    if sequence.num_output_tokens < sampling.min_tokens:
        barred = transfers.upload([token_id for token_id in sampling.stop_token_ids if token_id < vocab_size]).long()
        for row, path in zip(logits, paths, strict=True):
            if sequence.num_output_tokens + len(path) < sampling.min_tokens:
                row.index_fill_(0, barred, -math.inf)


def favour(logits: Tensor, sequence: SequenceState, token_ids: Sequence[int | None]) -> None:
    """Conditional verification: a row takes its token from the prompt if that is likely enough for the entropy."""
    if not sequence.sampling.conditional:
        return
    alpha, beta = sequence.sampling.conditional
    for row, token_id in zip(logits, token_ids, strict=True):
        if token_id is not None:
            logit = row[token_id].clone()
            probabilities = row.double().softmax(0)
            entropy = torch.special.entr(probabilities).sum()
            threshold = torch.minimum(alpha * entropy + beta, probabilities.max())
            row.masked_fill_(probabilities[token_id] >= threshold, -math.inf)
            row[token_id] = logit
