"""Decoded clips and images, as they travel from the decoder to the vision tower."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from specdec.config import ClipSettings
from specdec.errors import InvalidRequestError


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """What one call of the vision tower encodes, and what fills one run of placeholder tokens."""

    digest: bytes  # of all that decides its embeddings under one model
    pixels: np.ndarray = field(repr=False)  # uint8 [frames or tiles, 3, height, width], resized but not normalised
    num_tokens: int
    is_video: bool
    grid: tuple[int, int]  # the rows and columns in which its first tokens cover the first picture
    source_size: tuple[int, int] | None = None  # the height and width before tiling, if the tower joins the tiles

    @classmethod
    def of(
        cls,
        pixels: np.ndarray,
        grid: tuple[int, int],
        *,
        is_video: bool,
        extra_tokens: int = 0,
        source_size: tuple[int, int] | None = None,
    ) -> "EncoderInput":
        """`extra_tokens` follow the grid's."""
        pixels, num_tokens = np.ascontiguousarray(pixels, np.uint8), grid[0] * grid[1] + extra_tokens
        digest = hashlib.sha256(repr((pixels.shape, num_tokens, is_video, grid, source_size)).encode())
        digest.update(pixels.data)
        return cls(digest.digest(), pixels, num_tokens, is_video, grid, source_size)


@dataclass(frozen=True)
class EarlyInput:
    """Of a clip that is still being decoded. It is only a hint: the prompt brings it again."""

    tenant: bytes
    content: EncoderInput

    @property
    def key(self) -> tuple[bytes, bytes]:
        return self.tenant, self.content.digest


@dataclass(frozen=True)
class Media:
    """One clip or image. Its size is as a player shows it."""

    is_video: bool
    encoder_inputs: list[EncoderInput]
    timestamps: list[float]  # when the frames used appear, in seconds from the first; none for an image
    width: int
    height: int
    duration: float = 0.0  # of the part that was asked for
    skipped_timestamps: list[float] = field(default_factory=list)
    tile_columns: int = 0  # of an image whose encoder inputs are tiles, row by row, and then the whole
    compact_inputs: list[EncoderInput] = field(default_factory=list)  # if any, what stands for it beside other images

    @property
    def min_tokens(self) -> int:
        """The fewest placeholder tokens that it takes in a prompt."""
        return sum(encoder_input.num_tokens for encoder_input in self.compact_inputs or self.encoder_inputs)

    @property
    def num_bytes(self) -> int:
        return sum(encoder_input.pixels.nbytes for encoder_input in self.encoder_inputs + self.compact_inputs)


@dataclass(frozen=True)
class MediaPrompt:
    token_ids: list[int]  # with the placeholders expanded
    encoder_inputs: list[tuple[int, EncoderInput]]  # each with the index of its first token, in order
    positions: np.ndarray | None  # int32 [3, tokens] for M-RoPE; generated tokens continue from the last


@dataclass(frozen=True)
class MediaLimits:
    max_pixels: int = 7680 * 4320  # of a frame or an image
    max_seconds: float = 7200
    max_frames: int = 768  # taken from one clip


@dataclass(frozen=True)
class MediaRequest:
    """How to read one file. Requests that differ only in `room` give the same `Media`, so they are equal."""

    is_video: bool
    settings: ClipSettings
    context_share: int  # the most tokens of a clip whose settings name no `max_tokens`
    room: int = field(compare=False)  # the tokens that the context has left
    is_low_detail: bool = False  # of an image

    @property
    def kind(self) -> str:
        return "video" if self.is_video else "image"

    def check_tokens(self, num_tokens: int, num_frames: int = 0) -> None:
        if num_tokens > self.room:
            excess = f"{num_tokens} tokens, but the context has room for {self.room}"
            raise InvalidRequestError(
                f"video: {num_frames} frames take {excess}; lower video.max_tokens"
                if self.is_video
                else f"image: it takes {excess}"
            )
