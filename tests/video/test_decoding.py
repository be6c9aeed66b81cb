"""The model gets what a player would show, when it would show it."""

import io
import socket
import sys
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.clip import Clip, SkimmedClip
from specdec.video.display import Screen
from specdec.video.frames import FrameDecoder
from specdec.video.sampling import Timeline
from tests.video.clips import (
    ALPHA_FORMATS,
    FORMATS,
    frame_number,
    make_audio,
    make_clip,
    make_frames,
    make_image,
)
from tests.video.reading import read_clip


def numbers(media):
    return [frame_number(frame) for encoder_input in media.encoder_inputs for frame in encoder_input.pixels][
        : len(media.timestamps)
    ]


def pictures(data):
    clip = Clip(data, MediaLimits())
    frames = list(clip.frames(np.arange(len(clip.timeline.times))))
    screen = Screen(frames[0], 10**6)
    return np.stack([screen.show(frame) for frame in frames])


def first_picture(data):
    return pictures(data)[0]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_moments(vision, kind):
    options = {"live": "1"} if kind == "webm" else None
    data = make_clip(100, fps=10, height=64, kind=kind, options=options)
    if kind == "webm":
        with av.open(io.BytesIO(data)) as container:
            assert not container.duration and not container.streams.video[0].frames
    media = read_clip(vision, data, fps=1 / 2.3)
    assert numbers(media) == [0, 23, 46, 69, 92]
    assert media.timestamps == pytest.approx([0, 2.3, 4.6, 6.9, 9.2], abs=0.1)
    assert (media.width, media.height, media.duration) == (64, 64, pytest.approx(10, abs=0.1))


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm", "av1", "ts"])
def test_skimming_skips_packets_and_changes_no_pixel(kind, monkeypatch):
    data, indices, packets = make_clip(120, fps=10, height=64, kind=kind), np.array([11, 12, 47, 70]), []
    expected = [frame.picture.to_ndarray() for frame in Clip(data, MediaLimits()).frames(indices)]
    decode_packet = FrameDecoder.decode
    monkeypatch.setattr(FrameDecoder, "decode", lambda *call: packets.append(call) or decode_packet(*call))
    skimmed = [frame.picture.to_ndarray() for frame in SkimmedClip(data, MediaLimits()).frames(indices)]
    np.testing.assert_array_equal(skimmed, expected)
    assert len(indices) <= len(packets) < 90


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize("size", [(16, 16), (33, 17), (31, 639)])
def test_short_and_odd_clips_use_what_exists(vision_of, family, count, size):
    data = make_clip(count, width=size[0], height=size[1])
    for settings in ({"max_frames": 16}, {"fps": 100.0, "max_frames": 16}):
        media = read_clip(vision_of(family), data, **settings)
        assert (media.timestamps, (media.width, media.height)) == ([index / 4 for index in range(count)], size)
    assert read_clip(vision_of(family), data).timestamps[0] == 0


@pytest.mark.parametrize(("count", "fps"), [(1, 4), (20, 4), (61, 30), (200, 5), (250, Fraction(30000, 1001))])
def test_without_settings_the_processor_chooses(vision, count, fps):
    metadata = VideoMetadata(count, float(fps), duration=float(count / fps))
    expected = vision.processor.video_processor.sample_frames(metadata).tolist()
    assert numbers(read_clip(vision, make_clip(count, fps=fps))) == expected


@pytest.mark.parametrize("family", ["llava_onevision", "qwen2_5_vl"])
def test_processors_that_do_not_sample_take_every_frame_up_to_the_limit(vision_of, family):
    assert numbers(read_clip(vision_of(family), make_clip(9))) == list(range(9))
    assert numbers(read_clip(vision_of(family), make_clip(9), limits=MediaLimits(max_frames=3))) == [0, 4, 8]


def test_frames_are_taken_at_fps_and_then_thinned(vision):
    data = make_clip(91, fps=30, kind="mkv")
    assert numbers(read_clip(vision, data, fps=3)) == list(range(0, 91, 10))
    assert numbers(read_clip(vision, data, fps=3, max_frames=4)) == [0, 30, 60, 90]
    assert numbers(read_clip(vision, data, max_frames=3)) == [0, 45, 90]
    assert numbers(read_clip(vision, data, fps=1e-6)) == numbers(read_clip(vision, data, max_frames=1)) == [0]
    assert len(read_clip(vision, data, fps=1000).encoder_inputs) == 91


@given(st.lists(st.floats(1e-4, 100), min_size=1, max_size=40), st.integers(1, 50))
def test_thinning_gives_exactly_as_many_distinct_frames_as_it_can(lengths, count):
    timeline = Timeline(np.cumsum(lengths) - lengths[0], sum(lengths) + 1)
    frames = timeline.thin(np.arange(len(lengths)), count)
    assert len(frames) == min(count, len(lengths))
    assert (np.diff(frames) > 0).all()


