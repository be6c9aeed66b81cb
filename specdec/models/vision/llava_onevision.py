"""LLaVA-OneVision: pooled frames with one newline after the last, and images tiled at their own resolution."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor
from transformers.image_utils import SizeDict

from specdec.models.vision.adapter import RESIZE_ONLY, Adapter
from specdec.protocol.media import Media, Piece

_MAX_SQUARE_SIDE = 8192


class LlavaOnevision(Adapter):
    closing_tokens = 1

    @property
    def piece_shape(self) -> Hashable:
        config = self.config
        tiling = tuple(map(tuple, config.image_grid_pinpoints)), config.vision_aspect_ratio
        placeholders = config.image_token_id, config.video_token_id
        return config.model_type, config.vision_config.image_size, self._side, tiling, placeholders

    @property
    def _side(self) -> int:
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        own = self.processor.video_processor
        return own.resize(frame[None], own.size, own.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return math.ceil(self._side / 2), math.ceil(self._side / 2)

    def cut_image(self, image: Tensor) -> Media:
        own, (_, height, width), grid = self.processor, image.shape, (self._side, self._side)
        alone = own.image_processor([[image]], return_tensors="pt", **RESIZE_ONLY)
        extra_tokens = own.replace_image_token(alone, 0).count(own.image_token) - self._side**2
        tiles = alone["pixel_values"][0].numpy()
        tiled = Piece.of(tiles, grid, is_video=False, extra_tokens=extra_tokens, source_size=(height, width))

        # Among several, an image is not tiled but padded to a square, which is huge for a long, thin one.
        longest = max(height, width, _MAX_SQUARE_SIDE)
        if longest > _MAX_SQUARE_SIDE:
            size = SizeDict(*(max(1, side * _MAX_SQUARE_SIDE // longest) for side in (height, width)))
            image = own.image_processor.resize(image, size, own.image_processor.resample)
        square = own.image_processor([[image, image[:, :1, :1]]], **RESIZE_ONLY)["pixel_values"][0].numpy()
        compact = Piece.of(square, grid, is_video=False, extra_tokens=1)
        return Media(False, [tiled], [], width, height, compact_pieces=[compact])

    def embed(self, model: Any, pixels: Tensor, piece: Piece) -> Tensor:
        if piece.is_video:
            # Every call ends in a newline, which only a clip's last frame keeps.
            return model.get_video_features(pixels[None]).pooler_output[0, : piece.num_tokens]
        size, images_in_prompt = (piece.source_size, 1) if piece.source_size else (pixels.shape[2:], 2)
        return model.get_image_features(pixels, [size], batch_num_images=[images_in_prompt]).pooler_output[0]
