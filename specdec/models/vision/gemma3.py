"""Gemma 3: square images of a fixed number of tokens. It knows no video, so a clip is shown as images with times."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from specdec.models.vision.family import VisionFamily, clock_time
from specdec.protocol.media import EncoderInput, Media


class Gemma3(VisionFamily):
    shows_clips_as_images = True
    default_fps = 1

    @property
    def input_shape(self) -> Hashable:
        config = self.config
        return config.model_type, config.vision_config.image_size, config.mm_tokens_per_image, config.image_token_id

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        processor = self.processor.image_processor
        return processor.resize(frame[None], processor.size, processor.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        side = math.isqrt(self.config.mm_tokens_per_image)
        return side, side

    def cut_image(self, image: Tensor) -> Media:
        return self._as_one_input(image, self.resize_frame(image, 1))

    @property
    def template_markers(self) -> dict[str, bool]:
        return {self.processor.boi_token: False}

    @property
    def markers(self) -> list[str]:
        return [self.processor.boi_token, self.placeholder(is_video=False), self.processor.tokenizer.eoi_token]

    def placeholder(self, is_video: bool) -> str:
        return self.processor.tokenizer.image_token

    def spell(self, media: Media) -> str:
        picture = f"\n\n{''.join(self.markers)}\n\n"
        if not media.is_video:
            return picture
        return "".join(f"Frame at {clock_time(timestamp)}:{picture}" for timestamp in media.timestamps)

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        return model.get_image_features(pixels).pooler_output[0]
