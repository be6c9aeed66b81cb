"""What the router and the workers say to each other: token ids and settings, never tensors."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

from specdec.engine.costs import CostModel, Timing
from specdec.proposers.tree import DraftTree, Prices, Source

PAGE_SIZE = 16


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Sampling:
    """With the tokens so far, all that decides the next one."""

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


@dataclass(eq=False)
class SequenceState:
    """The router and each worker keep their own copy."""

    id: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling
    cache_key: bytes | None = field(default=None, kw_only=True)  # shares prefixes with its equals; None with nobody
    aligns: bool = field(default=False, kw_only=True)  # whether its prefill keeps the model's predictions

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def copy(self) -> "SequenceState":
        values = {entry.name: getattr(self, entry.name) for entry in fields(SequenceState)}
        return SequenceState(**values | {"token_ids": self.token_ids.copy()})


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
    drafts: dict[int, DraftTree] = field(default_factory=dict)  # from a drafter on its own replica
    draft_requests: list[DraftRequest] = field(default_factory=list)
    prices: Prices | None = None


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Outcome:
    """A sequence's new tokens: the drafts that were accepted, then one more."""

    token_ids: list[int]
    num_drafted_tokens: int = 0
    logprobs: list[Logprobs] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # of the accepted drafts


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


@dataclass(frozen=True)
class VerifierInfo:
    fingerprint: str
    vocab_size: int
    context_length: int
    num_pages: int
    max_rows: int
    max_sequences: int
    costs: CostModel
    drafter_costs: CostModel | None  # of a colocated drafter
    drafter_shares_cache: bool