@pytest.mark.parametrize("kind", ["mp4", "webm", "ts"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_variable_rate_and_a_late_start(vision, kind, offset):
    times = offset + np.array([0, 0.1, 0.2, 0.3, 0.9, 1.5, 4, 4.1, 5, 5.1])
    media = read_clip(vision, make_clip(10, fps=10, times=times, kind=kind), fps=1)
    assert numbers(media) == [0, 4, 5, 6, 8]
    assert media.timestamps == pytest.approx([0, 0.9, 1.5, 4, 5])


def test_frames_that_an_edit_list_hides_stay_hidden(vision):
    media = read_clip(vision, make_clip(20, fps=10, times=np.arange(-5, 15) / 10), fps=2)
    assert (numbers(media), media.timestamps) == ([5, 10, 15], [0, 0.5, 1])


def test_joined_streams_play_in_turn_at_the_first_size(vision):
    parts = make_frames(24)[:12], make_frames(24, 128, 96)[12:]
    media = read_clip(vision, b"".join(make_clip(part, kind="ts") for part in parts), fps=1)
    assert (numbers(media), media.width, media.height) == ([0, 4, 8, 12, 16, 20], 64, 48)


@pytest.mark.parametrize(
    ("width", "height", "pixel_aspect", "rows", "columns"),
    [
        (48, 64, 1, (0, 48), (14, 50)),
        (128, 32, 1, (16, 32), (0, 64)),
        (32, 24, 1, (0, 48), (0, 64)),
        (32, 48, 2, (0, 48), (0, 64)),
        (64, 48, 2, (12, 36), (0, 64)),
    ],
    ids=["portrait", "wider", "smaller", "same shape in wide pixels", "same size in wide pixels"],
)
def test_frames_of_another_shape_are_letterboxed(width, height, pixel_aspect, rows, columns):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)

    before = make_clip(np.full((12, 48, 64, 3), 200, np.uint8), kind="ts")
    after = make_clip(np.full((12, height, width, 3), 200, np.uint8), kind="ts", setup=setup)
    expected = np.full((24, 48, 64, 3), 200)
    expected[12:] = 0
    expected[12:, slice(*rows), slice(*columns)] = 200
    np.testing.assert_allclose(pictures(before + after), expected, atol=4)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rotation_and_mirroring(degrees, is_mirrored):
    turned = first_picture(make_clip(1, setup=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)))
    expected = np.rot90(first_picture(make_clip(1)), degrees // 90)
    np.testing.assert_array_equal(turned, expected[:, ::-1] if is_mirrored else expected)


def test_pixels_are_made_square_before_turning(vision):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    media = read_clip(vision, make_clip(1, setup=setup))
    assert (media.width, media.height) == (48, 128)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
@pytest.mark.parametrize("matrix", [1, 6], ids=["bt709", "bt601"])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
def test_colour_matrix_and_range(kind, matrix, levels):
    def setup(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, levels

    colour = np.full((1, 48, 64, 3), (220, 40, 20))
    assert np.abs(first_picture(make_clip(colour.astype(np.uint8), kind=kind, setup=setup)) - colour).max() <= 4


def test_hdr_is_mapped_to_the_ordinary_range():
    def setup(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9

    # On the PQ curve a quarter is 5 nits, nearly black, and three quarters are 1,000.
    frames = np.repeat(np.uint8([64, 191]), 24)[None, :, None, None] * np.ones((1, 1, 64, 3), np.uint8)
    picture = first_picture(make_clip(frames, setup=setup))
    assert picture[0].max() < 60
    assert picture[-1].min() > 200


def test_transparent_frames_lie_on_white():
    pixels = np.zeros((16, 16, 4), np.uint8)
    pixels[8:] = 255, 0, 0, 255
    picture = first_picture(make_image(pixels, kind="GIF"))
    assert (picture[0, 0].tolist(), picture[-1, 0].tolist()) == ([255, 255, 255], [255, 0, 0])


@pytest.mark.parametrize("kind", ALPHA_FORMATS)
def test_a_clip_with_alpha_lies_on_white(vision, kind):
    frames = np.zeros((30, 48, 64, 4), np.uint8)
    frames[..., 0] = 255
    frames[:, :, 16:32, 3] = 128
    frames[:, :, 32:48, 3] = 255
    frames[20:, :, 48:, 3] = 255
    data = make_clip(frames, kind=kind)
    white, pink, red = (255, 255, 255), (255, 127, 127), (255, 0, 0)
    expected = [[white, pink, red, white], [white, pink, red, red]]
    np.testing.assert_allclose(pictures(data)[[0, -1], 24, 8::16], expected, atol=5)
    last = read_clip(vision, data, max_frames=2).encoder_inputs[-1].pixels[0]
    np.testing.assert_allclose(last[:, 0, [0, -1]].T, [white, red], atol=5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (np.random.default_rng(0).bytes(50_000), "none of the formats MP4"),
        (make_audio(), "no video stream"),
        (make_audio("adts"), "none of the formats"),
        (make_image(), "none of the formats"),
        (make_clip(40)[:3000], "damaged"),
    ],
    ids=["empty", "random", "audio", "bare audio", "image", "cut before its index"],
)
def test_unusable_files_are_refused_by_cause(vision, data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read_clip(vision, data)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm", "ts", "gif", "avi"])
def test_a_cut_off_file_gives_the_frames_that_decode(vision, kind):
    data = make_clip(100, fps=10, kind=kind, options={"movflags": "frag_keyframe"} if kind == "mp4" else None)
    media = read_clip(vision, data[: len(data) // 2], fps=1)
    assert 3 < media.duration < 7
    assert numbers(media)[:4] == [0, 10, 20, 30]


def test_an_index_of_frames_that_do_not_decode_is_not_believed(vision):
    data = make_clip(96, fps=12)
    middle, index_start = len(data) // 2, data.rindex(b"moov") - 4
    media = read_clip(vision, data[:middle] + bytes(index_start - middle) + data[index_start:], max_frames=4)
    assert len(media.encoder_inputs) == 4
    assert 3 < media.duration < 5


@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts", "gif", "avi"])
def test_damage_anywhere_gives_frames_or_a_refusal(vision, kind):
    intact, random, num_read = np.frombuffer(make_clip(30, kind=kind), np.uint8), np.random.default_rng(0), 0
    for _ in range(25):
        data = intact.copy()
        data[random.integers(0, len(data), 20)] = random.integers(0, 256, 20)
        try:
            media = read_clip(vision, data.tobytes(), max_frames=4)
        except InvalidRequestError:
            continue
        assert len(media.encoder_inputs) == len(media.timestamps) > 0
        num_read += 1
    assert num_read > 0


def test_playlists_and_urls_open_nothing(vision, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.ts").write_bytes(make_clip(kind="ts"))
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        for target in (f"http://127.0.0.1:{mock.getsockname()[1]}/a.ts", f"file://{tmp_path}/secret.ts", "secret.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for text in (target, hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                with pytest.raises(InvalidRequestError, match="none of the formats"):
                    read_clip(vision, text.encode())
        with pytest.raises(BlockingIOError):
            mock.accept()


@pytest.mark.parametrize("kind", ["mp4", "avi"], ids=["skimmed", "fully decoded"])
def test_memory_follows_the_frames_taken(vision, monkeypatch, kind):
    def peak(seconds):
        data, frames, alive = make_clip(seconds, fps=1, kind=kind), [], []

        def watch(*call):
            frames.extend(decoded := decode_packet(*call))
            frames[:] = [frame for frame in frames if sys.getrefcount(frame) > 3]
            alive.append(len(frames))
            return decoded

        monkeypatch.setattr(FrameDecoder, "decode", watch)
        tracemalloc.start()
        assert len(read_clip(vision, data, max_frames=8).encoder_inputs) == 8
        traced = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return traced + max(alive) * 64 * 48 * 3  # FFmpeg's buffers are not traced

    decode_packet = FrameDecoder.decode
    assert peak(600) < 2 * peak(60)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limits": MediaLimits(max_pixels=3071)}, "64x48 is 3072 pixels, more than the limit of 3071"),
        ({"limits": MediaLimits(max_seconds=1.5)}, "lasts 2 seconds, more than the limit of 1.5"),
        ({"limits": MediaLimits(max_frames=7), "fps": 4}, "take 8 frames, more than the limit of 7"),
        ({"room": 127, "fps": 4}, "8 frames take 128 tokens, but the context has room for 127"),
    ],
)
def test_limits_are_named_with_their_numbers(vision, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_clip(vision, make_clip(8), **settings)


def test_a_clip_exactly_at_the_limits_is_read(vision_of, family):
    tokens = read_clip(vision_of(family), make_clip(7), fps=4).min_tokens
    limits = MediaLimits(max_pixels=3072, max_seconds=1.75, max_frames=7)
    assert len(read_clip(vision_of(family), make_clip(7), fps=4, room=tokens, limits=limits).timestamps) == 7
    with pytest.raises(InvalidRequestError, match=f"{tokens} tokens"):
        read_clip(vision_of(family), make_clip(7), fps=4, room=tokens - 1)


def test_a_frame_far_past_the_limit_is_named(vision):
    data = make_clip(np.zeros((1, 1200, 1600, 3), np.uint8))
    with pytest.raises(InvalidRequestError, match="1600x1200"):
        read_clip(vision, data, limits=MediaLimits(max_pixels=100))


def test_digests_tell_frames_apart(vision_of, family):
    def digests(count, seed):
        media = read_clip(vision_of(family), make_clip(make_frames(4, seed=seed)[:count], kind="lossless"), fps=4)
        return [encoder_input.digest for encoder_input in media.encoder_inputs]

    assert digests(4, 0) == digests(4, 0)
    assert not set(digests(4, 0)) & set(digests(4, 1))
    # Only LLaVA marks a clip's last frame.
    assert (digests(2, 0)[-1] in digests(4, 0)) == (family != "llava_onevision")
