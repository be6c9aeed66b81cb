"""`detail: low`, `max_pixels`, and a clip that is a list of pictures."""

import io

import pytest
import torch
from PIL import Image

from tests.video import oracle
from tests.video.clips import make_clip, make_image
from tests.video.reading import read_clip, read_image, read_small_image
from tests.video.test_families import build, chat, tower_of

IMAGE = make_image(width=301, height=200)
LOW_TOKENS = {"smolvlm": 16, "llava_onevision": 26, "gemma3": 25, "gemma4": 60, "qwen2_5_vl": 2, "mistral3": 54}


@pytest.mark.parametrize(("name", "num_tokens"), LOW_TOKENS.items())
def test_low_detail_is_the_models_smallest_size(video_model, vision_of, name, num_tokens):
    vision = vision_of(name)
    low = read_small_image(vision, IMAGE, is_low_detail=True)
    [(_, encoder_input)] = build(video_model(name), chat("image"), [low]).encoder_inputs
    assert len(tower_of(video_model(name)).encode(encoder_input)) == num_tokens
    unbounded, usual = read_small_image(vision, IMAGE, max_pixels=10**7), read_image(vision, IMAGE)
    assert [each.digest for each in unbounded.encoder_inputs] == [each.digest for each in usual.encoder_inputs]


@pytest.mark.parametrize("max_pixels", [40 * 256, 7 * 256])
def test_qwens_bound_is_its_processors(vision_of, max_pixels):
    vision = vision_of("qwen2_5_vl")
    [ours] = read_small_image(vision, IMAGE, max_pixels=max_pixels).encoder_inputs
    size = {"shortest_edge": 256, "longest_edge": max_pixels}
    expected = vision.processor.image_processor([oracle.raw_image(IMAGE)], size=size, return_tensors="pt").pixel_values
    patches = vision.processor.video_processor.patchify(vision.normalize(ours, "cpu")[None], 8, 2, 2)[0]
    assert torch.equal(patches.flatten(), expected.flatten())


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mistral3"])
@pytest.mark.parametrize("max_pixels", [256, 1500])
def test_frames_and_images_keep_to_the_bound(vision_of, name, max_pixels):
    clip = read_clip(vision_of(name), make_clip(2), max_pixels=max_pixels)
    image = read_small_image(vision_of(name), IMAGE, max_pixels=max_pixels)
    for each in clip.encoder_inputs + image.encoder_inputs:
        assert max_pixels / 4 < each.pixels[0, 0].size <= max_pixels


def test_a_clips_frames_as_pictures_are_that_clip(vision_of, family):
    data = make_clip(5, fps=4)
    pictures = []
    for frame in oracle.raw_clip(data).frames:
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
        pictures.append(file.getvalue())
    ours, expected = (read_clip(vision_of(family), each, fps=4) for each in (pictures, data))
    assert (ours.timestamps, ours.duration) == (expected.timestamps, expected.duration)
    assert [each.digest for each in ours.encoder_inputs] == [each.digest for each in expected.encoder_inputs]
