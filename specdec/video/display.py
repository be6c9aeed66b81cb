"""Turns decoded pictures into what a viewer shows: upright, opaque RGB with square pixels."""

import io
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image, ImageOps, UnidentifiedImageError

from specdec.errors import InvalidRequestError

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def check_size(kind: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"{kind}: {width}x{height} is {width * height} pixels, more than the limit of {max_pixels}"
        )


def show_image(data: bytes, max_pixels: int) -> np.ndarray:
    """uint8 [height, width, 3]. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        check_size("image", *image.size, max_pixels)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # which `convert` would clip to 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return _on_white(image) if image.has_transparency_data else np.array(image.convert("RGB"))
    except UnidentifiedImageError as error:
        raise InvalidRequestError(f"image: the data is in none of the formats {', '.join(_IMAGE_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidRequestError(f"image: the file does not decode: {error}") from error


class Screen:
    """Shows a clip's frames at the size and in the orientation of its first."""

    def __init__(self, first: VideoFrame, pixel_aspect: Fraction | None, max_pixels: int) -> None:
        self._size = max(1, round(first.width * (pixel_aspect or 1))), first.height
        check_size("video", *self._size, max_pixels)
        matrix = first.side_data.get("DISPLAYMATRIX")
        # A point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        across, down = (c, b) if self._is_transposed else (a, d)
        self._mirrored_axes = tuple(axis for axis, direction in enumerate((down, across)) if direction < 0)
        self.width, self.height = self._size[::-1] if self._is_transposed else self._size
        self._reformatter = VideoReformatter()

    def show(self, frame: VideoFrame) -> np.ndarray:
        """uint8 [height, width, 3]."""
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        is_hdr = frame.color_trc in _HDR_CURVES
        pixels = self._reformatter.reformat(
            frame,
            *self._size,
            "rgba" if has_alpha else "rgb24",
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
            threads=1,
        ).to_ndarray()
        if has_alpha:
            pixels = _on_white(Image.fromarray(pixels))
        return np.flip(pixels.swapaxes(0, 1) if self._is_transposed else pixels, self._mirrored_axes).copy()


def _on_white(image: Image.Image) -> np.ndarray:
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB"))
