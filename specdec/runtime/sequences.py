"""A worker's own copy of a sequence."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from specdec.protocol.requests import TokenizedRequest
from specdec.protocol.steps import NewSequence


@dataclass(eq=False)
class SequenceState:
    id: int
    request: TokenizedRequest
    token_ids: list[int]  # the prompt's, then the output's; only the worker's step appends to them
    choice: int = 0
    # The router decides these three. See `NewSequence`.
    wants_prompt_logprobs: bool = False
    scored_from: int | None = None
    visible: np.ndarray | None = None
    num_scored_tokens: int = 0  # leading ones of the prompt, whose logprobs are known without running them
    short_length: int = 0  # of its model's LongRoPE

    def __post_init__(self) -> None:
        self.prompt = self.request.prompt
        self.sampling = self.request.sampling
        self.drafting = self.request.drafting
        self.num_prompt_tokens = len(self.prompt)
        self.max_length = self.request.max_length
        # transformers computes all keys anew once a sequence turns long. Here it ends, and the router admits it again.
        if len(self.token_ids) <= self.short_length:
            self.max_length = min(self.max_length, self.short_length + 1)
        elif self.short_length:
            self.prompt = self.prompt.as_long()

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_pruned_tokens(self) -> int:
        return 0 if self.visible is None else self.num_prompt_tokens - len(self.visible)


class Sequences(dict[int, SequenceState]):
    """Those that a worker holds, by id. The choices of a request share one copy of it."""

    def __init__(self, short_length: int = 0) -> None:
        super().__init__()
        self._short_length = short_length
        self._requests = WeakValueDictionary[int, TokenizedRequest]()

    def admit(self, new: NewSequence) -> SequenceState:
        if new.request:
            self._requests[new.request_id] = new.request
        request = self._requests[new.request_id]
        token_ids = request.prompt.token_ids + new.output_token_ids
        self[new.id] = SequenceState(
            new.id,
            request,
            token_ids,
            new.choice,
            new.wants_prompt_logprobs,
            new.scored_from,
            new.visible,
            short_length=self._short_length,
        )
        return self[new.id]
