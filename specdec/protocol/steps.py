"""What the router and the workers say to each other: token ids, pixels and settings, never a model's tensors."""

from bisect import bisect_left, bisect_right
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import NamedTuple

import numpy as np

from specdec.protocol.costs import CostModel, Timing
from specdec.protocol.media import Piece
from specdec.protocol.trees import DraftTree, Prices, Source

PAGE_SIZE = 16


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Sampling:
    """With the tokens so far, all that decides the next one."""

    seed: int = 0
    choice: int = 0  # which of a request's `n`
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


@dataclass(eq=False)
class SequenceState:
    """The router and each worker keep their own copy."""

    id: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling
    _: KW_ONLY
    cache_key: bytes | None = None  # it shares prefixes with its equals; None with nobody
    aligns: bool = False  # whether its prefill keeps the model's predictions
    wants_prompt_logprobs: bool = False

    pieces: list[tuple[int, Piece]] = field(default_factory=list)  # of its media, each by its first position
    axes: np.ndarray | None = None  # M-RoPE's [3, prompt tokens]
    scored_from: int | None = None  # from here on, the prompt's attention to its video is measured
    visible: np.ndarray | None = None  # the prompt's positions that a drafter sees, if not all
    origins: np.ndarray | None = None  # in a drafter's pruned copy, the position that each prompt token came from

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def copy(self) -> "SequenceState":
        copied = SequenceState(**{entry.name: getattr(self, entry.name) for entry in fields(SequenceState)})
        copied.token_ids = self.token_ids.copy()
        return copied

    def pieces_within(self, start: int, stop: int) -> range:
        """The indices of the pieces that have tokens at these original positions."""
        first = bisect_right(self.pieces, start, key=lambda placed: placed[0] + placed[1].num_tokens)
        return range(first, bisect_left(self.pieces, stop, key=lambda placed: placed[0]))

    def original_positions(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.origins is None else _continued(self.origins, positions)

    def axes_at(self, positions: np.ndarray) -> np.ndarray | None:
        return None if self.axes is None else _continued(self.axes, self.original_positions(positions))


def _continued(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Past its end, `values` counts on from its last."""
    within = np.minimum(indices, values.shape[-1] - 1)
    return values[..., within] + (indices - within)


@dataclass(frozen=True)
class DraftRequest:
    sequence_id: int
    max_nodes: int
    max_depth: int
    min_nodes: int = 0  # drafted whether or not they pay
    is_chain: bool = False
    uses_model: bool = True
    retrieves: bool = False


@dataclass
class Step:
    """One pass of a verifier. Releases come first, so an id may be released and admitted again."""

    released: list[int] = field(default_factory=list)
    admitted: list[SequenceState] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)  # the most uncomputed tokens of each sequence to run
    visible: dict[int, np.ndarray] = field(default_factory=dict)  # of the sequences pruned since the last step
    drafts: dict[int, DraftTree] = field(default_factory=dict)  # from a drafter on its own replica
    draft_requests: list[DraftRequest] = field(default_factory=list)
    prices: Prices | None = None


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Prefill:
    """What a finished prefill found out."""

    logprobs: list[Logprobs] = field(default_factory=list)  # of the prompt's tokens after the first
    scores: np.ndarray | None = None  # the mean attention to each prompt position, from `scored_from` on
    tower_products: int = 0


@dataclass(frozen=True)
class Outcome:
    """A sequence's new tokens: the drafts that were accepted, then one more."""

    token_ids: list[int]
    logprobs: list[Logprobs] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # of the accepted drafts
    drafted: list[tuple[Source, int]] = field(default_factory=list)  # the source and depth of each node
    prefill: Prefill | None = None
    error: str | None = None  # why this sequence, and no other, cannot go on


@dataclass(frozen=True)
class StepResult:
    outcomes: dict[int, Outcome]
    num_free_pages: int
    timings: list[Timing] = field(default_factory=list)
    drafter_timings: list[Timing] = field(default_factory=list)
    num_cached_tokens: dict[int, int] = field(default_factory=dict)  # of each sequence that the step admitted


@dataclass(frozen=True)
class DraftStep:
    """One round of a drafter on its own replica."""

    released: list[int]
    admitted: list[SequenceState]
    new_token_ids: dict[int, list[int]]
    requests: list[DraftRequest]
    prices: Prices | None


@dataclass(frozen=True)
class DraftResult:
    drafts: dict[int, DraftTree]
    timings: list[Timing]
    encoding: frozenset[int] = frozenset()  # the sequences that have pieces left for its vision tower


@dataclass(frozen=True)
class DrafterInfo:
    costs: CostModel
    hardware: str  # equal for workers that take turns on one device
    shares_cache: bool = False
    has_tower: bool = False


@dataclass(frozen=True)
class VerifierInfo:
    fingerprint: str
    hardware: str
    vocab_size: int
    context_length: int
    num_pages: int
    max_rows: int
    max_sequences: int
    costs: CostModel
    drafter: DrafterInfo | None  # if it is colocated
