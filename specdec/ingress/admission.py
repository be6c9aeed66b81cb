"""Turns a request into tokens and settings, or refuses it. Nothing here blocks the event loop."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from specdec.api.caller import Caller
from specdec.api.messages import TextPart
from specdec.api.reply import VideoStatistics
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.errors import InvalidRequestError, past_the_context
from specdec.ingress.budget import ByteBudget
from specdec.ingress.chats import ChatWriter
from specdec.ingress.dialects.reader import Expectation, Start
from specdec.ingress.dialects.registry import find_dialect
from specdec.ingress.drafting import draft_settings, sees_video
from specdec.ingress.media_reader import MediaReader, OnEarlyInput
from specdec.ingress.schemas import SchemaCompiler
from specdec.ingress.spelling import Speller
from specdec.ingress.terms import Terms
from specdec.protocol.fingerprint import deciding_limits, deciding_settings, fingerprint, software
from specdec.protocol.media import Media, MediaPrompt
from specdec.protocol.pages import prompt_page_hashes
from specdec.protocol.requests import PlacedInput, Prompt, Sampling, Scoring, TokenizedRequest
from specdec.text.description import describe_model
from specdec.text.template_date import reads_date, spell_date, utc_today
from specdec.text.tokenizer import ModelTokenizer
from specdec.validation import quote

_SHORT_PROMPT = 1000  # characters or tokens, which take less time than a change of threads
_SUPPRESSING_BIAS = -1e30  # finite, for a grammar that allows no other token

T = TypeVar("T")


class PromptTokens(NamedTuple):
    token_ids: list[int]
    media: list[Media]
    media_prompt: MediaPrompt | None


@dataclass(frozen=True)
class Admitted:
    """One prompt: what the router needs of it, and what its reply does."""

    tokenized: TokenizedRequest
    token_ids: list[int]
    page_hashes: list[bytes]
    seed: int  # as the client knows it
    fingerprint: str  # ingress's part
    model: str  # as the client knows it
    full_length: int  # that it may reach, if a verifier's cache holds so much
    stop: list[str]
    expected: Expectation | None  # None without a chat
    may_call_twice: bool
    skip_special_tokens: bool
    wants_origins: bool
    wants_prompt_ids: bool
    is_scored: bool
    wants_tokens: bool  # false if only the prompt is to be scored
    echo: str | None  # the text with which the reply begins
    media: list[Media]

    @property
    def video(self) -> VideoStatistics | None:
        clips = [item for item in self.media if item.is_video]
        if not clips:
            return None
        tokens = sum(clip.min_tokens for clip in clips)
        first = clips[0]
        return VideoStatistics(first.timestamps, first.width, first.height, tokens, tokens, first.skipped_timestamps)


class Admission:
    """For one model."""

    def __init__(
        self, config: ModelConfig, schemas: SchemaCompiler, budget: ByteBudget, media_hosts: Sequence[str] = ()
    ) -> None:
        model = config.verifier.checkpoint
        description = describe_model(model)
        self.config = config
        self.tokenizer = ModelTokenizer(model, config.chat_template)
        self.dialect = find_dialect(self.tokenizer)
        self.speller = Speller(self.tokenizer)
        self.reader = MediaReader(config, budget, media_hosts) if description.architecture.vision_family else None
        self._chats = ChatWriter(self.tokenizer, self.dialect, config.chat_template_kwargs, in_parts=bool(self.reader))
        self._schemas = schemas
        self._context_length = description.architecture.context_length
        self._identity = fingerprint(description.digest, description.input_shape, software())
        # FFmpeg, Pillow and PyTorch pick their code by the processor, and its rounding shows in the pixels.
        self._processor = np.show_config(mode="dicts")["SIMD Extensions"]
        self._vocab_size = description.architecture.vocab_size
        self._defaults = description.generation_defaults
        self._suppression = dict.fromkeys(description.suppressed_token_ids, _SUPPRESSING_BIAS)
        self._drafter_sees_video = sees_video(config.drafter) if config.drafter else False

    def max_characters(self, context_length: int) -> int:
        return context_length * self.tokenizer.longest_token

    def terms(self, caller: Caller, limits: Limits, room: int, adapter: tuple[str, str] | None = None) -> Terms:
        """For a request that arrives now. `room` is the most tokens that a verifier takes.

        `adapter` is the name and the digest of one that it has picked.
        """
        config = self.config
        today = config.template_date or utc_today()
        context_length = min(self._context_length, config.context_length or self._context_length)
        of_media = (deciding_limits(limits), self._processor) if self.reader else None
        of_date = spell_date(today) if reads_date(self.tokenizer.template) else None
        name, digest = adapter or (config.name, None)
        identity = fingerprint(self._identity, deciding_settings(config), context_length, of_media, of_date, digest)
        return Terms(caller, config, limits, today, context_length, room, identity, name, digest)

    async def admit(
        self, request: Request, terms: Terms, owner: object, on_early_input: OnEarlyInput = None
    ) -> Admitted:
        """The budget holds the decoded media for `owner`."""
        request = self._with_defaults(request, terms)
        tokens = await self.tokenize(request, terms, owner, on_early_input)
        is_short = len(tokens.token_ids) <= _SHORT_PROMPT
        prompt, page_hashes = await _run(is_short, self._prompt, request, tokens, terms)
        expected = self._chats.expect(request, prompt.token_ids) if request.messages else None
        outlines = await asyncio.to_thread(self._chats.outlines, expected) if expected and expected.functions else []
        grammar = await self._grammar(request, expected, terms) if request.has_grammar else None

        # Scoring a prompt takes the pass that chooses one token.
        max_tokens = terms.context_length if request.max_tokens is None else max(request.max_tokens, 1)
        full_length = min(len(prompt) + max_tokens, terms.context_length)
        seed = new_seed() if request.seed is None else request.seed
        sampling = self._sampling(request, terms, seed, grammar)
        drafting = draft_settings(request, terms, outlines, drafter_sees_video=self._drafter_sees_video)
        scoring = Scoring(min(request.prompt_top_logprobs or 0, self._vocab_size), *tokens.token_ids[len(prompt) :])
        max_length = min(full_length, terms.room)
        return Admitted(
            tokenized=TokenizedRequest(prompt, sampling, drafting, max_length, request.n, scoring, bool(request.stop)),
            token_ids=tokens.token_ids,
            page_hashes=page_hashes,
            seed=seed,
            fingerprint=terms.fingerprint,
            model=terms.name,
            full_length=full_length,
            stop=request.stop,
            expected=expected,
            may_call_twice=request.may_call_twice,
            skip_special_tokens=request.skip_special_tokens,
            wants_origins=request.token_origins,
            wants_prompt_ids=request.return_token_ids,
            is_scored=request.prompt_top_logprobs is not None,
            wants_tokens=request.max_tokens != 0,
            echo=await _run(is_short, self._echo, request, tokens.token_ids) if request.echo else None,
            media=tokens.media,
        )

    async def tokenize(
        self, request: Request, terms: Terms, owner: object, on_early_input: OnEarlyInput = None
    ) -> PromptTokens:
        """Its prompt may be somewhat past the context."""
        request = self._with_defaults(request, terms)
        has_json = bool(request.tools or request.chat_template_kwargs) or request.has_earlier_calls
        size = await _run(not has_json, _prompt_size, request)
        self._check_early(request, size, terms.room)
        if not request.media:
            return PromptTokens(await _run(size <= _SHORT_PROMPT, self._encode, request, terms), [], None)
        if not self.reader:
            raise InvalidRequestError(f"messages: {self.config.name} takes text only, no {request.media[0].type}")
        media = await self.reader.read(request, terms, owner, on_early_input)
        chat = await asyncio.to_thread(self._chats.write, request, terms.today)
        media_prompt = await self.reader.build_prompt(chat, media, terms.limits)
        return PromptTokens(_continued(media_prompt.token_ids, request), media, media_prompt)

    def detokenize(self, token_ids: list[int]) -> str:
        self._check_token_ids("tokens", token_ids)
        return self.tokenizer.backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def _with_defaults(self, request: Request, terms: Terms) -> Request:
        """What the request leaves out comes from the config, and from the model's generation_config.json."""
        video = terms.config.video.model_copy(update=request.video.model_dump(exclude_unset=True))
        defaults = {name: value for name, value in self._defaults.items() if name not in request.model_fields_set}
        return request.model_copy(update=defaults | {"video": video})

    def _check_early(self, request: Request, size: int, context_length: int) -> None:
        if (request.speculation or self.config.speculation) == "drafter" and not self.config.drafter:
            raise InvalidRequestError(f"speculation: {self.config.name} has no drafter")
        self._check_token_ids("stop_token_ids", request.stop_token_ids)
        self._check_token_ids("logit_bias", request.logit_bias)
        self._chats.check(request)
        # Tokenising a huge prompt only to refuse it would take minutes.
        if (request.messages or request.prompt) and size > self.max_characters(context_length):
            raise past_the_context(context_length, f"the prompt has {size} characters, past the context")
        if len(request.messages or ()) >= context_length:
            raise past_the_context(context_length, "the messages are more than the context can hold")

    async def _grammar(self, request: Request, expected: Expectation | None, terms: Terms) -> str:
        if not self.tokenizer.end_token_ids:
            raise InvalidRequestError(f"response_format: {self.config.name} has no end token to finish a value with")
        dialect = self.dialect if expected and self.dialect.reader(expected) else None
        start = expected.start if expected else Start.ANSWERING
        return await self._schemas.compile(
            request, dialect, start, terms.tenant(request), terms.limits.max_schema_seconds
        )

    def _prompt(self, request: Request, tokens: PromptTokens, terms: Terms) -> tuple[Prompt, list[bytes]]:
        """With the hashes of its pages."""
        token_ids = tokens.token_ids
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        self._check_token_ids("prompt", token_ids)
        inputs = [PlacedInput(*each) for each in tokens.media_prompt.encoder_inputs] if tokens.media_prompt else []
        if request.max_tokens == 0 and len(token_ids) == terms.room > (inputs[-1].stop if inputs else 1):
            token_ids = token_ids[:-1]  # so that a reply which has filled the context can be scored
        if len(token_ids) >= terms.room:
            problem = f"the prompt has {len(token_ids)} tokens, but it and the reply must fit a context of"
            raise past_the_context(terms.room, f"{problem} {terms.room}")
        tenant = terms.tenant(request)
        cache_key = tenant + (terms.adapter or "").encode() if self.config.prefix_cache else None
        if not cache_key and request.n > 1:  # choices still share their prompt, under a key that nobody else has
            cache_key = secrets.token_bytes(len(tenant))
        prompt = Prompt(token_ids, cache_key, inputs, tenant=tenant, adapter=terms.adapter)
        if tokens.media_prompt:
            axes = replace(prompt, axes=tokens.media_prompt.positions).axes_at(np.arange(len(prompt)))
            prompt = replace(prompt, axes=axes)
        return prompt, prompt_page_hashes(prompt)

    def _encode(self, request: Request, terms: Terms) -> list[int]:
        if request.messages:
            return _continued(self.tokenizer.encode_escaped(self._chats.write(request, terms.today)), request)
        if request.prompt is not None:
            return self.tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens is not False)
        self._check_token_ids("prompt", request.prompt_token_ids or ())
        return list(request.prompt_token_ids or ())

    def _echo(self, request: Request, token_ids: list[int]) -> str:
        return request.prompt or self.tokenizer.backend.decode(token_ids, skip_special_tokens=False)

    def _sampling(self, request: Request, terms: Terms, seed: int, grammar: str | None) -> Sampling:
        end_token_ids = frozenset() if request.ignore_eos else self.tokenizer.end_token_ids
        threshold = terms.config.conditional_threshold
        top_k = request.top_k if 0 < request.top_k < self._vocab_size else 0
        return Sampling(
            seed=seed,
            temperature=request.temperature,
            top_k=top_k if request.top_p else 1,  # a nucleus always holds the best token
            top_p=request.top_p or 1,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias | self._suppression,
            min_tokens=request.min_tokens,
            stop_token_ids=end_token_ids.union(request.stop_token_ids),
            top_logprobs=min(request.top_logprobs, self._vocab_size) if request.logprobs else None,
            conditional=(threshold.alpha, threshold.beta) if request.verification == "conditional" else None,
            grammar=grammar,
        )

    def _check_token_ids(self, field: str, token_ids: Iterable[int]) -> None:
        largest = max(token_ids, default=0)
        if largest >= self._vocab_size:
            raise InvalidRequestError(
                f"{field}: token id {quote(largest)} is past the vocabulary of {self._vocab_size}"
            )


def new_seed() -> int:
    return secrets.randbits(52)  # a JSON number holds it exactly, and those that follow it


async def _run(is_quick: bool, function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments) if is_quick else await asyncio.to_thread(function, *arguments)


def _continued(chat_ids: list[int], request: Request) -> list[int]:
    token_ids = request.prompt_token_ids or chat_ids
    if token_ids[: len(chat_ids)] != chat_ids:
        raise InvalidRequestError(f"prompt_token_ids: they must begin with the {len(chat_ids)} tokens of `messages`")
    return token_ids


def _prompt_size(request: Request) -> int:
    """In characters, or in tokens if it has no text."""
    size = len(request.prompt or request.prompt_token_ids or ())
    size += sum(len(tool.model_dump_json()) for tool in request.tools)
    size += sum(len(str(value)) for value in request.chat_template_kwargs.values())
    for message in request.messages or ():
        size += len(message.name or "") + len(message.reasoning_content) + len(message.tool_call_id)
        size += sum(len(part.text) + 1 for part in message.content if isinstance(part, TextPart))
        size += sum(len(call.model_dump_json()) for call in message.tool_calls)
    return size
