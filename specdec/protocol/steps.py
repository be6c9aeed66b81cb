"""What the router and the workers say to each other: token ids, pixels and settings, never a model's tensors."""

from dataclasses import dataclass, field

import numpy as np

from specdec.config import Limits
from specdec.errors import SpecdecError
from specdec.protocol.changes import Change
from specdec.protocol.costs import CostModel
from specdec.protocol.drafts import DraftPlan, RemoteDrafts
from specdec.protocol.media import EarlyInput
from specdec.protocol.outputs import Outputs, PrefillResult
from specdec.protocol.requests import TokenizedRequest


class SupersededError(Exception):
    """A newer router has taken the worker over."""


class WorkerError(Exception):
    """A worker in another process raised this."""


@dataclass(frozen=True)
class DrafterInfo:
    costs: CostModel
    hardware: str  # equal for workers that take turns on one device
    shares_cache: bool = False
    has_tower: bool = False
    block_size: int = 0  # if one pass of so many rows guesses a whole draft
    catch_up_share: float = 1  # what a token that it only reads costs, beside a usual row
    skips_middles: bool = False  # of long prompts: see `Prompt.middle`


@dataclass(frozen=True)
class VerifierInfo:
    fingerprint: str
    hardware: str
    context_length: int
    num_pages: int
    max_rows: int
    max_sequences: int
    costs: CostModel
    # How it stands to its `ModelState`.
    build: str = ""
    weights: str = ""  # their digest
    adapters: frozenset[str] = frozenset()  # theirs


@dataclass(frozen=True)
class NewSequence:
    """Gives a worker a sequence. From then on only new tokens travel."""

    id: int
    request_id: int
    request: TokenizedRequest | None  # None if the worker holds another of its choices
    choice: int = 0
    output_token_ids: list[int] = field(default_factory=list)  # from before a preemption or a failover
    wants_prompt_logprobs: bool = False
    scored_from: int | None = None  # from here on, the prompt's attention to its video is measured
    visible: np.ndarray | None = None  # the prompt's positions that a drafter sees, if not all
    page_hashes: list[bytes] = field(default_factory=list)  # of its prompt, if ingress has made them


@dataclass
class Step:
    """A time slice of a verifier. Releases come first, so an id may be released and admitted again.

    Every sequence whose prompt has been read decodes, unless it rests. A slice that holds a prefill is one round. Any
    other goes on until its time or its pages run out, a sequence ends, or the next round needs a drafter on another
    replica. On a GPU its last round is still running when it returns, and is part of the next result.
    """

    released: list[int] = field(default_factory=list)
    admitted: list[NewSequence] = field(default_factory=list)
    prefills: dict[int, int] = field(default_factory=dict)  # the most tokens of each prompt to run
    resting: list[int] = field(default_factory=list)
    seconds: float = 0
    spare_rows: int = 0  # for each round's drafts
    is_shared: bool = False  # whether one client's long pass would hold up another's stream
    visible: dict[int, np.ndarray] = field(default_factory=dict)  # of the sequences pruned since the last step
    early_inputs: list[EarlyInput] = field(default_factory=list)  # to encode in steps that have no rows
    drafts: RemoteDrafts | None = None  # None while there is no such drafter
    drafter: DrafterInfo | None = None  # sent once
    limits: Limits | None = None  # sent when they change
    change: Change | None = None  # in place of any round


@dataclass
class StepStatistics:
    num_tokens: int = 0
    batches: list[tuple[int, int]] = field(default_factory=list)  # the sequences and rows of each verifier pass
    verifier_seconds: list[float] = field(default_factory=list)
    drafter_seconds: list[float] = field(default_factory=list)
    drafted: bytes = b""  # a byte for each node, as in a `Report` of kernels/round/table.h
    accepted: bytes = b""
    auto_choices: bytes = b""  # for each sequence and round: 0 for no draft, 1 for lookups, 2 for the draft model


@dataclass
class StepResult:
    outputs: Outputs = field(default_factory=Outputs)
    errors: dict[int, SpecdecError] = field(default_factory=dict)  # why these sequences, and no others, cannot go on
    prefills: dict[int, PrefillResult] = field(default_factory=dict)
    num_computed_tokens: dict[int, int] = field(default_factory=dict)  # of the sequences that are being prefilled
    num_free_pages: int = 0
    costs: CostModel | None = None  # now and then
    plan: DraftPlan | None = None  # for a drafter on its own replica
    prefers_halves: bool = False  # whether to draft half of the batch while the other half is verified
    is_encoding_early: bool = False  # whether it wants another step for that
    statistics: StepStatistics = field(default_factory=StepStatistics)
    # After a change.
    answer: str | SpecdecError | None = None
    info: VerifierInfo | None = None


@dataclass(frozen=True)
class DraftStep:
    """One round of a drafter on its own replica."""

    released: list[int]
    admitted: list[NewSequence]
    plan: DraftPlan | None
    new_token_ids: list[list[int]]  # for each of its requests
    limits: Limits | None = None
