"""Qwen3-VL and Qwen3.5: Qwen2.5-VL's pairs of frames, but each pair stands alone, after its time in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.models.vision.family import Placed
from specdec.models.vision.qwen2_5_vl import QwenVl
from specdec.protocol.media import EncoderInput, Media


class Qwen3Vl(QwenVl):
    advised_tokens = None

    @property
    def samples_frames(self) -> bool:
        return bool(self.processor.video_processor.do_sample_frames)

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        processor = self.processor.video_processor
        # The size depends on the clip's length, so the processor is shown an empty batch of such clips.
        no_clips = frame.new_empty(0, max(num_frames, self.frames_per_input), *frame.shape)
        settings = processor.size, processor.resample, self._token_side, self.frames_per_input
        *_, height, width = processor.resize(no_clips, *settings, processor.cap_pixels_per_frame).shape
        return self._resize_to(frame, height, width)

    @property
    def template_markers(self) -> dict[str, bool]:
        return {self._framed_pair: True, **super().template_markers}

    def spell(self, media: Media) -> str:
        if not media.is_video:
            return super().spell(media)
        text = ""
        for start in range(0, len(media.timestamps), self.frames_per_input):
            times = media.timestamps[start : start + self.frames_per_input]
            text += f"<{(times[0] + times[-1]) / 2:.1f} seconds>{self._framed_pair}"
        return text

    @property
    def _framed_pair(self) -> str:
        return self.processor.vision_start_token + self.processor.video_token + self.processor.vision_end_token

    def positions(self, num_tokens: int, placed: Sequence[Placed]) -> np.ndarray:
        runs = [(start, content.grid, np.zeros(1, int)) for _, inputs in placed for start, content in inputs]
        return self._positions_of(num_tokens, runs)

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        output = self._run_tower(model, pixels)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)

    def patches(self, encoder_input: EncoderInput) -> tuple[int, float]:
        count = encoder_input.num_tokens * self._vision.spatial_merge_size**2
        return count, count
