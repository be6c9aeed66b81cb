"""Pictures as phones and browsers save them."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from specdec.config import ClipSettings, Limits
from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits, MediaRequest
from specdec.video.decoding import decode
from specdec.video.image import show_image

PICTURE = Image.fromarray(np.repeat(np.repeat([[[250, 0, 0], [0, 0, 250]]], 32, 0), 32, 1).astype(np.uint8))
PIXELS = Limits(max_frame_pixels=1).max_image_pixels


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def exif(*entries, tail=b""):
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4) + tail


def is_turned(shown):
    return shown.shape == (64, 32, 3) and shown[8, 16, 0] > 200 and shown[56, 16, 2] > 200


def test_a_photo_with_a_nonsensical_altitude_is_still_turned():
    gps = struct.pack("<HHHIII", 1, 6, 10, 1, 56, 0) + struct.pack("<ii", -1, 0)
    header = exif((274, 3, 1, 6), (34853, 4, 1, 38), tail=gps)
    assert is_turned(show_image(saved(PICTURE, "JPEG", exif=header), PIXELS))


def test_no_damage_to_a_header_hides_sound_pixels():
    header = exif((274, 3, 1, 6), (282, 5, 1, 50), (296, 3, 1, 2), tail=struct.pack("<II", 72, 1))
    for place in range(6, len(header)):
        for value in 0, 2, 255:
            damaged = header[:place] + bytes([value]) + header[place + 1 :]
            assert show_image(saved(PICTURE, "JPEG", exif=damaged), PIXELS).size == 32 * 64 * 3


def test_a_heic_is_turned_once():
    heif = pillow_heif.from_bytes("RGB", PICTURE.size, PICTURE.tobytes())
    heif.save(file := io.BytesIO(), exif=exif((274, 3, 1, 6)))
    assert is_turned(show_image(file.getvalue(), PIXELS))
    with pytest.raises(InvalidRequestError, match="image: "):
        show_image(file.getvalue()[:-40], PIXELS)


def test_48_megapixels_are_within_the_default_limit_but_not_a_configured_one():
    photo = saved(Image.new("L", (8064, 6048)), "JPEG")
    assert show_image(photo, PIXELS).shape == (6048, 8064, 3)
    with pytest.raises(InvalidRequestError, match="more than the limit of 1000000"):
        show_image(photo, 10**6)


def test_an_animated_webp_is_a_clip(vision_of):
    first, *others = [Image.new("RGB", (48, 32), (level,) * 3) for level in (0, 100, 200)]
    data = saved(first, "WEBP", save_all=True, append_images=others, duration=[500, 1500, 1000], lossless=True)
    request = MediaRequest(True, ClipSettings(max_frames=8), 10**6, 10**6)
    media = decode(data, request, vision_of("smolvlm"), MediaLimits())
    assert (media.timestamps, media.duration) == ([0, 0.5, 2], 3)
    assert [int(each.pixels.mean()) for each in media.encoder_inputs] == [0, 100, 200]
    with pytest.raises(InvalidRequestError, match="damaged or cut off"):
        decode(data[:-9], request, vision_of("smolvlm"), MediaLimits())
