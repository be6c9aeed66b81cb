"""Qwen2.5-VL: pairs of frames at their own resolution, with positions in time, height and width (M-RoPE)."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from specdec.models.vision.family import Placed, VisionFamily
from specdec.protocol.media import EncoderInput, Media


class QwenVl(VisionFamily):
    advised_tokens: int | None = 24_576  # as in Qwen's own evaluations
    least_input_tokens = 128

    def __init__(self, model: str, config: Any) -> None:
        super().__init__(model, config)
        self._vision = config.vision_config
        self._token_side = self._vision.patch_size * self._vision.spatial_merge_size  # in pixels
        self.frames_per_input = self._vision.temporal_patch_size

    @property
    def input_shape(self) -> Hashable:
        placeholders = self.config.image_token_id, self.config.video_token_id
        return self.config.model_type, self._token_side, self.frames_per_input, placeholders

    @property
    def samples_frames(self) -> bool:
        processor = self.processor.video_processor
        return super().samples_frames and bool(processor.fps or processor.num_frames)

    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray:
        processor = self.processor.video_processor
        resized = processor.resize(
            frame[None, None],
            processor.size,
            processor.resample,
            self._token_side,
            self.frames_per_input,
            cap_pixels_per_frame=processor.cap_pixels_per_frame,
            # The pixel cap shares a budget among a clip's frames, and this call sees only one of them.
            max_video_tokens=processor.max_video_tokens / num_frames,
        )
        return resized[0, 0].contiguous().numpy()

    def shrink_frame(self, frame: Tensor, max_tokens: int) -> np.ndarray:
        _, height, width = frame.shape
        rows = min(max(1, math.isqrt(max_tokens * height // width)), max_tokens)
        columns = min(max(1, math.isqrt(max_tokens * width // height)), max_tokens)
        return self._resize_to(frame, rows * self._token_side, columns * self._token_side)

    def _resize_to(self, frame: Tensor, height: int, width: int) -> np.ndarray:
        processor = self.processor.video_processor
        resized = TorchvisionBackend.resize(processor, frame, SizeDict(height, width), processor.resample)
        return resized.contiguous().numpy()

    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        return resized.shape[-2] // self._token_side, resized.shape[-1] // self._token_side

    def cut_image(self, image: Tensor) -> Media:
        processor = self.processor.image_processor
        [resized] = processor.resize(image[None], processor.size, processor.resample, self._token_side).numpy()
        return self._as_one_input(image, resized)

    @property
    def markers(self) -> list[str]:
        return [*super().markers, "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"]

    def positions(self, num_tokens: int, placed: Sequence[Placed]) -> np.ndarray:
        runs = []
        for media, encoder_inputs in placed:
            start, first_input = encoder_inputs[0]
            runs.append((start, first_input.grid, self._times(media)))
        return self._positions_of(num_tokens, runs)

    def _positions_of(self, num_tokens: int, runs: Sequence[tuple[int, tuple[int, int], np.ndarray]]) -> np.ndarray:
        """Each run of visual tokens is given by its start, its grid, and the time of each repetition of that."""
        positions = np.tile(np.arange(num_tokens, dtype=np.int32), (3, 1))
        for start, (rows, columns), times in runs:
            axes = np.meshgrid(times, np.arange(rows), np.arange(columns), indexing="ij")
            block = np.stack(axes).reshape(3, -1) + positions[0, start]
            stop = start + block.shape[1]
            positions[:, start:stop] = block
            # What follows counts on from the block's largest position.
            positions[:, stop:] = block.max() + 1 + np.arange(num_tokens - stop)
        return positions

    def _times(self, media: Media) -> np.ndarray:
        """The time position of each encoder input."""
        if not media.is_video:
            return np.zeros(1, int)
        seconds_per_input = self.frames_per_input * media.duration / len(media.timestamps)
        indices = np.arange(len(media.encoder_inputs))
        shown_at = np.array(media.timestamps[:: self.frames_per_input]) - media.timestamps[0]
        # The stock model assumes an even pace, which a variable frame rate can leave far behind.
        if np.abs(shown_at - indices * seconds_per_input).max() > seconds_per_input:
            return (shown_at * self._vision.tokens_per_second).astype(int)
        # In fp32, to round as transformers does.
        stride = np.float32(seconds_per_input) * self._vision.tokens_per_second
        return (indices.astype(np.float32) * stride).astype(int)

    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        return self._run_tower(model, pixels).pooler_output

    def _run_tower(self, model: Any, pixels: Tensor) -> Any:
        sizes = self._vision.patch_size, self._vision.spatial_merge_size, self.frames_per_input
        patches, *grid = self.processor.video_processor.patchify(pixels[None], *sizes)
        return model.visual(patches[0], grid_thw=torch.tensor([grid], device=pixels.device))

    def patches(self, encoder_input: EncoderInput) -> tuple[int, float]:
        vision = self._vision
        count = encoder_input.num_tokens * vision.spatial_merge_size**2
        in_window = min(count, (vision.window_size // vision.patch_size) ** 2)
        # A few layers attend to all patches, and the others to a window.
        return count, in_window + (count - in_window) * len(vision.fullatt_block_indexes) / vision.depth
