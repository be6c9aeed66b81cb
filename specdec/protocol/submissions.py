"""What ingress and the router say to each other.

A submission has one or more prompts with `n` choices each. An `index` counts through the choices of all of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from specdec.config import ServerConfig
from specdec.errors import SpecdecError
from specdec.protocol.media import EarlyInput
from specdec.protocol.outputs import LogprobTable, Outputs
from specdec.protocol.requests import TokenizedRequest

# From ingress


@dataclass(frozen=True)
class SubmittedPrompt:
    request: TokenizedRequest
    page_hashes: list[bytes]
    outputs: dict[int, list[int]]  # the tokens so far of each choice that has not ended
    wants_logprobs: bool = False
    fingerprint: str | None = None  # of the verifier that gave those tokens


@dataclass(frozen=True)
class Submit:
    id: int
    model: str
    prompts: list[SubmittedPrompt]
    waited_seconds: float  # since the request arrived
    is_resubmission: bool = False  # an earlier router took it, so it is not refused for a full queue


@dataclass(frozen=True)
class EncodeEarly:
    model: str
    early: EarlyInput


@dataclass(frozen=True)
class Cancel:
    id: int
    index: int | None = None  # None for all


@dataclass(frozen=True)
class CountRequest:
    status: str


@dataclass(frozen=True)
class CountArriving:
    """The requests that this ingress is still tokenising, or whose media it is decoding."""

    model: str
    count: int
    adapters: frozenset[str] = frozenset()  # the digests of those that they have picked


@dataclass(frozen=True)
class AskForMetrics:
    id: int


@dataclass(frozen=True)
class UpdateWeights:
    id: int
    model: str
    path: Any  # as in a `Source`


@dataclass(frozen=True)
class SetAdapter:
    id: int
    model: str
    name: str
    path: str | None  # None unloads it


# From the router


class ModelStatus(NamedTuple):
    context_length: int  # of the roomiest verifier, or the last that there was
    has_verifier: bool
    adapters: dict[str, str]  # their digests, by name


@dataclass(frozen=True)
class Status:
    """The first message, and again whenever it changes."""

    config: ServerConfig
    models: dict[str, ModelStatus]


@dataclass(frozen=True)
class Started:
    """Comes before a choice's first tokens."""

    id: int
    index: int
    fingerprint: str
    num_cached_tokens: int
    num_pruned_tokens: int
    prompt_logprobs: LogprobTable | None  # with the first of a prompt's choices only


class Tokens(NamedTuple):
    outputs: Outputs
    places: list[int]  # of those that are for this ingress
    ids: list[int]
    indices: list[int]


@dataclass(frozen=True)
class Failed:
    id: int
    error: SpecdecError


@dataclass(frozen=True)
class Answer:
    """To a question or an order."""

    id: int
    value: Any  # or the error
