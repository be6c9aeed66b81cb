"""Gemma 4: images and frames keep their shape within a budget of tokens. Its audio tower is not loaded."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.models.vision.family import VisionFamily, clock_time
from specdec.protocol.media import EncoderInput, Media


class Gemma4(VisionFamily):
    unused_modules: tuple[str, ...] = ("audio_tower", "embed_audio")

    @property
    def input_shape(self) -> Hashable:
        config = self.config
        return config.model_type, self._token_side, config.image_token_id, config.video_token_id

    @property
    def _token_side(self) -> int:
        """In pixels."""
        return self.config.vision_config.patch_size * self.config.vision_config.pooling_kernel_size

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        return _resize(self.processor.video_processor, frame)

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return resized.shape[-2] // self._token_side, resized.shape[-1] // self._token_side

    def cut_image(self, image: Tensor) -> Media:
        return self._as_one_input(image, _resize(self.processor.image_processor, image))

    @property
    def markers(self) -> list[str]:
        processor = self.processor
        audio = [processor.audio_token, processor.boa_token, processor.eoa_token]
        return [*super().markers, processor.boi_token, processor.eoi_token, *filter(None, audio)]

    def spell(self, media: Media) -> str:
        picture = self.processor.boi_token + self.placeholder(media.is_video) + self.processor.eoi_token
        if not media.is_video:
            return picture
        return " ".join(f"{clock_time(timestamp)} {picture}" for timestamp in media.timestamps)

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        """The processor pads every picture to the budget and masks the padding. Leaving it out gives the same."""
        size = self.config.vision_config.patch_size
        patches = pixels[0].unfold(1, size, size).unfold(2, size, size).permute(1, 2, 3, 4, 0)
        rows, columns = (torch.arange(count, device=pixels.device) for count in patches.shape[:2])
        positions = torch.cartesian_prod(rows, columns).flip(1)  # x, then y
        return model.get_image_features(patches.reshape(1, len(positions), -1), positions[None]).pooler_output[0]


def _resize(processor: Any, picture: Tensor) -> np.ndarray:
    pooling = processor.pooling_kernel_size
    settings = processor.patch_size, processor.max_soft_tokens * pooling**2, pooling, processor.resample
    return processor.aspect_ratio_preserving_resize(picture, *settings).contiguous().numpy()
