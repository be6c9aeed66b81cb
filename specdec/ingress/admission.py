"""Turns a request into a sequence, or refuses it."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Iterable
from typing import Any

from specdec.api.reply import VideoStatistics
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.errors import InvalidRequestError
from specdec.ingress.media_reader import MediaReader
from specdec.models.families import read_architecture
from specdec.models.files import model_folder
from specdec.models.tokenizer import ModelTokenizer
from specdec.protocol.media import Media, MediaLimits, MediaPrompt
from specdec.protocol.steps import Sampling, VerifierInfo
from specdec.router.pruning import plan_pruning
from specdec.router.scheduler import Sequence
from specdec.validation import quote

_DEFAULTED_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Admission:
    def __init__(self, config: ModelConfig, limits: Limits) -> None:
        model, drafter = config.verifier.model, config.drafter
        self.config = config
        self.tokenizer = ModelTokenizer(model)
        self._defaults = _generation_defaults(model)
        self._is_drafter_blind = bool(
            drafter and not drafter.is_self and not read_architecture(drafter.model).vision_family
        )
        self.reader: MediaReader | None = None
        if read_architecture(model).vision_family:
            # Imported here: transformers' vision code takes seconds, which a text model need not wait.
            from specdec.models.vision.prompt import PromptBuilder

            self._prompts = PromptBuilder(model, self.tokenizer)
            self.reader = MediaReader(model, _media_limits(limits))

    async def admit(self, request: Request, info: VerifierInfo) -> tuple[Sequence, VideoStatistics | None]:
        """The sequence has the id 0. Nothing here blocks the event loop."""
        if (request.speculation or self.config.speculation) == "drafter" and not self.config.drafter:
            raise InvalidRequestError(f"speculation: {self.config.name} has no drafter")
        for field, token_ids in ("stop_token_ids", request.stop_token_ids), ("logit_bias", request.logit_bias):
            _check_token_ids(field, token_ids, info.vocab_size)
        characters = len(request.prompt or "") + sum(len(m.text) + len(m.name or "") for m in request.messages or ())
        # Tokenising a huge prompt only to refuse it would take minutes.
        if characters > info.context_length * self.tokenizer.longest_token:
            raise InvalidRequestError(
                f"the prompt has {characters} characters, past the context of {info.context_length} tokens"
            )

        request = self.with_defaults(request)
        media = await self.read_media(request, info.context_length)
        sequence = await asyncio.to_thread(self._sequence, request, media, info)
        if not (clips := [item for item in media if item.is_video]):
            return sequence, None
        tokens = sum(clip.min_tokens for clip in clips)
        return sequence, VideoStatistics(clips[0].timestamps, clips[0].width, clips[0].height, tokens, tokens)

    def with_defaults(self, request: Request) -> Request:
        """What the request leaves out comes from the config, and from the model's generation_config.json."""
        video = self.config.video.model_copy(update=request.video.model_dump(exclude_unset=True))
        defaults = {name: value for name, value in self._defaults.items() if name not in request.model_fields_set}
        return request.model_copy(update=defaults | {"video": video})

    def reconfigure(self, config: ModelConfig, limits: Limits) -> None:
        self.config = config
        if self.reader:
            self.reader.limits = _media_limits(limits)

    def close(self) -> None:
        if self.reader:
            self.reader.close()

    async def read_media(self, request: Request, context_length: int) -> list[Media]:
        media, room, video = [], context_length - 1, request.video
        for part in request.media:
            if not self.reader:
                raise InvalidRequestError(f"messages: {self.config.name} takes text only, no {part.type}")
            settings: Any = {"is_video": part.type == "video", "fps": video.fps, "max_frames": video.max_frames}
            media.append(await self.reader.read(part.data, max_tokens=room, **settings))
            room -= media[-1].min_tokens
        return media

    def _sequence(self, request: Request, media: list[Media], info: VerifierInfo) -> Sequence:
        config, prompt = self.config, self._prompt(request, media)
        length = len(prompt.token_ids)
        if not length:
            raise InvalidRequestError("the prompt is empty")
        if length >= info.context_length:
            raise InvalidRequestError(
                f"the prompt has {length} tokens, but it and the reply must fit a context of {info.context_length}"
            )
        _check_token_ids("prompt", prompt.token_ids, info.vocab_size)

        speculation = (
            "retrieval" if request.verification == "conditional" else request.speculation or config.speculation
        )
        aligns = config.alignment_sampling if speculation in ("auto", "retrieval") else False
        aligns = next(x for x in (request.alignment_sampling, aligns, speculation == "retrieval") if x is not None)
        sequence = Sequence(
            id=0,
            token_ids=prompt.token_ids,
            num_prompt_tokens=length,
            sampling=self._sampling(request, info.vocab_size),
            max_length=min(length + (request.max_tokens or info.context_length), info.context_length),
            speculation=speculation,
            draft_tokens=request.draft_tokens or config.draft_tokens,
            draft_shape=request.draft_shape or config.draft_shape,
            keep_ratio=0 if self._is_drafter_blind else request.video.keep_ratio,
            cache_key=hashlib.sha256(request.prompt_cache_key.encode()).digest() if config.prefix_cache else None,
            aligns=aligns,
            wants_prompt_logprobs=request.echo and request.logprobs,
            pieces=prompt.pieces,
            axes=prompt.positions if prompt.pieces else None,
        )
        if config.drafter and speculation in ("auto", "drafter"):
            plan_pruning(sequence, guided=request.video.guided)
        return sequence

    def _prompt(self, request: Request, media: list[Media]) -> MediaPrompt:
        if request.messages and self.reader:
            return self._prompts.build([message.for_template(in_parts=True) for message in request.messages], media)
        if request.messages:
            token_ids = self.tokenizer.encode_chat([message.for_template() for message in request.messages])
        elif request.prompt is None:
            token_ids = list(request.prompt_token_ids or ())
        else:
            token_ids = self.tokenizer.encode(request.prompt)
        return MediaPrompt(token_ids, [], None)

    def _sampling(self, request: Request, vocab_size: int) -> Sampling:
        end_token_ids = frozenset() if request.ignore_eos else self.tokenizer.end_token_ids
        threshold = self.config.conditional_threshold
        return Sampling(
            seed=secrets.randbits(53) if request.seed is None else request.seed,  # what a JSON number holds exactly
            temperature=request.temperature,
            top_k=request.top_k if 0 < request.top_k < vocab_size else 0,
            top_p=request.top_p,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            stop_token_ids=end_token_ids.union(request.stop_token_ids),
            top_logprobs=min(request.top_logprobs, vocab_size) if request.logprobs else None,
            conditional=(threshold.alpha, threshold.beta) if request.verification == "conditional" else None,
            grammar=self._grammar(request),
        )

    def _grammar(self, request: Request) -> str | None:
        if request.response_format.type == "text":
            return None
        from specdec.runtime.grammar import compile_schema

        if not self.tokenizer.end_token_ids:
            raise InvalidRequestError(f"response_format: {self.config.name} has no end token to finish a value with")
        schema = request.response_format.json_schema
        return compile_schema(schema.body if schema else {"type": "object"})


def _media_limits(limits: Limits) -> MediaLimits:
    return MediaLimits(
        limits.max_frame_pixels, limits.max_video_seconds, limits.max_video_frames, limits.max_decode_seconds
    )


def _generation_defaults(model: str) -> dict[str, Any]:
    path = model_folder(model) / "generation_config.json"
    saved = json.loads(path.read_bytes()) if path.is_file() else {}
    return {name: saved[name] for name in _DEFAULTED_FIELDS if saved.get(name) is not None}


def _check_token_ids(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocab_size:
        raise InvalidRequestError(f"{field}: token id {quote(largest)} is past the vocabulary of {vocab_size}")
