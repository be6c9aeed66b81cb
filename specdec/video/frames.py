"""Decodes a video stream's packets into frames, with all that a player needs to show them."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from av import FFmpegError, VideoFrame

from specdec.errors import InvalidRequestError

# WebM stores alpha as a second stream, in each packet's side data after this id.
_ALPHA_SIDE_DATA = "matroska_block_additional"
_ALPHA_ID = (1).to_bytes(8, "big")


@dataclass(frozen=True)
class Frame:
    picture: VideoFrame
    pixel_aspect: Fraction  # a pixel's width over its height
    alpha: VideoFrame | None  # if it is stored apart; its luma is the picture's opacity


@dataclass
class _PacketNotes:
    """What is known once a packet is decoded. FFmpeg hands it back with that packet's frame, which may come later."""

    pixel_aspect: Fraction
    alpha: VideoFrame | None = None


def check_size(kind: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"{kind}: {width}x{height} is {width * height} pixels, more than the limit of {max_pixels}"
        )


def allocation_options(max_pixels: int) -> dict[str, str]:
    """Bounds what a decoder allocates. It counts its padding too, so `check_size` draws the exact line."""
    return {"max_pixels": str(min(2 * max_pixels + 2**20, 2**31 - 1))}


def has_alpha_stream(stream: Any) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return stream.codec_context.name in ("vp8", "vp9") and tags.get("alpha_mode") == "1"


class FrameDecoder:
    def __init__(self, stream: Any, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._codec = self._configure(stream.codec_context)
        self._codec.copy_opaque = True
        self._stream_aspect = stream.sample_aspect_ratio or Fraction(1)
        self._first_codec_aspect = self._codec.sample_aspect_ratio or Fraction(1)
        # libvpx would decode both streams in one call, but nothing bounds what it allocates.
        self._alpha_codec = None
        if has_alpha_stream(stream):
            self._alpha_codec = self._configure(av.CodecContext.create(self._codec.name, "r"))

    def decode(self, packet: Any) -> list[Frame]:
        """No frames for a damaged packet."""
        notes = _PacketNotes(self._stream_aspect, self._decode_alpha(packet))
        packet.opaque = notes
        pictures = self._pictures(self._codec, packet)
        # The container's figure overrides the codec's, until the codec announces another.
        codec_aspect = self._codec.sample_aspect_ratio or Fraction(1)
        if codec_aspect != self._first_codec_aspect:
            notes.pixel_aspect = codec_aspect
        return [self._frame(picture) for picture in pictures]

    def drain(self) -> list[Frame]:
        """The frames that are still held back. After that, decoding can start again at any key frame."""
        frames = [self._frame(picture) for picture in self._pictures(self._codec, None)]
        self._codec.flush_buffers()
        return frames

    def _configure(self, codec: Any) -> Any:
        codec.options = allocation_options(self._max_pixels)
        codec.thread_count = 1  # threads conceal damage differently from run to run
        return codec

    def _decode_alpha(self, packet: Any) -> VideoFrame | None:
        if self._alpha_codec is None or not packet.has_sidedata(_ALPHA_SIDE_DATA):
            return None
        side_data = bytes(packet.get_sidedata(_ALPHA_SIDE_DATA))
        if not side_data.startswith(_ALPHA_ID) or side_data == _ALPHA_ID:
            return None
        pictures = self._pictures(self._alpha_codec, av.Packet(side_data.removeprefix(_ALPHA_ID)))
        return pictures[-1] if pictures else None

    def _pictures(self, codec: Any, packet: Any) -> list[VideoFrame]:
        try:
            pictures = codec.decode(packet)
        except FFmpegError:
            return []
        for picture in pictures:
            check_size("video", picture.width, picture.height, self._max_pixels)
        return pictures

    def _frame(self, picture: Any) -> Frame:
        notes = picture.opaque or _PacketNotes(self._stream_aspect)
        return Frame(picture, notes.pixel_aspect, notes.alpha)
