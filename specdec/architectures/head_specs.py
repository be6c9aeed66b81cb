"""What a draft head has beyond a decoder's layers, as plain data. It needs no torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AuxStatesSpec:
    """Which of the verifier's hidden states a head reads, and how they become its *features*."""

    layers: tuple[int, ...]  # the state as it enters each; the number of layers stands for the last one's output
    verifier_size: int
    norms_last_state: bool = False  # with the verifier's final norm
    norm: Literal["each", "joined"] | None = None  # the head's own, before the projection


@dataclass(frozen=True)
class HeadSpec:
    kind: Literal["EAGLE-3", "MTP", "DFlash", "DSpark"]
    aux_states: AuxStatesSpec
    num_outputs: int  # the tokens that it can guess
    # Of EAGLE-3 and MTP, which take a pass for each level of a tree:
    norms_residual: bool = False
    norms_feedback: bool = False
    norms_logits: bool = True
    # Of DFlash and DSpark, which guess a block of positions in one pass:
    block_size: int = 0
    mask_token_id: int = 0
    guesses_from_anchor: bool = False  # each row guesses the next position; otherwise each mask guesses its own
    markov_rank: int = 0
