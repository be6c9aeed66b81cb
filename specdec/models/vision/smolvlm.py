"""SmolVLM2: square frames and image tiles, each introduced in words."""

import math
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

import numpy as np
from num2words import num2words
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.models.smolvlm import processing_smolvlm as wording

from specdec.models.vision.adapter import RESIZE_ONLY, Adapter
from specdec.protocol.media import Media, Piece

_MAX_TILES_PER_SIDE = 16


class SmolVlm(Adapter):
    decoder_module = "text_model"
    video_template = wording.DEFAULT_CHAT_TEMPLATE  # the published template drops videos

    @property
    def piece_shape(self) -> Hashable:
        return self.config.model_type, self.config.vision_config.image_size, self._grid, self.config.image_token_id

    @property
    def _grid(self) -> tuple[int, int]:
        side = self.config.vision_config.image_size // self.config.vision_config.patch_size // self.config.scale_factor
        return side, side

    @property
    def samples_frames(self) -> bool:
        own = self.processor.video_processor
        return bool(own.fps and own.num_frames)

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        own = self.processor.video_processor
        return own.resize(frame[None], SizeDict(**dict(own.size)), own.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return self._grid

    def cut_image(self, image: Tensor) -> Media:
        cut = self.processor.image_processor([[image]], return_row_col_info=True, do_pad=False, **RESIZE_ONLY)
        pieces = [Piece.of(tile[None].numpy(), self._grid, is_video=False) for tile in cut["pixel_values"][0]]
        return Media(False, pieces, [], image.shape[2], image.shape[1], tile_columns=cut["cols"][0][0])

    @property
    def markers(self) -> list[str]:
        own, sides = self.processor, range(1, _MAX_TILES_PER_SIDE + 1)
        tiles = [f"<row_{row}_col_{column}>" for row in sides for column in sides]
        frames = [own.fake_image_token, own.global_image_token, own.end_of_utterance_token]
        return [*super().markers, *frames, *own.tokenizer.get_added_vocab().keys() & tiles]

    def placeholder(self, is_video: bool) -> str:
        return self.processor.image_token

    def spell(self, media: Media) -> str:
        own, columns = self.processor, media.tile_columns
        rows = (len(media.pieces) - 1) // columns if columns else 0
        tokens = own.fake_image_token, own.image_token, own.global_image_token
        picture = wording.get_image_prompt_string(rows, columns, 1, *tokens)
        if not media.is_video:
            return picture
        length = timedelta(seconds=math.floor(media.duration))
        intro = wording.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(media.pieces)), video_duration=length)
        clocks = (f"{int(time // 60):02d}:{int(time % 60):02d}" for time in media.timestamps)
        frames = "".join(wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=clock) + picture for clock in clocks)
        return intro + frames + wording.DEFAULT_MEDIA_OUTTRO

    def embed(self, model: Any, pixels: Tensor, piece: Piece) -> Tensor:
        return model.connector(model.vision_model(pixels).last_hidden_state)[0]
