"""Turns a request into tokens and settings, or refuses it. Nothing here blocks the event loop."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from specdec.api.messages import TextPart
from specdec.api.reply import VideoStatistics
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.errors import InvalidRequestError
from specdec.ingress.budget import ByteBudget
from specdec.ingress.media_reader import MediaReader
from specdec.ingress.schemas import SchemaCompiler
from specdec.ingress.spelling import Speller
from specdec.models.description import describe_model
from specdec.models.families import read_architecture
from specdec.models.tokenizer import ModelTokenizer
from specdec.protocol.media import Media, MediaPrompt
from specdec.protocol.pages import prompt_page_hashes
from specdec.protocol.requests import DraftSettings, PlacedInput, Prompt, Sampling, TokenizedRequest
from specdec.validation import quote

_SHORT_PROMPT = 1000  # characters or tokens, which take less time than a change of threads


@dataclass(frozen=True)
class Admitted:
    """One prompt: what the router needs of it, and what its reply does."""

    tokenized: TokenizedRequest
    page_hashes: list[bytes]
    stop: list[str]
    is_chat: bool
    wants_origins: bool
    echo: str | None  # the text with which the reply begins
    media: list[Media]

    @property
    def video(self) -> VideoStatistics | None:
        clips = [item for item in self.media if item.is_video]
        if not clips:
            return None
        tokens = sum(clip.min_tokens for clip in clips)
        return VideoStatistics(clips[0].timestamps, clips[0].width, clips[0].height, tokens, kept_tokens=tokens)


class Admission:
    """For one model."""

    def __init__(
        self, config: ModelConfig, schemas: SchemaCompiler, budget: ByteBudget, limits: Callable[[], Limits]
    ) -> None:
        model = config.verifier.model
        description = describe_model(model)
        drafter = config.drafter
        self.config = config
        self.tokenizer = ModelTokenizer(model, config.template_date)
        self.speller = Speller(self.tokenizer)
        self.reader = MediaReader(config, budget, limits) if description.architecture.vision_family else None
        self._schemas = schemas
        self._limits = limits
        self._vocab_size = description.architecture.vocab_size
        self._defaults = description.generation_defaults
        self._drafter_sees_video = bool(drafter and (drafter.is_self or read_architecture(drafter.model).vision_family))

    def max_characters(self, context_length: int) -> int:
        return context_length * self.tokenizer.longest_token

    async def admit(self, request: Request, context_length: int, owner: object) -> Admitted:
        """The budget holds the decoded media for `owner`."""
        size = _prompt_size(request)
        self._check_early(request, size, context_length)
        request = self._with_defaults(request)
        tenant = hashlib.sha256(request.prompt_cache_key.encode()).digest()
        grammar = await self._grammar(request, tenant)

        media: list[Media] = []
        media_prompt = None
        if request.media:
            if not self.reader:
                raise InvalidRequestError(f"messages: {self.config.name} takes text only, no {request.media[0].type}")
            media = await self.reader.read(request, tenant, context_length - 1, owner)
            messages = [message.for_template(in_parts=True) for message in request.messages or ()]
            media_prompt = await self.reader.build_prompt(messages, media)

        def finish() -> Admitted:
            prompt = self._prompt(request, media_prompt, tenant, context_length)
            max_length = min(len(prompt) + (request.max_tokens or context_length), context_length)
            sampling = self._sampling(request, grammar)
            return Admitted(
                tokenized=TokenizedRequest(prompt, sampling, self._draft_settings(request), max_length, request.n),
                page_hashes=prompt_page_hashes(prompt),
                stop=request.stop,
                is_chat=bool(request.messages),
                wants_origins=request.token_origins,
                echo=self._echo(request, prompt) if request.echo else None,
                media=media,
            )

        return finish() if size <= _SHORT_PROMPT and not media else await asyncio.to_thread(finish)

    def _with_defaults(self, request: Request) -> Request:
        """What the request leaves out comes from the config, and from the model's generation_config.json."""
        video = self.config.video.model_copy(update=request.video.model_dump(exclude_unset=True))
        defaults = {name: value for name, value in self._defaults.items() if name not in request.model_fields_set}
        return request.model_copy(update=defaults | {"video": video})

    def _check_early(self, request: Request, size: int, context_length: int) -> None:
        if (request.speculation or self.config.speculation) == "drafter" and not self.config.drafter:
            raise InvalidRequestError(f"speculation: {self.config.name} has no drafter")
        self._check_token_ids("stop_token_ids", request.stop_token_ids)
        self._check_token_ids("logit_bias", request.logit_bias)
        # Tokenising a huge prompt only to refuse it would take minutes.
        if request.prompt_token_ids is None and size > self.max_characters(context_length):
            raise InvalidRequestError(f"the prompt has {size} characters, past the context of {context_length} tokens")
        if len(request.messages or ()) >= context_length:
            raise InvalidRequestError(f"the messages are more than the context of {context_length} tokens can hold")

    async def _grammar(self, request: Request, tenant: bytes) -> str | None:
        if request.response_format.type == "text":
            return None
        if not self.tokenizer.end_token_ids:
            raise InvalidRequestError(f"response_format: {self.config.name} has no end token to finish a value with")
        given = request.response_format.json_schema
        schema = given.body if given else {"type": "object"}
        return await self._schemas.compile(schema, tenant, self._limits().max_schema_seconds)

    def _prompt(self, request: Request, media_prompt: MediaPrompt | None, tenant: bytes, context_length: int) -> Prompt:
        token_ids = media_prompt.token_ids if media_prompt else self._tokenize(request)
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        if len(token_ids) >= context_length:
            raise InvalidRequestError(
                f"the prompt has {len(token_ids)} tokens, but it and the reply must fit a context of {context_length}"
            )
        self._check_token_ids("prompt", token_ids)
        cache_key = tenant if self.config.prefix_cache else None
        if not cache_key and request.n > 1:  # choices still share their prompt, under a key that nobody else has
            cache_key = secrets.token_bytes(len(tenant))
        if not media_prompt:
            return Prompt(token_ids, cache_key, tenant=tenant)
        inputs = [PlacedInput(start, content) for start, content in media_prompt.encoder_inputs]
        return Prompt(token_ids, cache_key, inputs, media_prompt.positions, tenant=tenant)

    def _tokenize(self, request: Request) -> list[int]:
        if request.messages:
            in_parts = self.reader is not None
            return self.tokenizer.encode_chat([message.for_template(in_parts=in_parts) for message in request.messages])
        if request.prompt is not None:
            return self.tokenizer.encode(request.prompt)
        return list(request.prompt_token_ids or ())

    def _echo(self, request: Request, prompt: Prompt) -> str:
        return request.prompt or self.tokenizer.backend.decode(prompt.token_ids, skip_special_tokens=False)

    def _sampling(self, request: Request, grammar: str | None) -> Sampling:
        end_token_ids = frozenset() if request.ignore_eos else self.tokenizer.end_token_ids
        threshold = self.config.conditional_threshold
        return Sampling(
            seed=secrets.randbits(53) if request.seed is None else request.seed,  # what a JSON number holds exactly
            temperature=request.temperature,
            top_k=request.top_k if 0 < request.top_k < self._vocab_size else 0,
            top_p=request.top_p,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            stop_token_ids=end_token_ids.union(request.stop_token_ids),
            top_logprobs=min(request.top_logprobs, self._vocab_size) if request.logprobs else None,
            conditional=(threshold.alpha, threshold.beta) if request.verification == "conditional" else None,
            grammar=grammar,
        )

    def _draft_settings(self, request: Request) -> DraftSettings:
        config = self.config
        speculation = request.speculation or config.speculation
        if request.verification == "conditional":
            speculation = "retrieval"

        aligns = request.alignment_sampling
        if aligns is None and speculation in ("auto", "retrieval"):
            aligns = config.alignment_sampling
        if aligns is None:
            aligns = speculation == "retrieval"

        keep_ratio = 1.0
        if config.drafter and speculation in ("auto", "drafter"):
            keep_ratio = request.video.keep_ratio if self._drafter_sees_video else 0
        return DraftSettings(
            speculation=speculation,
            draft_tokens=request.draft_tokens or config.draft_tokens,
            draft_shape=request.draft_shape or config.draft_shape,
            aligns=aligns,
            keep_ratio=keep_ratio,
            is_guided=request.video.guided,
        )

    def _check_token_ids(self, field: str, token_ids: Iterable[int]) -> None:
        largest = max(token_ids, default=0)
        if largest >= self._vocab_size:
            raise InvalidRequestError(
                f"{field}: token id {quote(largest)} is past the vocabulary of {self._vocab_size}"
            )


def _prompt_size(request: Request) -> int:
    """In characters, or in tokens if it has no text."""
    size = len(request.prompt or request.prompt_token_ids or ())
    for message in request.messages or ():
        size += len(message.name or "")
        size += sum(len(part.text) + 1 for part in message.content if isinstance(part, TextPart))
    return size
