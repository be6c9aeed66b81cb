"""Turns a chat with clips and images into a prompt, and remembers the latest that it decoded."""

import asyncio
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from specdec.api.media import MediaPart
from specdec.api.request import Request
from specdec.config import ClipSettings, Limits, ModelConfig
from specdec.errors import InvalidRequestError
from specdec.ingress.budget import ByteBudget
from specdec.ingress.media_decoder import MediaDecoder
from specdec.ingress.media_fetcher import MediaFetcher
from specdec.ingress.terms import Terms
from specdec.protocol.media import EarlyInput, EncoderInput, Media, MediaLimits, MediaPrompt, MediaRequest
from specdec.sandbox import CrashError, ForkServer, OnReport, SandboxPool
from specdec.text.chat import Chat

T = TypeVar("T")
OnEarlyInput = Callable[[EarlyInput], None] | None

_MAX_DECODERS = 2
# A decoder's limit on memory. A TIFF of floats takes 38 bytes a pixel, and 4:4:4 H.264 with 16 reference frames 139.
_DECODER_MEMORY = 1 << 30
_MEMORY_PER_PIXEL = {"image": 48, "video": 160}
_MEMORY_PER_VIDEO_TOKEN = 3 * (12 << 10)  # SmolVLM's are the largest, and sending them back makes two copies
_CACHE_SHARE = 0.25  # of the budget, on top of it
# Of the context. It does not follow the text's length, so that a second question finds the same frames cached.
_CLIPS_SHARE = 0.75


class MediaReader:
    """Belongs to one event loop."""

    def __init__(self, config: ModelConfig, budget: ByteBudget, hosts: Sequence[str]) -> None:
        self.decoders = SandboxPool(
            ForkServer(MediaDecoder, config.verifier.checkpoint, config.chat_template), _MAX_DECODERS + 1
        )
        self._budget = budget
        self._hosts = hosts
        self._turns = asyncio.Semaphore(_MAX_DECODERS)
        self._cache = LRUCache[tuple[bytes, Hashable, MediaRequest, MediaLimits], Media](
            _CACHE_SHARE * budget.max_bytes, getsizeof=lambda media: media.num_bytes
        )

    async def read(
        self, request: Request, terms: Terms, owner: object, on_early_input: OnEarlyInput = None
    ) -> list[Media]:
        """The request's media in order, whose pixels the budget then holds for `owner`."""
        downloads = object()
        fetcher = MediaFetcher(self._hosts, terms.limits, partial(self._budget.hold_body, downloads))
        try:
            # Before its turn, so that a slow host keeps nobody from the decoders.
            fetched = await fetcher.fetch(url for part in request.media for url in part.sources if isinstance(url, str))
            return await self._read_all(request, fetched, terms, owner, on_early_input)
        finally:
            self._budget.release_body(downloads)

    async def _read_all(
        self, request: Request, fetched: dict[str, bytes], terms: Terms, owner: object, on_early_input: OnEarlyInput
    ) -> list[Media]:
        num_clips = sum(part.type == "video" for part in request.media)
        context_share = int(_CLIPS_SHARE * terms.context_length / max(1, num_clips))
        room = terms.room - 1
        media = []
        async with self._turns:
            await self._budget.wait_for_room()
            for part in request.media:
                how = _how_to_read(part, request, context_share, room)
                files = [fetched[each] if isinstance(each, str) else each for each in part.sources]
                data = files if isinstance(part.data, list) else files[0]
                item = await self._read_part(data, how, terms.tenant(request), terms.limits, on_early_input)
                self._budget.hold_pixels(owner, item.num_bytes)
                room -= item.min_tokens
                media.append(item)
        return media

    async def build_prompt(self, chat: Chat, media: list[Media], limits: Limits) -> MediaPrompt:
        """The sandbox has no use for the pixels, so they stay here."""
        originals = {each.digest: each for item in media for each in item.encoder_inputs + item.compact_inputs}
        prompt = await self._run("messages", limits, MediaDecoder.build_prompt, chat, list(map(_without_pixels, media)))
        placed = [(start, originals[each.digest]) for start, each in prompt.encoder_inputs]
        return replace(prompt, encoder_inputs=placed)

    async def _read_part(
        self, data: bytes | list[bytes], how: MediaRequest, tenant: bytes, limits: Limits, on_early_input: OnEarlyInput
    ) -> Media:
        def pass_on(content: EncoderInput) -> None:
            if on_early_input:
                on_early_input(EarlyInput(tenant, content))

        max_pixels = limits.max_frame_pixels if how.is_video else limits.max_image_pixels
        media_limits = MediaLimits(max_pixels, limits.max_video_seconds, limits.max_video_frames)
        key = (tenant, await asyncio.to_thread(_digest, data), how, media_limits)
        if media := self._cache.get(key):
            how.check_tokens(media.min_tokens, len(media.timestamps))
            return media
        memory = _MEMORY_PER_PIXEL[how.kind] * max_pixels + (_MEMORY_PER_VIDEO_TOKEN * how.room if how.is_video else 0)
        media = await self._run(
            how.kind, limits, MediaDecoder.decode, data, how, media_limits, memory=memory, on_report=pass_on
        )
        if media.num_bytes <= self._cache.maxsize:
            self._cache[key] = media
        return media

    async def _run(
        self,
        field: str,
        limits: Limits,
        method: Callable[..., T],
        *arguments: Any,
        memory: int = 0,
        on_report: OnReport = None,
    ) -> T:
        seconds = limits.max_decode_seconds
        try:
            return await self.decoders.run(
                method, *arguments, seconds=seconds, memory=_DECODER_MEMORY + memory, on_report=on_report
            )
        except TimeoutError:
            raise InvalidRequestError(f"{field}: decoding took more than max_decode_seconds ({seconds:g})") from None
        except CrashError as error:
            raise InvalidRequestError(f"{field}: the decoder failed on this file: {error}") from None


def _digest(data: bytes | list[bytes]) -> Hashable:
    return tuple(map(_digest, data)) if isinstance(data, list) else hashlib.sha256(data).digest()


def _how_to_read(part: MediaPart, request: Request, context_share: int, room: int) -> MediaRequest:
    if part.type != "video":
        settings = ClipSettings(max_pixels=part.max_pixels)
        return MediaRequest(False, settings, context_share=0, room=room, is_low_detail=part.detail == "low")
    settings = ClipSettings.parse(request.video.given() | part.given())
    return MediaRequest(is_video=True, settings=settings, context_share=context_share, room=room)


def _without_pixels(media: Media) -> Media:
    nothing = np.empty(0, np.uint8)
    encoder_inputs = [replace(encoder_input, pixels=nothing) for encoder_input in media.encoder_inputs]
    compact_inputs = [replace(encoder_input, pixels=nothing) for encoder_input in media.compact_inputs]
    return replace(media, encoder_inputs=encoder_inputs, compact_inputs=compact_inputs)
