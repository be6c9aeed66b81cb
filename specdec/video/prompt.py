"""Turns a chat with clips and images into tokens."""

import re
from dataclasses import replace
from typing import Any

from specdec.errors import ConfigError, InvalidRequestError
from specdec.models.vision.families import load_family
from specdec.models.vision.family import Placed
from specdec.protocol.media import Media, MediaPrompt
from specdec.text.chat import Chat
from specdec.text.tokenizer import ModelTokenizer


class PromptBuilder:
    def __init__(self, model: str, tokenizer: ModelTokenizer) -> None:
        vision = load_family(model)
        self.vision = vision
        self._tokenizer = tokenizer
        self._is_video = vision.template_markers
        self._marker = re.compile("|".join(map(re.escape, self._is_video)))
        placeholders = {vision.placeholder(is_video=False), vision.placeholder(is_video=True)}
        if missing := placeholders - tokenizer.token_map.keys():
            raise ConfigError(f"{model}: the tokenizer lacks the token {min(missing)}")
        self._placeholder_ids = {tokenizer.token_map[placeholder] for placeholder in placeholders}

    def build(self, chat: Chat, media: list[Media]) -> MediaPrompt:
        """`media` fills the messages' image and video parts, in order."""
        images = [item for item in media if not item.is_video]
        videos = [item for item in media if item.is_video]
        if len(images) > 1:
            images = [replace(image, encoder_inputs=image.compact_inputs or image.encoder_inputs) for image in images]
        ordered: list[Media] = []  # a template may put a message's images before its videos
        if self.vision.shows_clips_as_images:
            chat = replace(chat, messages=list(map(_with_images_for_videos, chat.messages)))
            images, videos = media, []

        def expand(text: str) -> str:
            kinds = [self._is_video[marker] for marker in self._marker.findall(text)]
            if (kinds.count(False), kinds.count(True)) != (len(images), len(videos)):
                raise InvalidRequestError(
                    f"messages: they hold {len(images)} images and {len(videos)} videos, "
                    f"but the model's chat template places {kinds.count(False)} and {kinds.count(True)}"
                )
            next_images = iter(images)
            next_videos = iter(videos)
            for is_video in kinds:
                ordered.append(next(next_videos if is_video else next_images))
            spellings = map(self.vision.spell, ordered)
            return self._marker.sub(lambda _: next(spellings), text)

        template = self.vision.video_template if videos and not self._tokenizer.has_own_template else None
        short_ids = self._tokenizer.encode_escaped(chat, template, expand)
        token_ids, placed = self._expand_placeholders(short_ids, ordered)
        encoder_inputs = [encoder_input for _, own_inputs in placed for encoder_input in own_inputs]
        return MediaPrompt(token_ids, encoder_inputs, self.vision.positions(len(token_ids), placed))

    def _expand_placeholders(self, short_ids: list[int], media: list[Media]) -> tuple[list[int], list[Placed]]:
        """Repeats each encoder input's one placeholder for all its tokens."""
        placed: list[Placed] = [(item, []) for item in media]
        waiting = ((encoder_input, own_inputs) for item, own_inputs in placed for encoder_input in item.encoder_inputs)
        token_ids: list[int] = []
        for token_id in short_ids:
            if token_id in self._placeholder_ids:
                encoder_input, own_inputs = next(waiting)
                own_inputs.append((len(token_ids), encoder_input))
                token_ids += self.vision.token_ids(token_id, encoder_input)
            else:
                token_ids.append(token_id)
        return token_ids, placed


def _with_images_for_videos(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), list):
        return message
    parts = [{"type": "image"} if part["type"] == "video" else part for part in message["content"]]
    return message | {"content": parts}
