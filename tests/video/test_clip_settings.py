"""A clip's budget of tokens, its start and end, and its static frames."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_vl.video_processing_qwen2_vl import smart_resize

from specdec.api.protobuf import decode_request, encode_request
from specdec.api.request import make_request
from specdec.config import ClipSettings
from specdec.errors import InvalidRequestError
from specdec.models.vision.families import load_family
from tests.video.clips import make_clip, make_frames
from tests.video.reading import read_clip
from tests.video.test_decoding import numbers

CLIP = make_clip(16)  # of four seconds


def digests(media):
    return [encoder_input.digest for encoder_input in media.encoder_inputs]


def test_a_clip_keeps_to_any_budget_and_uses_much_of_it(vision_of, any_family):
    vision = vision_of(any_family)
    whole = read_clip(vision, CLIP, fps=4)
    assert digests(read_clip(vision, CLIP, fps=4, max_tokens=whole.min_tokens)) == digests(whole)
    least = read_clip(vision, CLIP, max_frames=1).min_tokens
    for budget in np.linspace(least, whole.min_tokens - 1, 6, dtype=int).tolist():
        media = read_clip(vision, CLIP, fps=4, max_tokens=budget)
        assert budget / 2 <= media.min_tokens <= budget
        assert [number / 4 for number in numbers(media)] == media.timestamps
        assert len(media.timestamps) == 1 or (media.timestamps[0], media.timestamps[-1]) == (0, 3.75)


def test_a_budget_below_one_frame_is_named(vision):
    with pytest.raises(InvalidRequestError, match="one frame takes 16 tokens, but the clip's budget is 15"):
        read_clip(vision, CLIP, max_tokens=15)


@pytest.fixture(scope="module")
def qwen(video_model):
    """Its processor caps nothing, like the published ones."""
    vision = load_family(video_model("qwen2_5_vl"))
    vision.processor.video_processor.size.longest_edge = 10**8
    vision.processor.video_processor.cap_pixels_per_frame = False
    return vision


def test_qwens_frames_shrink_before_any_is_left_out(qwen):
    clip = make_clip(8, width=640, height=360)
    side = 640 // qwen.frame_grid(np.empty((3, 640, 640)))[0]
    media = read_clip(qwen, clip, max_tokens=4 * 200)
    assert len(media.timestamps) == 8
    assert media.encoder_inputs[0].pixels.shape[2:] == smart_resize(360, 640, side, 1, 200 * side**2)
    thinned = read_clip(qwen, clip, max_tokens=300)
    assert (len(thinned.timestamps), 256 <= thinned.min_tokens <= 300) == (4, True)


def test_by_default_qwen_keeps_to_its_makers_advice(qwen):
    media = read_clip(qwen, make_clip(8, width=1920, height=1080))
    assert (len(media.timestamps), 23_000 < media.min_tokens <= 24_576) == (8, True)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(1, 300))
def test_a_frame_of_any_shape_shrinks_to_its_share(qwen, height, width, max_tokens):
    rows, columns = qwen.frame_grid(qwen.shrink_frame(torch.zeros(3, height, width, dtype=torch.uint8), max_tokens))
    assert 1 <= rows * columns <= max_tokens


@pytest.mark.parametrize(
    ("excerpt", "expected"),
    [
        ({"start": 1, "end": 2}, [4, 5, 6, 7]),
        ({"start": 1.1, "end": 1.6}, [4, 5, 6]),
        ({"start": 1.1, "end": 1.1001}, [4]),
        ({"start": 3.5, "end": 99}, [14, 15]),
        ({"end": 0.5}, [0, 1]),
        ({"start": 0.5, "fps": 1}, [2, 6, 10, 14]),
        ({"start": 1, "end": 3, "max_frames": 2}, [4, 11]),
    ],
)
@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_an_excerpt_is_what_a_player_shows_meanwhile(vision, excerpt, expected, kind):
    media = read_clip(vision, make_clip(16, kind=kind), **{"max_frames": 99} | excerpt)
    assert (numbers(media), media.timestamps) == (expected, [number / 4 for number in expected])


def test_an_excerpt_has_the_positions_of_a_clip_of_its_own(qwen):
    def positions(media):
        return qwen.positions(media.min_tokens, [(media, [(0, media.encoder_inputs[0])])])

    excerpt = read_clip(qwen, CLIP, start=2)
    np.testing.assert_array_equal(positions(excerpt), positions(read_clip(qwen, make_clip(8))))


def test_a_start_past_the_end_is_named(vision):
    with pytest.raises(InvalidRequestError, match="start is 4, but the clip lasts only 4 seconds"):
        read_clip(vision, CLIP, start=4)


def test_static_frames_are_skipped(vision_of, family):
    clip = make_clip(make_frames(3)[[0, 0, 0, 1, 1, 2, 2, 0]])
    media = read_clip(vision_of(family), clip, fps=4, skip_static=0.03)
    assert (numbers(media), media.timestamps) == ([0, 1, 2, 0], [0, 0.75, 1.25, 1.75])
    assert media.skipped_timestamps == [0.25, 0.5, 1, 1.5]
    assert len(read_clip(vision_of(family), clip, fps=4, skip_static=0).timestamps) == 8
    assert read_clip(vision_of(family), clip, fps=4, skip_static=1).timestamps == [0]


def test_a_slow_change_adds_up(vision):
    fade = np.broadcast_to(np.arange(0, 200, 20, np.uint8)[:, None, None, None], (10, 48, 64, 3)).copy()
    assert read_clip(vision, make_clip(fade, fps=1), fps=1, skip_static=0.2).timestamps == [0, 3, 6, 9]


def test_every_setting_travels_over_grpc():
    fields = {"fps": 2, "max_frames": 3, "max_tokens": 400, "start": 0, "end": 5.5, "skip_static": 0.25}
    fields["max_pixels"] = 4096
    assert fields.keys() == ClipSettings.model_fields.keys()
    request = make_request(
        [{"role": "user", "content": [{"type": "video", "video": CLIP, **fields}]}], {"video": fields}
    )
    received = decode_request(encode_request(request).SerializeToString())
    assert received.video.given() == received.media[0].given() == fields
