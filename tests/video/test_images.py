"""The model gets a still image as a viewer would show it."""

import io

import numpy as np
import pytest
from PIL import Image

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.image import show_image
from tests.video.clips import (
    frame_number,
    make_frames,
    make_image,
    make_tiff,
)
from tests.video.reading import read_image


def test_images_are_upright_and_opaque():
    pixels, exif = make_frames(1)[0], Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(show_image(make_image(pixels, exif=exif), 10**6), np.rot90(pixels, -1))
    assert show_image(make_image(np.uint8([[[9, 9, 9, 0], [9, 9, 9, 255]]])), 2).tolist() == [[[255] * 3, [9] * 3]]
    assert show_image(make_image(np.uint16([[0x8000]])), 1).tolist() == [[[128] * 3]]


@pytest.mark.parametrize(
    ("samples", "tags", "levels"),
    [
        (np.float32([0.2, 0.4, 0.8]), {}, [51, 102, 204]),
        (np.float32([0.2, 0.4, 0.8]), {"white_is_zero": True}, [204, 153, 51]),
        (np.float32([-300, 100, 1700]), {}, [0, 51, 255]),
        (np.float32([np.nan, -np.inf, 0.2, np.inf]), {}, [0, 0, 51, 255]),
        (np.float32([90, 90]), {}, [90, 90]),
        (np.int32([-(2**31), 2**30, 2**31 - 1]), {}, [0, 191, 255]),
        (np.uint32([0, 2**30, 2**32 - 1]), {}, [0, 64, 255]),
        (np.int16([-1000, 0, 4000]), {}, [0, 51, 255]),
        (np.int8([-128, 0, 127]), {}, [0, 128, 255]),
        (np.uint16([0, 0x4000, 0xFFFF]), {}, [0, 64, 255]),
        (np.uint16([0, 0x4000, 0xFFFF]), {"white_is_zero": True}, [255, 191, 0]),
        (np.uint8([0x80, 0x0F, 0xFF]), {"bits": 12}, [128, 255]),
    ],
)
def test_wide_and_signed_samples_span_black_to_white(samples, tags, levels):
    assert show_image(make_tiff(samples, **tags), 100).tolist() == [[[level] * 3 for level in levels]]


def test_premultiplied_grey_lies_on_white():
    np.testing.assert_allclose(show_image(make_tiff(np.uint8([64, 128]), channels=2), 1), [[[191] * 3]], atol=1)


def test_the_transparent_level_of_a_16_bit_png_is_white():
    assert show_image(make_image(np.uint16([[0x2000, 0x2001]]), transparency=0x2000), 2)[0, :, 0].tolist() == [255, 32]


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "YCbCr", "LAB", "LA", "PA", "RGBA"])
def test_tiffs_of_every_colour_mode(mode):
    image = Image.fromarray(np.uint8([[[0] * 3, [255] * 3]]))
    file = io.BytesIO()
    image.convert(mode).save(file, "TIFF")
    np.testing.assert_allclose(show_image(file.getvalue(), 2), image, atol=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"])
def test_image_formats(vision, kind):
    media = read_image(vision, make_image(make_frames(78)[77], kind=kind))
    assert (media.is_video, media.width, media.height) == (False, 64, 48)
    assert frame_number(media.encoder_inputs[-1].pixels[0]) == 77


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (2, 300), (20_000, 100)])
def test_images_of_odd_sizes(vision_of, family, size):
    media = read_image(vision_of(family), make_image(np.full((size[1], size[0], 3), 200, np.uint8)))
    assert (media.width, media.height) == size
    assert media.min_tokens > 0
    assert media.encoder_inputs[0].pixels.max() == 200


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (b"", {}, "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", {}, "none of the formats JPEG"),
        (make_tiff(np.float32([0, 0.5, 1]), channels=3), {}, "TIFF .* floating-point or 32-bit colour"),
        (make_tiff(np.float32([np.nan])), {}, "floating-point samples is a finite number"),
        (make_image()[:100], {}, "does not decode"),
        (make_image(), {"limits": MediaLimits(max_pixels=100)}, "3072 pixels, more than the limit of 100"),
        (make_image(), {"room": 11}, "12 tokens, but the context has room for 11"),
        (make_image(width=300, height=1), {}, "aspect ratio"),
    ],
    ids=["empty", "other format", "float colour", "no numbers", "cut off", "pixels", "tokens", "thin"],
)
def test_unusable_images_are_refused_by_cause(vision_of, data, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_image(vision_of("qwen2_5_vl"), data, **settings)
