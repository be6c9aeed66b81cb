"""Mistral 3: Pixtral's images at their own resolution, row by row. A clip is shown as images with times."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.image_utils import SizeDict

from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.matrices import dense
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.towers import text_tensors
from specdec.models.vision.family import VisionFamily, clock_time
from specdec.protocol.media import EncoderInput, Media


class Mistral3(VisionFamily):
    """The token that ends each row counts as the row's last column, so that a picture is one run of tokens."""

    shows_clips_as_images = True
    default_fps = 1
    least_input_tokens = 128

    @property
    def input_shape(self) -> Hashable:
        return self.config.model_type, self._token_side, self.config.image_token_id

    @property
    def _token_side(self) -> int:
        """In pixels."""
        return self.config.vision_config.patch_size * self.config.spatial_merge_size

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        return self._resize(frame, self.processor.image_processor.size)

    def shrink_frame(self, frame: Tensor, max_tokens: int) -> np.ndarray:
        _, height, width = frame.shape
        rows = max(1, min(math.isqrt(max_tokens * height // width), max_tokens // 2))
        columns = max(1, min(max_tokens // rows - 1, math.ceil(rows * width / height)))
        return self._resize(frame, SizeDict(rows * self._token_side, columns * self._token_side))

    def _resize(self, picture: Tensor, most: SizeDict) -> np.ndarray:
        processor = self.processor.image_processor
        token = SizeDict(self._token_side, self._token_side)
        return processor.resize(picture[None], most, token, processor.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return resized.shape[-2] // self._token_side, resized.shape[-1] // self._token_side + 1

    def cut_image(self, image: Tensor) -> Media:
        return self._as_one_input(image, self.resize_frame(image, 1))

    @property
    def template_markers(self) -> dict[str, bool]:
        return {self.processor.image_token: False}

    @property
    def markers(self) -> list[str]:
        return [self.processor.image_token, self.processor.image_break_token, self.processor.image_end_token]

    def placeholder(self, is_video: bool) -> str:
        return self.processor.image_token

    def spell(self, media: Media) -> str:
        picture = self.processor.image_token
        if not media.is_video:
            return picture
        return "".join(f"Frame at {clock_time(timestamp)}:{picture}" for timestamp in media.timestamps)

    def token_ids(self, placeholder_id: int, encoder_input: EncoderInput) -> list[int]:
        rows, columns = encoder_input.grid
        row = [placeholder_id] * (columns - 1) + [self.processor.image_break_token_id]
        return [*(row * rows)[:-1], self.processor.image_end_token_id]

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        """The tower's own `forward` builds a mask for every pair of patches, which one picture has no use for."""
        tower = model.vision_tower
        [patches] = tower.patch_conv(pixels)
        positions = torch.cartesian_prod(*(torch.arange(count, device=pixels.device) for count in patches.shape[1:]))
        states = tower.ln_pre(patches.flatten(1).T[None])
        states = tower.transformer(states, position_embeddings=tower.rotary_emb(states, positions)).last_hidden_state
        tokens = model.multi_modal_projector(states[0], [pixels.shape[2:]])
        rows, _ = encoder_input.grid
        endings = self._row_endings[[0] * (rows - 1) + [1]].to(pixels.device)
        return torch.cat([tokens.unflatten(0, (rows, -1)), endings[:, None]], 1).flatten(0, 1)

    @cached_property
    def _row_endings(self) -> Tensor:
        """The decoder's embeddings of the token after a row, and of that after the last."""
        architecture = read_architecture(self.model)
        tensors = text_tensors(open_tensors(self.model, architecture), architecture)
        table = tensors.read("model.embed_tokens.weight", architecture.vocab_size, architecture.hidden_size)
        token_ids = self.processor.image_break_token_id, self.processor.image_end_token_id
        return torch.cat([dense(table[token_id : token_id + 1, :]) for token_id in token_ids]).float()
