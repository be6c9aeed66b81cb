"""Admits requests and streams their replies: the router without its protocols."""

import asyncio
import hashlib
import itertools
import secrets
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from specdec.api.reply import Reply, join
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.engine.generation import Generation
from specdec.engine.loop import DecodingLoop
from specdec.engine.messages import Sampling
from specdec.engine.scheduler import Sequence
from specdec.errors import InvalidRequestError, QueueFullError, RequestTooLargeError, UnknownModelError
from specdec.models.tokenizer import ModelTokenizer
from specdec.validation import quote


@dataclass(frozen=True)
class ServedModel:
    config: ModelConfig
    tokenizer: ModelTokenizer
    loop: DecodingLoop


class Service:
    """Lives on one event loop."""

    def __init__(self, models: list[ServedModel], limits: Limits) -> None:
        self.models = {model.config.name: model for model in models}
        self._limits = limits
        self._ids = itertools.count()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_ready(self) -> bool:
        return all(model.loop.is_ready for model in self.models.values())

    async def start(self) -> None:
        for model in self.models.values():
            await model.loop.connect()
            self._tasks.append(asyncio.create_task(model.loop.run()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def list_models(self) -> list[dict[str, Any]]:
        return [{"id": name, "context_length": model.loop.info.context_length} for name, model in self.models.items()]

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._limits.max_request_bytes):
            raise RequestTooLargeError(f"the request has at least {num_bytes} bytes, past the limit of {limit}")

    async def generate(self, request: Request) -> Reply:
        async with aclosing(self.stream(request)) as chunks:
            return join([chunk async for chunk in chunks])

    async def stream(self, request: Request) -> AsyncGenerator[Reply, None]:
        """A refusal is raised before the first chunk. Closing the stream cancels the request."""
        model = self._find(request.model)
        sequence = await asyncio.to_thread(_make_sequence, next(self._ids), request, model)
        if (waiting := len(model.loop.scheduler.waiting)) >= self._limits.max_queued_requests:
            raise QueueFullError(f"the queue is full: {waiting} requests are waiting")
        generation = Generation(
            sequence,
            model.tokenizer,
            stops=request.stop,
            continues_prompt=request.messages is None,
            reports_origins=request.token_origins,
            model=model.config.name,
            fingerprint=model.loop.info.fingerprint,
        )
        model.loop.submit(sequence, generation)
        try:
            while not (chunk := await generation.read()).finish_reason:
                yield chunk
            yield chunk
        finally:
            model.loop.cancel(sequence)

    def _find(self, name: str | None) -> ServedModel:
        """With no name, the first model."""
        if name and name not in self.models:
            raise UnknownModelError(f"model {quote(name)} is not served, only {', '.join(self.models)}")
        return self.models[name or next(iter(self.models))]


def _make_sequence(sequence_id: int, request: Request, model: ServedModel) -> Sequence:
    info, config, is_conditional = model.loop.info, model.config, request.verification == "conditional"
    speculation = "retrieval" if is_conditional else request.speculation or config.speculation
    if speculation == "drafter" and not model.config.drafter:
        raise InvalidRequestError(f"speculation: {model.config.name} has no drafter")
    token_ids = _prompt_token_ids(request, model.tokenizer, info.context_length)
    for field, ids in (
        ("prompt", token_ids),
        ("stop_token_ids", request.stop_token_ids),
        ("logit_bias", request.logit_bias),
    ):
        _check_token_ids(field, ids, info.vocab_size)
    end_token_ids = frozenset() if request.ignore_eos else model.tokenizer.end_token_ids
    sampling = Sampling(
        seed=secrets.randbits(53) if request.seed is None else request.seed,  # what a JSON number holds exactly
        temperature=request.temperature,
        top_k=request.top_k if 0 < request.top_k < info.vocab_size else 0,
        top_p=request.top_p,
        min_p=request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=request.logit_bias,
        min_tokens=request.min_tokens,
        stop_token_ids=end_token_ids.union(request.stop_token_ids),
        top_logprobs=min(request.top_logprobs, info.vocab_size) if request.logprobs else None,
        conditional=(config.conditional_threshold.alpha, config.conditional_threshold.beta) if is_conditional else None,
    )
    max_length = min(len(token_ids) + (request.max_tokens or info.context_length), info.context_length)
    is_retrieval_alone = speculation == "retrieval" or (speculation == "auto" and not config.drafter)
    by_default = config.alignment_sampling if speculation in ("auto", "retrieval") else False
    choices = request.alignment_sampling, by_default, is_retrieval_alone
    return Sequence(
        sequence_id,
        token_ids,
        len(token_ids),
        sampling,
        max_length,
        speculation,
        request.draft_tokens or config.draft_tokens,
        cache_key=hashlib.sha256(request.prompt_cache_key.encode()).digest() if config.prefix_cache else None,
        aligns=next(choice for choice in choices if choice is not None),
    )


def _prompt_token_ids(request: Request, tokenizer: ModelTokenizer, context_length: int) -> list[int]:
    messages = [message.for_template() for message in request.messages or ()]
    characters = len(request.prompt or "") + sum(len(text) for message in messages for text in message.values())
    # Tokenising a huge prompt only to refuse it would take minutes.
    if characters > context_length * tokenizer.longest_token:
        raise InvalidRequestError(
            f"the prompt has {characters} characters, past the context of {context_length} tokens"
        )
    if messages:
        token_ids = tokenizer.encode_chat(messages)
    else:
        token_ids = list(request.prompt_token_ids or ()) if request.prompt is None else tokenizer.encode(request.prompt)
    if not token_ids:
        raise InvalidRequestError("the prompt is empty")
    if len(token_ids) >= context_length:
        raise InvalidRequestError(
            f"the prompt has {len(token_ids)} tokens, but it and the reply must fit a context of {context_length}"
        )
    return token_ids


def _check_token_ids(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocab_size:
        raise InvalidRequestError(f"{field}: token id {quote(largest)} is past the vocabulary of {vocab_size}")
