"""From a file's bytes to a model's encoder inputs. This is what a decoding process runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from specdec.errors import InvalidRequestError
from specdec.models.vision.adapter import Adapter
from specdec.protocol.media import Media, MediaLimits, MediaRequest
from specdec.video.clip import CannotSkimError, Clip, SkimmedClip
from specdec.video.display import Screen
from specdec.video.image import show_image
from specdec.video.sampling import Timeline
from specdec.video.webp import WebpClip, is_webp


def decode(data: bytes, request: MediaRequest, adapter: Adapter, limits: MediaLimits) -> Media:
    if not data:
        raise InvalidRequestError(f"{request.kind}: the file is empty")
    if not request.is_video:
        with _processing(request):
            image = adapter.cut_image(_channels_first(show_image(data, limits.max_pixels)))
        request.check_tokens(image.min_tokens)
        return image
    if is_webp(data):
        return _decode_clip(WebpClip(data, limits), request, adapter, limits)
    try:
        return _decode_clip(SkimmedClip(data, limits), request, adapter, limits)
    except CannotSkimError:
        pass  # leaving this block frees the frames taken so far
    return _decode_clip(Clip(data, limits), request, adapter, limits)


def _decode_clip(clip: Clip | WebpClip, request: MediaRequest, adapter: Adapter, limits: MediaLimits) -> Media:
    indices = _choose_frames(clip.timeline, request, adapter, limits)
    resized: list[np.ndarray] = []
    for frame in clip.frames(indices):
        if not resized:
            screen = Screen(frame, limits.max_pixels)
        with _processing(request):
            resized.append(adapter.resize_frame(_channels_first(screen.show(frame)), len(indices)))
        request.check_tokens(adapter.video_tokens(resized[0], len(indices)), len(indices))
    timestamps = clip.timeline.times[indices].tolist()
    return Media(True, adapter.video_inputs(resized), timestamps, screen.width, screen.height, clip.timeline.duration)


def _choose_frames(timeline: Timeline, request: MediaRequest, adapter: Adapter, limits: MediaLimits) -> np.ndarray:
    if request.fps is None and request.max_frames is None:
        usual = timeline.at_rate(adapter.default_fps) if adapter.default_fps else _processor_frames(timeline, adapter)
        return timeline.thin(usual, limits.max_frames)
    frames = np.arange(len(timeline.times)) if request.fps is None else timeline.at_rate(request.fps)
    frames = timeline.thin(frames, request.max_frames or len(frames))
    if len(frames) > limits.max_frames:
        raise InvalidRequestError(
            f"video: these settings take {len(frames)} frames, more than the limit of {limits.max_frames}; "
            "lower video.fps or video.max_frames"
        )
    return frames


def _processor_frames(timeline: Timeline, adapter: Adapter) -> np.ndarray:
    """The frames that the model's own processor would take."""
    count = len(timeline.times)
    if not adapter.samples_frames or count <= adapter.frames_per_input:
        return np.arange(count)
    rate = count / timeline.duration
    metadata = VideoMetadata(count, rate, duration=timeline.duration)
    try:
        indices = np.asarray(adapter.processor.video_processor.sample_frames(metadata))
    except ValueError:  # it wants more frames than there are
        return np.arange(count)
    # The processor assumes a steady rate, so its indices stand for moments.
    return timeline.shown_at((indices + 0.5) / rate)


def _channels_first(picture: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(picture).permute(2, 0, 1)


@contextmanager
def _processing(request: MediaRequest) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"{request.kind}: the model cannot take it: {error}") from error
