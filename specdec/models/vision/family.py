"""What a video model family has to supply. The defaults suit a model that encodes each frame alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel, AutoProcessor

from specdec.checkpoints.files import model_folder
from specdec.errors import ConfigError
from specdec.protocol.media import EncoderInput, Media

# Asks a processor for its geometry alone, so that pixels travel as bytes. Stating the layout spares a guess
# that goes wrong for a picture three pixels high.
RESIZE_ONLY = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}

# A clip or an image with its encoder inputs, each beside the index of its first token.
Placed = tuple[Media, list[tuple[int, EncoderInput]]]


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes:02d}:{seconds:02d}"


class VisionFamily(ABC):
    """Pictures are uint8 [3, height, width]."""

    decoder_module = "language_model"
    unused_modules: tuple[str, ...] = ()
    shows_clips_as_images = False  # to the template and the processor, which know no video
    default_fps: float | None = None  # if there is no video processor to choose the frames
    frames_per_input = 1
    batches_frames = False  # whether it has `embed_frames`
    closing_tokens = 0  # after a clip's last frame
    advised_tokens: int | None = None  # the most for a clip, if the processor does not keep to that itself
    least_input_tokens: int | None = None  # that `shrink_frame` may go down to before frames are left out
    video_template: str | None = None  # replaces the checkpoint's chat template for a chat with a video

    def __init__(self, model: str, config: Any) -> None:
        self.model = model
        self.config = config

    @cached_property
    def processor(self) -> Any:
        try:
            return AutoProcessor.from_pretrained(model_folder(self.model), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{self.model}: the processor does not load: {error}") from error

    @property
    @abstractmethod
    def input_shape(self) -> Hashable:
        """All that encoder inputs and their placeholder tokens depend on."""

    def skeleton(self, **options: Any) -> Any:
        """transformers' model without its decoder, and without any weights."""
        with torch.device("meta"):
            model = AutoModel.from_config(self.config, dtype=torch.float32, **options)
        for name in self.decoder_module, *self.unused_modules:
            delattr(model, name)
        return model

    # From pictures to encoder inputs

    @property
    def samples_frames(self) -> bool:
        """Whether the processor, left to itself, takes fewer than all of a clip's frames."""
        return bool(self.processor.video_processor.do_sample_frames)

    @abstractmethod
    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray: ...

    def shrink_frame(self, frame: Tensor, max_tokens: int) -> np.ndarray:
        """For a family that takes frames of any size, and so sets `least_input_tokens`."""
        raise NotImplementedError

    @abstractmethod
    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        """The rows and columns of a frame's tokens."""

    def video_tokens(self, resized: np.ndarray, num_frames: int) -> int:
        rows, columns = self.frame_grid(resized)
        num_inputs = math.ceil(num_frames / self.frames_per_input)
        return num_inputs * rows * columns + self.closing_tokens

    def video_input(self, frames: list[np.ndarray], *, is_last: bool) -> EncoderInput:
        """Of `frames_per_input` frames. A clip's last input may have fewer, and repeats its last frame."""
        frames = frames + [frames[-1]] * (self.frames_per_input - len(frames))
        pixels = np.stack(frames) if len(frames) > 1 else frames[0][None]  # no copy
        extra_tokens = self.closing_tokens if is_last else 0
        return EncoderInput.of(pixels, self.frame_grid(frames[0]), is_video=True, extra_tokens=extra_tokens)

    @abstractmethod
    def cut_image(self, image: Tensor) -> Media: ...

    def _as_one_input(self, image: Tensor, resized: np.ndarray) -> Media:
        _, height, width = image.shape
        encoder_input = EncoderInput.of(resized[None], self.frame_grid(resized), is_video=False)
        return Media(False, [encoder_input], [], width, height)

    # From encoder inputs to a prompt

    @property
    def template_markers(self) -> dict[str, bool]:
        """What the chat template writes for an image or a clip, and whether it is a clip. Longer ones come first."""
        return {self.processor.image_token: False, self.processor.video_token: True}

    @property
    def markers(self) -> list[str]:
        """Every spelling that means something to the processor or the model."""
        return [self.processor.image_token, self.processor.video_token]

    def placeholder(self, is_video: bool) -> str:
        """The token that an encoder input's embeddings replace."""
        return self.processor.video_token if is_video else self.processor.image_token

    def spell(self, media: Media) -> str:
        """What the template's marker for `media` becomes, with one placeholder for each encoder input."""
        return self.placeholder(media.is_video) * len(media.encoder_inputs)

    def token_ids(self, placeholder_id: int, encoder_input: EncoderInput) -> list[int]:
        """What its one placeholder becomes."""
        return [placeholder_id] * encoder_input.num_tokens

    def positions(self, num_tokens: int, placed: Sequence[Placed]) -> np.ndarray | None:
        """None where tokens are simply counted."""
        return None

    # From encoder inputs to embeddings

    def normalize(self, encoder_input: EncoderInput, device: torch.device) -> Tensor:
        is_video = encoder_input.is_video and not self.shows_clips_as_images
        processor = self.processor.video_processor if is_video else self.processor.image_processor
        normalized = processor.rescale_and_normalize(
            torch.tensor(encoder_input.pixels, device=device),
            processor.do_rescale,
            processor.rescale_factor,
            processor.do_normalize,
            tuple(processor.image_mean),
            tuple(processor.image_std),
        )
        return normalized.float()

    @abstractmethod
    def embed(self, model: Any, pixels: Tensor, encoder_input: EncoderInput) -> Tensor:
        """Runs transformers' `model`, which has lost its decoder, on the encoder input's normalised pixels."""

    def embed_frames(self, model: Any, pixels: Tensor, encoder_inputs: Sequence[EncoderInput]) -> list[Tensor]:
        """`embed` for several inputs of a clip in one call. Their pixels are concatenated."""
        raise NotImplementedError

    def patches(self, encoder_input: EncoderInput) -> tuple[int, float]:
        """How many patches the tower reads, and how many each attends to in an average layer."""
        num_pictures, _, height, width = encoder_input.pixels.shape
        patch_size = self.config.vision_config.patch_size
        per_picture = (height // patch_size) * (width // patch_size)
        return num_pictures * per_picture, per_picture
