"""Turns an image file into what a viewer shows: upright, opaque RGB."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from specdec.errors import InvalidRequestError
from specdec.video.display import on_white
from specdec.video.frames import check_size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
_JPEG = b"\xff\xd8"
_EXIF = b"Exif\0\0"
# Values of TIFF's tags.
_SIGNED_INTEGERS = 2
_WHITE_IS_ZERO = 0
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def show_image(data: bytes, max_pixels: int) -> np.ndarray:
    """uint8 [height, width, 3]. Of an animation, the first frame."""
    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    try:
        image = _open(data)
        check_size("image", *image.size, max_pixels)
        tiff_tags = dict(getattr(image, "tag_v2", {}))
        shown = _with_8_bit_samples(_upright(image), tiff_tags)
        return on_white(shown) if shown.has_transparency_data else np.array(shown.convert("RGB"))
    except UnidentifiedImageError as error:
        if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
            raise InvalidRequestError(
                "image: the TIFF is damaged, or its samples are of an unsupported kind, such as floating-point or "
                "32-bit colour; save it with 8 or 16 bits a channel"
            ) from error
        raise InvalidRequestError(f"image: the data is in none of the formats {', '.join(_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InvalidRequestError(f"image: the file does not decode: {error}") from error


def _open(data: bytes) -> Image.Image:
    """Pillow reads a JPEG's EXIF header as it opens the file, and gives the whole file up if that fails."""
    start = data.find(_EXIF) if data.startswith(_JPEG) else -1
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if start < 0:
            raise
    image = Image.open(io.BytesIO(data.replace(_EXIF, bytes(len(_EXIF)), 1)), formats=["JPEG"])
    length = int.from_bytes(data[start - 2 : start])  # which counts its own two bytes
    image.info["exif"] = data[start : start + length - 2]
    return image


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any that is damaged."""
    image.load()  # which turns a TIFF or a HEIF, and takes its orientation away
    try:
        with warnings.catch_warnings(action="ignore"):
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a damaged header raises whatever its bytes lead to
        turn = None
    return image if turn is None else image.transpose(turn)


def _with_8_bit_samples(image: Image.Image, tiff_tags: Mapping[int, Any]) -> Image.Image:
    """Pillow's `convert` would clip wider samples to 0..255, and it ignores what a TIFF's tags say about them."""
    is_signed = _SIGNED_INTEGERS in tiff_tags.get(SAMPLEFORMAT, ())
    if image.mode == "La":  # premultiplied, which converts to nothing else
        return image.convert("LA")
    if image.mode.startswith("I;16"):
        bits = tiff_tags.get(BITSPERSAMPLE, [16])[0]
        levels = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    elif image.mode == "F":
        levels = _scale_to_8_bits(np.asarray(image))
    elif image.mode == "I":
        levels = _scale_to_8_bits(np.asarray(image).view(np.int32 if is_signed else np.uint32))
    elif image.mode == "L" and is_signed:
        levels = _scale_to_8_bits(np.asarray(image).view(np.int8))
    else:
        return image

    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:  # a PNG names one level as transparent
        levels[np.asarray(image) == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _scale_to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Samples within 0..1 run from black to white. Others have no agreed white, so their own range does."""
    is_finite = np.isfinite(samples)
    if not is_finite.any():
        raise InvalidRequestError("image: none of the TIFF's floating-point samples is a finite number")
    finite = samples[is_finite]
    black = float(finite.min())
    white = float(finite.max())
    if black >= 0 and white <= 1:
        black, white = 0, 1
    elif black == white:
        black, white = 0, 255
    levels = samples.astype(np.float64)
    levels -= black
    levels *= 255 / (white - black)
    return np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)
