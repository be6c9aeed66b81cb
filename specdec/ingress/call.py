"""One call of the API, whatever its protocol: from its body to its last chunk, and its line in the log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable
from types import TracebackType
from typing import Self, TypeVar

from specdec.api.caller import Caller
from specdec.api.exchange import Json
from specdec.api.reply import Reply, is_large, total
from specdec.api.request import Request
from specdec.api.tokenization import TokenCount
from specdec.errors import InvalidRequestError, RequestTooLargeError, UploadTimeoutError
from specdec.ingress.admission import Admission, Admitted
from specdec.ingress.budget import SMALL_BODY_BYTES
from specdec.ingress.generation import Generation
from specdec.ingress.json_scan import JsonScanner
from specdec.ingress.parser import Parser
from specdec.ingress.service import Service
from specdec.protocol.media import EarlyInput
from specdec.protocol.submissions import CountRequest, EncodeEarly
from specdec.sandbox import CrashError
from specdec.validation import quote

T = TypeVar("T")

request_log = logging.getLogger("specdec.requests")

# A chunk costs Ray far more than a token costs us, so under load each stream gets fewer, larger ones.
_CHUNKS_PER_SECOND = 400
_UNPACED_STREAMS = 4
_SLOWEST_UPLOAD = 16 << 10  # bytes a second, on average
_PARSE_SECONDS = 60
_MAX_ECHOED_LOGPROBS = 1 << 22
_CLIENTS_WORDS = re.compile(r" \(got .*|(?<=template refuses them):.*", re.DOTALL)


async def write_out(write: Callable[..., T], reply: Reply, *arguments: object) -> T:
    """Puts a reply into its protocol's form; a large one off the event loop."""
    return await asyncio.to_thread(write, reply, *arguments) if is_large(reply) else write(reply, *arguments)


