"""One request of the API, whatever its protocol: from its body to its last chunk, and its line in the log."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from types import TracebackType
from typing import Self, TypeVar

from specdec.api.caller import Caller
from specdec.api.exchange import Json
from specdec.api.reply import Reply, is_large, total
from specdec.api.request import Request
from specdec.api.tokenization import TokenCount
from specdec.errors import InvalidRequestError, QueueFullError, RequestTooLargeError, UploadTimeoutError
from specdec.ingress.admission import Admission, Admitted, new_seed
from specdec.ingress.budget import SMALL_BODY_BYTES
from specdec.ingress.generation import Generation
from specdec.ingress.json_scan import JsonScanner
from specdec.ingress.parser import Parser
from specdec.ingress.reply_size import ReplySize
from specdec.ingress.request_log import log_request
from specdec.ingress.service import Service
from specdec.protocol.media import EarlyInput
from specdec.protocol.submissions import CountRequest, EncodeEarly
from specdec.sandbox import CrashError, MemoryLimitError

T = TypeVar("T")

_SLOWEST_UPLOAD = 16 << 10  # bytes a second, on average
_PARSE_SECONDS = 60


async def write_out(write: Callable[..., T], reply: Reply, *arguments: object) -> T:
    """Puts a reply into its protocol's form; a large one off the event loop."""
    return await asyncio.to_thread(write, reply, *arguments) if is_large(reply) else write(reply, *arguments)


class OpenRequest:
    """A context manager. Leaving it cancels what has not ended, and gives back all that the request held."""

    caller: Caller  # for its protocol to set, once it has checked the key
    generation: Generation

    def __init__(self, service: Service, request_id: str | None = None, *, counts_success: bool = True) -> None:
        self._counts_success = counts_success  # a look at the models or the metrics is no request
        self._service = service
        self._request_id = request_id or uuid.uuid4().hex
        self._arrived = time.monotonic()
        self._generation_id: int | None = None

    def __enter__(self) -> Self:
        self._service.num_open += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        service = self._service
        service.num_open -= 1
        service.budget.release(self)
        if self._generation_id is not None:
            service.router.cancel(self._generation_id)
            service.pacer.streams.pop(self.generation, None)
        if not (error or self._counts_success):
            return
        status = self._status(error)
        service.router.send(CountRequest(status))
        generation = None if self._generation_id is None else self.generation
        log_request(self._request_id, status, time.monotonic() - self._arrived, generation, error)

    @property
    def is_submitted(self) -> bool:
        """By then it has passed every check of what it holds."""
        return self._generation_id is not None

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
        except MemoryLimitError:
            raise InvalidRequestError("the body takes too much memory for its size") from None
        except (TimeoutError, CrashError):
            raise InvalidRequestError("the body is too intricate to be read") from None

    async def start(self, requests: list[Request], *, is_streamed: bool) -> None:
        """Returns with the first token, so a refusal comes before any. There is one of `requests` for each prompt.

        The list is emptied, and with it goes what the client sent.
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
            size = ReplySize.of(requests[0], prompts)
            requests.clear()
            service.budget.release_body(self)
            await service.budget.reserve_reply(self, size.bytes_with(0 if is_streamed else size.num_expected_tokens))
            service.check_available(name)
            make_room = self._bound_unread if is_streamed else partial(self._hold_whole, size)
            self.generation = Generation(prompts, model, self._arrived, make_room)
            self._generation_id = service.router.submit(self.generation)
            await self.generation.wait_for_start()
        finally:
            service.num_waiting[name] -= 1
        if self.generation.error and self.generation.first_token_seconds is None:
            raise self.generation.error

    async def count_tokens(self, question: TokenCount) -> Json:
        request = question.request
        model = self._service.find(request.model, needs_vision=bool(request.media))
        terms = self._service.terms(model, self.caller, request.model)
        token_ids = (await model.tokenize(request, terms, self)).token_ids
        spellings = None
        if question.wants_spellings:
            spell = model.tokenizer.backend.id_to_token
            spellings = await asyncio.to_thread(lambda: [spell(token_id) or "" for token_id in token_ids])
        return question.answer(token_ids, terms.room, spellings)

    async def whole(self) -> Reply:
        await self.generation.wait_for_end()
        return total(await self.generation.read(), self.generation.n)

    async def chunks(self) -> AsyncIterator[list[Reply]]:
        """Whatever is new each time, as one chunk for each choice that has any."""
        pacer = self._service.pacer
        generation = self.generation
        pacer.streams[generation] = None
        while not generation.is_read:
            yield await generation.read()
            if generation.num_open:
                await pacer.wait(generation)

    async def _admit(self, model: Admission, requests: list[Request]) -> list[Admitted]:
        name = model.config.name
        terms = self._service.terms(model, self.caller, requests[0].model)

        def encode_early(early: EarlyInput) -> None:
            self._service.router.send(EncodeEarly(name, early))

        prompts = []
        self._service.count_arriving(terms, 1)
        try:
            for request in _with_one_seed(requests):
                prompts.append(await model.admit(request, terms, self, encode_early))
                if len(requests) > 1:
                    await asyncio.sleep(0)
        finally:
            self._service.count_arriving(terms, -1)
        return prompts

    def _bound_unread(self, num_tokens: int) -> int:
        limit = self._service.limits.max_unread_tokens
        if num_tokens > limit:
            raise QueueFullError(f"the client left more than {limit} tokens unread")
        return limit

    def _hold_whole(self, size: ReplySize, num_tokens: int) -> int:
        return size.tokens_within(self._service.budget.hold_reply(self, size.bytes_with(num_tokens)))

    def _status(self, error: BaseException | None) -> str:
        if isinstance(error, Exception):
            return type(error).__name__
        if self._generation_id is None or not self.generation.is_read:
            return "cancelled"
        return str(self.generation.choices[-1].finish_reason)


def _with_one_seed(requests: list[Request]) -> Iterator[Request]:
    """A reply names one seed, which has to replay all its prompts. A prompt's repeats count on from it, to differ."""
    seed = new_seed() if requests[0].seed is None else requests[0].seed
    repeats = Counter[object]()
    for request in requests:
        prompt = request.prompt or tuple(request.prompt_token_ids or ())
        yield request.model_copy(update={"seed": seed + repeats[prompt]})
        repeats[prompt] += 1
