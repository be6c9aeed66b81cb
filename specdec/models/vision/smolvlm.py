"""SmolVLM2: square frames and image tiles, each introduced in words."""

import math
from collections.abc import Hashable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from num2words import num2words
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.models.smolvlm import processing_smolvlm as wording

from specdec.models.vision.family import RESIZE_ONLY, VisionFamily, clock_time
from specdec.protocol.media import EncoderInput, Media

_MAX_TILES_PER_SIDE = 16


class SmolVlm(VisionFamily):
    decoder_module = "text_model"
    batches_frames = True
    video_template = wording.DEFAULT_CHAT_TEMPLATE  # the published template drops videos

    @property
    def input_shape(self) -> Hashable:
        return self.config.model_type, self.config.vision_config.image_size, self._grid, self.config.image_token_id

    @property
    def _grid(self) -> tuple[int, int]:
        vision = self.config.vision_config
        side = vision.image_size // vision.patch_size // self.config.scale_factor
        return side, side

    @property
    def samples_frames(self) -> bool:
        processor = self.processor.video_processor
        return bool(processor.fps and processor.num_frames)

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        processor = self.processor.video_processor
        size = SizeDict(**dict(processor.size))
        return processor.resize(frame[None], size, processor.resample)[0].contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return self._grid

    def cut_image(self, image: Tensor) -> Media:
        cut = self.processor.image_processor([[image]], return_row_col_info=True, do_pad=False, **RESIZE_ONLY)
        tiles = cut["pixel_values"][0]
        encoder_inputs = [EncoderInput.of(tile[None].numpy(), self._grid, is_video=False) for tile in tiles]
        _, height, width = image.shape
        return Media(False, encoder_inputs, [], width, height, tile_columns=cut["cols"][0][0])

    @property
    def markers(self) -> list[str]:
        processor = self.processor
        framing = [processor.fake_image_token, processor.global_image_token, processor.end_of_utterance_token]
        numbers = range(1, _MAX_TILES_PER_SIDE + 1)
        possible_tiles = {f"<row_{row}_col_{column}>" for row in numbers for column in numbers}
        tiles = possible_tiles.intersection(processor.tokenizer.get_added_vocab())
        return [*super().markers, *framing, *tiles]

    def placeholder(self, is_video: bool) -> str:
        return self.processor.image_token

    def spell(self, media: Media) -> str:
        processor = self.processor
        columns = media.tile_columns
        num_tiles = len(media.encoder_inputs) - 1  # the last encoder input is the whole image
        rows = num_tiles // columns if columns else 0
        tokens = processor.fake_image_token, processor.image_token, processor.global_image_token
        picture = wording.get_image_prompt_string(rows, columns, 1, *tokens)
        if not media.is_video:
            return picture
        duration = timedelta(seconds=math.floor(media.timestamps[0] + media.duration))  # no frame lies past it
        frame_count = num2words(len(media.encoder_inputs))
        text = wording.DEFAULT_VIDEO_INTRO.format(frame_count=frame_count, video_duration=duration)
        for timestamp in media.timestamps:
            text += wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=clock_time(timestamp))
            text += picture
        return text + wording.DEFAULT_MEDIA_OUTTRO

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        return self.embed_frames(model, pixels, [encoder_input])[0]

    def embed_frames(self, model: Any, pixels: Tensor, encoder_inputs: Sequence[EncoderInput]) -> list[Tensor]:
        return list(model.connector(model.vision_model(pixels).last_hidden_state))