class Call:
    """A context manager. Leaving it cancels what has not ended, and gives back all that the call held."""

    caller: Caller  # for its protocol to set, once it has checked the key
    generation: Generation

    def __init__(self, service: Service, request_id: str | None = None, *, counts_success: bool = True) -> None:
        self._counts_success = counts_success  # a look at the models or the metrics is no request
        self._service = service
        self._request_id = request_id or uuid.uuid4().hex
        self._arrived = time.monotonic()
        self._generation_id: int | None = None
        self._is_streaming = False

    def __enter__(self) -> Self:
        self._service.num_open += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        service = self._service
        service.num_open -= 1
        if self._is_streaming:
            service.num_live_streams -= 1
        service.budget.release(self)
        if self._generation_id is not None:
            service.router.cancel(self._generation_id)
        if not (error or self._counts_success):
            return
        status = self._status(error)
        service.router.send(CountRequest(status))
        if request_log.isEnabledFor(logging.INFO):
            request_log.info("request id=%s status=%s %s", quote(self._request_id), status, self._summary(error))

    def reserve_body(self, num_bytes: int) -> None:
        """Sheds what load it can before a body is read."""
        service = self._service
        if num_bytes > service.limits.max_request_bytes:
            limit = service.limits.max_request_bytes
            raise RequestTooLargeError(f"the request has at least {num_bytes} bytes, past the limit of {limit}")
        least_busy = min(service.models, key=lambda name: service.num_waiting[name])
        service.check_queue(least_busy)  # only the body will say which model it is for
        service.budget.hold_body(self, num_bytes)

    async def receive_json(self, blocks: AsyncIterable[bytes], declared_bytes: int) -> bytes:
        self.reserve_body(declared_bytes)
        pause_seconds = self._service.limits.max_upload_pause_seconds
        scanner = JsonScanner(self._service.max_text_bytes())
        received = []  # joined at the end: a buffer that grew would leave its old copies in the heap
        num_bytes = 0
        try:
            async with asyncio.timeout(pause_seconds) as deadline:
                async for block in blocks:
                    received.append(block)
                    num_bytes += len(block)
                    if num_bytes > declared_bytes:
                        self.reserve_body(num_bytes)
                    scanner.add(block)
                    lag_seconds = max(0, time.monotonic() - self._arrived - num_bytes / _SLOWEST_UPLOAD)
                    deadline.reschedule(asyncio.get_running_loop().time() + pause_seconds - lag_seconds)
                    if num_bytes > SMALL_BODY_BYTES:
                        await asyncio.sleep(0)  # blocks that have piled up come without a pause
        except TimeoutError:
            raise UploadTimeoutError(
                f"the body stalled after {num_bytes} bytes, for max_upload_pause_seconds ({pause_seconds:g})"
            ) from None
        return b"".join(received)

    async def parse(self, function: Callable[..., T], body: bytes, *arguments: object) -> T:
        """Parsers hold Python's lock, so a large body goes to a sandbox."""
        if len(body) <= SMALL_BODY_BYTES:
            return function(body, *arguments)
        try:
            return await self._service.parsers.run(Parser.read, function, body, *arguments, seconds=_PARSE_SECONDS)
        except (TimeoutError, CrashError):
            raise InvalidRequestError("the body is too intricate to be read") from None

    async def start(self, requests: list[Request], *, keeps_body: bool = False) -> None:
        """Returns with the first token, so a refusal comes before any. The requests differ in their prompts alone.

        The list is emptied, and with it goes what the client sent, unless the protocol `keeps_body` to the end.
        """
        service = self._service
        model = service.find(requests[0].model, needs_vision=bool(requests[0].media))
        name = model.config.name
        num_choices = len(requests) * requests[0].n
        if num_choices > service.limits.max_choices:
            limit = service.limits.max_choices
            raise InvalidRequestError(f"n: {num_choices} choices in all are past the limit of {limit}")
        service.check_queue(name)
        service.check_available(name)

        service.num_waiting[name] += 1
        try:
            prompts = await self._admit(model, requests)
            requests.clear()
            if not keeps_body:
                service.budget.release_body(self)
            service.check_available(name)
            self.generation = Generation(prompts, model, self._arrived)
            self._generation_id = service.router.submit(self.generation)
            await self.generation.wait_for_start()
        finally:
            service.num_waiting[name] -= 1
        if self.generation.error and self.generation.first_token_seconds is None:
            raise self.generation.error

    async def count_tokens(self, question: TokenCount) -> Json:
        request = question.request
        model = self._service.find(request.model, needs_vision=bool(request.media))
        context_length = self._service.statuses[model.config.name].context_length
        token_ids = (await model.tokenize(request, context_length, self)).token_ids
        spellings = None
        if question.wants_spellings:
            spell = model.tokenizer.backend.id_to_token
            spellings = await asyncio.to_thread(lambda: [spell(token_id) or "" for token_id in token_ids])
        return question.answer(token_ids, context_length, spellings)

    async def whole(self) -> Reply:
        await self.generation.wait_for_end()
        return total(await self.generation.read(), self.generation.n)

    async def chunks(self) -> AsyncIterator[list[Reply]]:
        """Whatever is new each time, as one chunk for each choice that has any."""
        service = self._service
        generation = self.generation
        generation.max_unread_tokens = service.limits.max_unread_tokens
        service.num_live_streams += 1
        self._is_streaming = True
        while not generation.is_read:
            yield await generation.read()
            if generation.num_open and service.num_live_streams > _UNPACED_STREAMS:
                await generation.pause(service.num_live_streams / _CHUNKS_PER_SECOND)

    async def _admit(self, model: Admission, requests: list[Request]) -> list[Admitted]:
        name = model.config.name
        context_length = self._service.statuses[name].context_length

        def encode_early(early: EarlyInput) -> None:
            self._service.router.send(EncodeEarly(name, early))

        prompts = []
        self._service.count_arriving(name, 1)
        try:
            for request in requests:
                prompts.append(await model.admit(request, context_length, self, encode_early))
                if len(requests) > 1:
                    await asyncio.sleep(0)
        finally:
            self._service.count_arriving(name, -1)

        first = requests[0]
        num_echoed = first.n * (1 + first.top_logprobs) * sum(len(each.tokenized.prompt) for each in prompts)
        if first.echo and first.logprobs and num_echoed > _MAX_ECHOED_LOGPROBS:
            raise InvalidRequestError(
                f"echo: the reply would hold {num_echoed} logprobs, past the limit of {_MAX_ECHOED_LOGPROBS}; "
                "ask for fewer choices or fewer top logprobs"
            )
        return prompts

    def _status(self, error: BaseException | None) -> str:
        if isinstance(error, Exception):
            return type(error).__name__
        if self._generation_id is None or not self.generation.is_read:
            return "cancelled"
        return str(self.generation.choices[-1].finish_reason)

    def _summary(self, error: BaseException | None) -> str:
        """Counts, times and the reason for a refusal. Never a word of the prompt or the reply."""
        fields = []
        if self._generation_id is not None:
            generation = self.generation
            statistics = [choice.statistics for choice in generation.choices]
            fields += [
                f"model={generation.model!r}",
                f"prompt_tokens={generation.usage.prompt_tokens}",
                f"cached_tokens={sum(each.cached_tokens for each in statistics[:: generation.n])}",
                f"completion_tokens={generation.usage.completion_tokens}",
                f"verifier_passes={sum(each.verifier_passes for each in statistics)}",
                f"first_token_seconds={generation.first_token_seconds or 0:.3f}",
            ]
        fields.append(f"seconds={time.monotonic() - self._arrived:.3f}")
        if isinstance(error, Exception):
            fields.append(f"reason={_CLIENTS_WORDS.sub('', str(error))[:300]!r}")
        return " ".join(fields)
