"""Turns a clip's frames into what a player shows: upright, opaque RGB with square pixels."""

from typing import NamedTuple

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from specdec.video.frames import Frame, check_size

_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


class _Orientation(NamedTuple):
    is_transposed: bool = False
    mirrored_axes: tuple[int, ...] = ()  # after transposing

    def turn_size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.is_transposed else (width, height)

    def turn(self, pixels: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return np.flip(pixels, self.mirrored_axes)


class Screen:
    """As large as a clip's first frame. Frames of another shape are letterboxed."""

    def __init__(self, first: Frame, max_pixels: int) -> None:
        self._first_orientation = _read_orientation(first.picture) or _Orientation()
        self.width, self.height = self._first_orientation.turn_size(*_square_pixel_size(first))
        check_size("video", self.width, self.height, max_pixels)
        self._reformatter = VideoReformatter()

    def show(self, frame: Frame) -> np.ndarray:
        """uint8 [height, width, 3]."""
        orientation = _read_orientation(frame.picture) or self._first_orientation
        width, height = self._fit(*orientation.turn_size(*_square_pixel_size(frame)))
        pixels = self._opaque_rgb(frame, *orientation.turn_size(width, height))
        left = (self.width - width) // 2
        top = (self.height - height) // 2
        screen = np.zeros((self.height, self.width, 3), np.uint8)
        screen[top : top + height, left : left + width] = orientation.turn(pixels)
        return screen

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """The largest size of this shape that the screen holds."""
        scale = min(self.width / width, self.height / height)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _opaque_rgb(self, frame: Frame, width: int, height: int) -> np.ndarray:
        picture = frame.picture
        has_alpha = picture.format.has_palette or any(component.is_alpha for component in picture.format.components)
        is_hdr = picture.color_trc in _HDR_CURVES
        pixels = self._reformatter.reformat(
            picture,
            width,
            height,
            "rgba" if has_alpha else "rgb24",
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
            threads=1,
        ).to_ndarray()
        if frame.alpha is not None:
            image = Image.fromarray(pixels)
            image.putalpha(_luma(frame.alpha).resize(image.size))
            return on_white(image)
        return on_white(Image.fromarray(pixels)) if has_alpha else pixels


def on_white(image: Image.Image) -> np.ndarray:
    """uint8 [height, width, 3]."""
    white = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))


def _square_pixel_size(frame: Frame) -> tuple[int, int]:
    return max(1, round(frame.picture.width * frame.pixel_aspect)), frame.picture.height


def _read_orientation(picture: VideoFrame) -> _Orientation | None:
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return None
    # A point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    down_and_across = (b, c) if is_transposed else (d, a)
    mirrored_axes = tuple(axis for axis, direction in enumerate(down_and_across) if direction < 0)
    return _Orientation(is_transposed, mirrored_axes)


def _luma(picture: VideoFrame) -> Image.Image:
    """The plane as it is stored. A conversion to grey would stretch it as though its range were limited."""
    plane = picture.reformat(format="yuv420p", threads=1).planes[0]
    return Image.frombytes("L", (plane.width, plane.height), bytes(plane), "raw", "L", plane.line_size)
