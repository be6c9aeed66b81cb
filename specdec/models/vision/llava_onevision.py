"""LLaVA-OneVision: pooled frames with one newline after the last, and images tiled at their own resolution."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.image_utils import SizeDict

from specdec.models.vision.family import RESIZE_ONLY, VisionFamily
from specdec.protocol.media import EncoderInput, Media

_MAX_SQUARE_SIDE = 8192


class LlavaOnevision(VisionFamily):
    batches_frames = True
    closing_tokens = 1

    @property
    def input_shape(self) -> Hashable:
        config = self.config
        tiling = tuple(map(tuple, config.image_grid_pinpoints)), config.vision_aspect_ratio
        placeholders = config.image_token_id, config.video_token_id
        return config.model_type, config.vision_config.image_size, self._side, tiling, placeholders

    @property
    def _side(self) -> int:
        """Of a tile, in patches."""
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        processor = self.processor.video_processor
        return processor.resize(frame[None], processor.size, processor.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        pooled_side = math.ceil(self._side / 2)
        return pooled_side, pooled_side

    def cut_image(self, image: Tensor) -> Media:
        _, height, width = image.shape
        return Media(False, [self._tiled(image)], [], width, height, compact_inputs=[self._squared(image)])

    def _tiled(self, image: Tensor) -> EncoderInput:
        """How a prompt's only image is shown."""
        _, height, width = image.shape
        processed = self.processor.image_processor([[image]], return_tensors="pt", **RESIZE_ONLY)
        num_tokens = self.processor.replace_image_token(processed, 0).count(self.processor.image_token)
        tiles = processed["pixel_values"][0].numpy()
        grid = self._side, self._side
        extra_tokens = num_tokens - self._side**2
        return EncoderInput.of(tiles, grid, is_video=False, extra_tokens=extra_tokens, source_size=(height, width))

    def _squared(self, image: Tensor) -> EncoderInput:
        """Among several, an image is not tiled but padded to a square."""
        processor = self.processor.image_processor
        _, height, width = image.shape
        longest = max(height, width)
        if longest > _MAX_SQUARE_SIDE:  # the square of a long, thin image would be huge
            new_height = max(1, height * _MAX_SQUARE_SIDE // longest)
            new_width = max(1, width * _MAX_SQUARE_SIDE // longest)
            image = processor.resize(image, SizeDict(new_height, new_width), processor.resample)
        second_image = image[:, :1, :1]  # one pixel, only to make them several
        square = processor([[image, second_image]], **RESIZE_ONLY)["pixel_values"][0].numpy()
        return EncoderInput.of(square, (self._side, self._side), is_video=False, extra_tokens=1)

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        if encoder_input.is_video:
            return self.embed_frames(model, pixels, [encoder_input])[0]
        if encoder_input.source_size:
            features = model.get_image_features(pixels, [encoder_input.source_size], batch_num_images=[1])
        else:  # one of several images
            features = model.get_image_features(pixels, [pixels.shape[2:]], batch_num_images=[2])
        return features.pooler_output[0]

    def embed_frames(self, model: Any, pixels: Tensor, encoder_inputs: Sequence[EncoderInput]) -> list[Tensor]:
        """Every call ends in a newline, which only a clip's last frame keeps."""
        rows = model.get_video_features(pixels[None]).pooler_output[0]
        frames = zip(rows[:-1].chunk(len(pixels)), encoder_inputs, strict=True)
        return [torch.cat([frame, rows[-1:]])[: encoder_input.num_tokens] for frame, encoder_input in frames]
