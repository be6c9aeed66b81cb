"""The router's record of a request. Each field that changes has one owner, which alone writes it."""

from dataclasses import dataclass, field
from typing import Protocol

from specdec.errors import SpecdecError
from specdec.protocol.channel import Channel
from specdec.protocol.outputs import PrefillResult
from specdec.protocol.requests import TokenizedRequest
from specdec.protocol.steps import NewSequence
from specdec.router.pruning import Pruning


class Client(Protocol):
    """One request. However many prompts and choices it has, it gets one fair share."""

    id: int
    channel: Channel  # to its ingress

    def start(self, sequence: "Sequence", prefill: PrefillResult) -> None:
        """Before its first tokens."""

    def finish(self, sequence: "Sequence") -> None:
        """After its last."""

    def fail(self, error: SpecdecError) -> None:
        """Must cancel all its sequences."""


@dataclass(eq=False)
class SequenceGroup:
    """One prompt's sequences. They stay on one verifier, where they share its prefill."""

    id: int
    client: Client
    request: TokenizedRequest
    pruning: Pruning
    page_hashes: list[bytes] = field(default_factory=list)

    # Placement's.
    sequences: list["Sequence"] = field(default_factory=list)  # that have not ended
    fingerprint: str | None = None  # of the verifier that gave its first token; no other kind may give the rest
    wants_prompt_logprobs: bool = False
    num_fruitless_moves: int = 0

    @property
    def length(self) -> int:
        return max(sequence.length for sequence in self.sequences)


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice."""

    id: int
    group: SequenceGroup
    choice: int
    index: int = 0  # among its client's
    last_token_time: float = 0

    # The scheduler's.
    output_token_ids: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0  # by its present verifier, until it decodes
    is_decoding: bool = False
    length: int = field(init=False)

    def __post_init__(self) -> None:
        self.length = len(self.group.request.prompt.token_ids) + len(self.output_token_ids)

    @property
    def num_pending_tokens(self) -> int:
        return 1 if self.is_decoding else self.length - self.num_computed_tokens

    def for_worker(self, *, has_sibling_there: bool) -> NewSequence:
        group = self.group
        return NewSequence(
            id=self.id,
            request_id=group.id,
            request=None if has_sibling_there else group.request,
            choice=self.choice,
            output_token_ids=self.output_token_ids.copy(),
            wants_prompt_logprobs=group.wants_prompt_logprobs,
            scored_from=group.pruning.scored_from,
            visible=group.pruning.visible,
            page_hashes=group.page_hashes,
        )
