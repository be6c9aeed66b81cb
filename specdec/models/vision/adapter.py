"""What a video model family has to supply. The defaults suit a model that encodes each frame alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoProcessor

from specdec.errors import ConfigError
from specdec.models.files import model_folder
from specdec.protocol.media import Media, Piece

# Asks a processor for its geometry alone, so that pixels travel as bytes. Stating the layout spares a guess
# that goes wrong for a picture three pixels high.
RESIZE_ONLY = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}

Placed = tuple[Media, list[tuple[int, Piece]]]  # with its pieces, each beside the index of its first token


class Adapter(ABC):
    """Pictures are uint8 [3, height, width]."""

    decoder_module = "language_model"
    frames_per_piece = 1
    closing_tokens = 0  # after a clip's last frame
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
    def piece_shape(self) -> Hashable:
        """All that pieces and their placeholder tokens depend on."""

    # From pictures to pieces

    @property
    def samples_frames(self) -> bool:
        """Whether the processor, left to itself, takes fewer than all of a clip's frames."""
        return bool(self.processor.video_processor.do_sample_frames)

    @abstractmethod
    def resize_frame(self, frame: Tensor, num_frames: int) -> np.ndarray: ...

    @abstractmethod
    def frame_grid(self, resized: np.ndarray) -> tuple[int, int]:
        """The rows and columns of a frame's tokens."""

    def video_tokens(self, resized: np.ndarray, num_frames: int) -> int:
        rows, columns = self.frame_grid(resized)
        num_pieces = math.ceil(num_frames / self.frames_per_piece)
        return num_pieces * rows * columns + self.closing_tokens

    def video_pieces(self, frames: list[np.ndarray]) -> list[Piece]:
        size = self.frames_per_piece
        grid = self.frame_grid(frames[0])
        num_missing = -len(frames) % size
        frames = frames + [frames[-1]] * num_missing  # the last frame fills the last piece
        pieces = []
        for start in range(0, len(frames), size):
            pixels = np.stack(frames[start : start + size]) if size > 1 else frames[start][None]  # no copy
            extra_tokens = self.closing_tokens if start + size == len(frames) else 0
            pieces.append(Piece.of(pixels, grid, is_video=True, extra_tokens=extra_tokens))
        return pieces

    @abstractmethod
    def cut_image(self, image: Tensor) -> Media: ...

    # From pieces to a prompt

    @property
    def markers(self) -> list[str]:
        """Every spelling that means something to the processor or the model."""
        return [self.processor.image_token, self.processor.video_token]

    def placeholder(self, is_video: bool) -> str:
        """The token that a piece's embeddings replace."""
        return self.processor.video_token if is_video else self.processor.image_token

    def spell(self, media: Media) -> str:
        """What the template's marker for `media` becomes, with one placeholder for each piece."""
        return self.placeholder(media.is_video) * len(media.pieces)

    def positions(self, num_tokens: int, placed: Sequence[Placed]) -> np.ndarray | None:
        """None where tokens are simply counted."""
        return None

    # From pieces to embeddings

    def normalize(self, piece: Piece, device: torch.device) -> Tensor:
        processor = self.processor.video_processor if piece.is_video else self.processor.image_processor
        normalized = processor.rescale_and_normalize(
            torch.tensor(piece.pixels, device=device),
            processor.do_rescale,
            processor.rescale_factor,
            processor.do_normalize,
            tuple(processor.image_mean),
            tuple(processor.image_std),
        )
        return normalized.float()

    @abstractmethod
    def embed(self, model: Any, pixels: Tensor, piece: Piece) -> Tensor:
        """Runs transformers' `model`, which has lost its decoder, on the piece's normalised pixels."""

    def patches(self, piece: Piece) -> tuple[int, float]:
        """How many patches the tower reads, and how many each attends to in an average layer."""
        num_pictures, _, height, width = piece.pixels.shape
        patch_size = self.config.vision_config.patch_size
        per_picture = (height // patch_size) * (width // patch_size)
        return num_pictures * per_picture, per_picture
