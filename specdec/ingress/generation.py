"""All the choices of one request, from their submission until the client has read them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from specdec.api.reply import Reply, TokenLogprob, Usage
from specdec.errors import SpecdecError
from specdec.ingress.admission import Admission, Admitted
from specdec.ingress.choice import Choice
from specdec.protocol.outputs import LogprobTable, Output
from specdec.protocol.submissions import Started, SubmittedPrompt


@dataclass
class _PromptState:
    admitted: Admitted
    choices: list[Choice]
    fingerprint: str | None = None  # once any choice has started
    logprob_table: LogprobTable | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)  # spelled once, for all choices


class Generation:
    """It has every token so far, so it can be submitted again to another router, and go on unchanged."""

    def __init__(
        self, prompts: list[Admitted], admission: Admission, arrived: float, make_room: Callable[[int], int]
    ) -> None:
        """`make_room` is told how many tokens are unread. It returns how many may be, or raises why they may not."""
        self.model = prompts[0].model  # which may be an adapter
        self.base_model = admission.config.name
        self.arrived = arrived
        self.choices: list[Choice] = []
        self.error: SpecdecError | None = None
        self.first_token_seconds: float | None = None
        self._speller = admission.speller
        self._prompts: list[_PromptState] = []
        self.n = prompts[0].tokenized.num_choices  # of each prompt
        for admitted in prompts:
            choices = [Choice(len(self.choices) + number, admitted, admission) for number in range(self.n)]
            self.choices += choices
            self._prompts.append(_PromptState(admitted, choices))
        self.num_open = len(self.choices)
        self._num_prompt_tokens = sum(len(admitted.token_ids) for admitted in prompts)
        self._num_tokens = 0
        self._num_unread_tokens = 0
        self._make_room = make_room
        self._max_unread_tokens = 0
        self._has_started = asyncio.Event()
        self._has_output = asyncio.Event()
        self._may_go_on = asyncio.Event()

    @property
    def is_read(self) -> bool:
        return not self.num_open and not self._num_unread_tokens

    @property
    def usage(self) -> Usage:
        """So far."""
        return Usage(self._num_prompt_tokens, self._num_tokens, self._num_prompt_tokens + self._num_tokens)

    # For the connection to the router

    def to_submit(self) -> list[SubmittedPrompt]:
        submitted = []
        for prompt in self._prompts:
            open_choices = [choice for choice in prompt.choices if not choice.finish_reason]
            outputs = {choice.index % self.n: choice.token_ids.copy() for choice in open_choices}
            admitted = prompt.admitted
            wants_logprobs = admitted.is_scored and prompt.fingerprint is None
            submitted.append(
                SubmittedPrompt(admitted.tokenized, admitted.page_hashes, outputs, wants_logprobs, prompt.fingerprint)
            )
        return submitted

    def start(self, message: Started) -> None:
        prompt = self._prompts[message.index // self.n]
        prompt.fingerprint = message.fingerprint
        prompt.logprob_table = prompt.logprob_table or message.prompt_logprobs
        self.choices[message.index].start(message)
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.arrived
            self._has_started.set()

    def add(self, index: int, output: Output) -> bool:
        """Returns whether a stop string or a tool call has ended the choice before the router would."""
        choice = self.choices[index]
        if choice.finish_reason:
            return False
        if self._num_unread_tokens > self._max_unread_tokens:
            try:
                self._max_unread_tokens = self._make_room(self._num_unread_tokens)
            except SpecdecError as error:
                self.fail(error)
                return False
        num_before = len(choice.token_ids)
        num_unread_before = choice.num_unread_tokens
        choice.add(output)
        self._num_tokens += len(choice.token_ids) - num_before
        self._num_unread_tokens += choice.num_unread_tokens - num_unread_before
        self._has_output.set()
        if not choice.finish_reason:
            return False
        self.num_open -= 1
        self._may_go_on.set()
        return not output.finish_reason

    def fail(self, error: SpecdecError) -> None:
        self.error = self.error or error
        for event in self._has_started, self._has_output, self._may_go_on:
            event.set()

    # For the client

    async def wait_for_start(self) -> None:
        await self._has_started.wait()

    async def wait_for_end(self) -> None:
        while self.num_open and not self.error:
            await self.pause()
        if self.num_open and self.error:
            raise self.error

    async def pause(self) -> None:
        """Lets tokens pile up until `resume`, but keeps no ending waiting."""
        await self._may_go_on.wait()
        self._may_go_on.clear()

    def resume(self) -> None:
        self._may_go_on.set()

    async def read(self) -> list[Reply]:
        """All that is new, as one chunk for each choice: a slow reader gets fewer, larger ones."""
        while not self._num_unread_tokens:
            if self.error:
                raise self.error
            self._has_output.clear()
            await self._has_output.wait()
        chunks = []
        for prompt in self._prompts:
            if prompt.admitted.is_scored and prompt.fingerprint and not prompt.logprobs:
                prompt.logprobs = await asyncio.to_thread(self._spell_prompt, prompt)
            for choice in prompt.choices:
                if choice.num_unread_tokens:
                    self._num_unread_tokens -= choice.num_unread_tokens
                    chunks.append(choice.read(prompt.logprobs))
        return chunks

    def _spell_prompt(self, prompt: _PromptState) -> list[TokenLogprob]:
        return self._speller.describe_prompt(prompt.admitted.token_ids, prompt.admitted.echo, prompt.logprob_table)
