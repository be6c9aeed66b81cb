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


def changes_logits(sequence: SequenceState) -> bool:
    sampling = sequence.sampling
    is_too_short = sequence.num_output_tokens < sampling.min_tokens
    is_constrained = bool(sampling.logit_bias or sampling.grammar or sampling.conditional)
    return is_too_short or is_constrained or _has_penalties(sequence)


def adjust(logits: Tensor, sequence: SequenceState, paths: Paths, kernels: Kernels, transfers: Transfers) -> None:
    """Applies the bias, the penalties and `min_tokens` in place, by elementwise and so row-invariant steps."""
    sampling = sequence.sampling
    vocab_size = logits.shape[1]
    # A drafter's vocabulary may end before the verifier's.
    bias = {token_id: value for token_id, value in sampling.logit_bias.items() if token_id < vocab_size}
    if bias:
        logits[:, transfers.upload(list(bias))] += kernels.upload(np.array(list(bias.values()), np.float32))
    if _has_penalties(sequence):
        _penalize(logits, sequence, paths, transfers)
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


def _has_penalties(sequence: SequenceState) -> bool:
    sampling = sequence.sampling
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def _penalize(logits: Tensor, sequence: SequenceState, paths: Paths, transfers: Transfers) -> None:
    sampling = sequence.sampling
    vocab_size = logits.shape[1]

    def count(rows: Paths) -> Tensor:
        width = max(map(len, rows))
        # An extra column takes the padding.
        padded = [row + [vocab_size] * (width - len(row)) for row in rows]
        token_ids = transfers.upload(padded).clamp(max=vocab_size).long()
        counts = logits.new_zeros(len(rows), vocab_size + 1)
        counts.scatter_add_(1, token_ids, logits.new_ones(token_ids.shape))
        return counts[:, :-1]

    in_output = count([sequence.token_ids[sequence.num_prompt_tokens :]]) + count(paths)
    factor = sampling.repetition_penalty
    if factor != 1:
        is_seen = in_output + count([sequence.prompt.token_ids]) > 0
        penalized = torch.where(logits > 0, logits / factor, logits * factor)
        logits.copy_(torch.where(is_seen, penalized, logits))
    logits -= in_output * sampling.frequency_penalty
    logits -= in_output.clamp(max=1) * sampling.presence_penalty
