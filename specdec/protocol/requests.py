"""A request once ingress has tokenised it. Nobody changes it afterwards, so all its choices share one copy."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from specdec.config import DraftShape, Speculation
from specdec.protocol.media import EncoderInput

Outline = list[list[int]]  # the tokens of a tool's call: before its first value, between the others, and after the last

_OPENING_TOKENS = 64
# At least so many, and fewer than twice as many. With 256, a summary took a fifth more passes.
_ENDING_TOKENS = 1024


class PlacedInput(NamedTuple):
    """An encoder input, and where its placeholder tokens begin."""

    start: int
    content: EncoderInput

    @property
    def stop(self) -> int:
        return self.start + self.content.num_tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    cache_key: bytes | None = None  # it shares prefixes with its equals; None with nobody
    encoder_inputs: list[PlacedInput] = field(default_factory=list)
    axes: np.ndarray | None = None  # M-RoPE's [3, tokens]
    origins: np.ndarray | None = None  # in a drafter's pruned copy, the position that each token came from
    tenant: bytes = b""  # scopes every other cache, since a hit shows in the timing
    is_long: bool = False  # whether LongRoPE turns all its sequence's tokens by the long factors
    adapter: str | None = None  # by its digest, which `cache_key` must hold too

    def __len__(self) -> int:
        return len(self.token_ids)

    def middle(self, num_skimmed: int = 0) -> range:
        """What a drafter may skip of a long text.

        Unless it only skims so many tokens, this grows in steps, so that most turns find the last one's cached.
        """
        if self.encoder_inputs:
            return range(0)
        if num_skimmed:
            return range(2 * num_skimmed // 3, len(self) - num_skimmed // 3)
        num_steps = (len(self) - _OPENING_TOKENS) // _ENDING_TOKENS - 1
        return range(_OPENING_TOKENS, _OPENING_TOKENS + num_steps * _ENDING_TOKENS)

    def as_long(self) -> "Prompt":
        """Its keys differ then, so it shares pages only with other long sequences."""
        return replace(self, is_long=True, cache_key=self.cache_key and self.cache_key + b"long")

    def inputs_within(self, start: int, stop: int) -> range:
        """The indices of the encoder inputs that have tokens at these original positions."""
        first = bisect_right(self.encoder_inputs, start, key=lambda placed: placed.stop)
        last = bisect_left(self.encoder_inputs, stop, key=lambda placed: placed.start)
        return range(first, last)

    def inputs_among(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Each encoder input that has tokens among these, and those tokens, counted from `start`."""
        positions = self.original_positions(np.arange(start, stop))
        for index in self.inputs_within(int(positions[0]), int(positions[-1]) + 1):
            placed = self.encoder_inputs[index]
            first, last = np.searchsorted(positions, [placed.start, placed.stop]).tolist()
            if first < last:  # pruning may have left none
                yield index, slice(first, last)

    def original_positions(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.origins is None else _continued(self.origins, positions)

    def axes_at(self, positions: np.ndarray) -> np.ndarray | None:
        return None if self.axes is None else _continued(self.axes, self.original_positions(positions))


@dataclass(frozen=True)
class Sampling:
    """With the tokens so far and the choice's number, all that decides the next token."""

    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # barred until there are `min_tokens`
    top_logprobs: int | None = None  # None for no logprobs at all
    conditional: tuple[float, float] | None = None  # alpha and beta of AASD's conditional verification
    grammar: str | None = None  # in llguidance's form


@dataclass(frozen=True)
class DraftSettings:
    """They change a reply's speed, and never its tokens."""

    speculation: Speculation = "off"
    draft_tokens: int | None = None
    draft_shape: DraftShape = "chain"
    aligns: bool = False  # whether the prefill keeps the model's predictions, for alignment sampling
    keep_ratio: float = 1  # the share of the video tokens that the drafter sees
    is_guided: bool = True  # whether the verifier's attention picks them
    uses_history: bool = False  # whether it drafts from its tenant's earlier replies, and joins them
    outlines: list[Outline] = field(default_factory=list)


class Scoring(NamedTuple):
    """How a prompt's own logprobs are taken, if they are."""

    top_logprobs: int = 0
    last_token_id: int | None = None  # of a text that fills the context: it is scored, but not part of the prompt


@dataclass(frozen=True, eq=False)
class TokenizedRequest:
    prompt: Prompt
    sampling: Sampling
    drafting: DraftSettings
    max_length: int  # of the prompt and the output together
    num_choices: int = 1
    scoring: Scoring = field(default_factory=Scoring)
    has_stop_strings: bool = False  # which only ingress can find


def _continued(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Past its end, `values` counts on from its last."""
    within = np.minimum(indices, values.shape[-1] - 1)
    return values[..., within] + (indices - within)
