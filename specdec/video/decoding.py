"""From a file's bytes to a model's encoder inputs. This is what a decoding process runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from specdec.config import ClipSettings
from specdec.errors import InvalidRequestError
from specdec.models.vision.family import VisionFamily
from specdec.protocol.media import EncoderInput, Media, MediaLimits, MediaRequest
from specdec.video.budget import fit_budget, fit_image
from specdec.video.clip import CannotSkimError, Clip, SkimmedClip
from specdec.video.display import Screen
from specdec.video.image import show_image
from specdec.video.pictures import USUAL_FPS, PictureClip
from specdec.video.sampling import Timeline
from specdec.video.webp import WebpClip, is_webp

AnyClip = Clip | WebpClip | PictureClip
OnInput = Callable[[EncoderInput], None]


def decode(
    data: bytes | list[bytes],
    request: MediaRequest,
    vision: VisionFamily,
    limits: MediaLimits,
    on_input: OnInput | None = None,
) -> Media:
    """`on_input` gets a clip's encoder inputs as they are made, but for the last. Some may go unused."""
    if isinstance(data, list):
        # Its `fps` is the rate that the pictures were taken at, so sampling at that rate takes them all.
        fps = request.settings.fps or USUAL_FPS
        request = replace(request, settings=request.settings.model_copy(update={"fps": fps}))
        return _decode_clip(PictureClip(data, fps, limits), request, vision, limits, on_input)
    if not data:
        raise InvalidRequestError(f"{request.kind}: the file is empty")
    if not request.is_video:
        with _processing(request):
            image = fit_image(vision, _channels_first(show_image(data, limits.max_pixels)), request)
        request.check_tokens(image.min_tokens)
        return image
    if is_webp(data):
        return _decode_clip(WebpClip(data, limits), request, vision, limits, on_input)
    try:
        return _decode_clip(SkimmedClip(data, limits), request, vision, limits, on_input)
    except CannotSkimError:
        pass  # leaving this block frees the frames taken so far
    return _decode_clip(Clip(data, limits), request, vision, limits, on_input)


def _decode_clip(
    clip: AnyClip, request: MediaRequest, vision: VisionFamily, limits: MediaLimits, on_input: OnInput | None
) -> Media:
    settings = request.settings
    offset, timeline = _excerpt(clip.timeline, settings)
    indices = _choose_frames(timeline, settings, vision, limits)
    pictures = _pictures(clip, offset + indices, limits)
    first_picture = next(pictures)
    with _processing(request):
        fit = fit_budget(vision, first_picture, len(indices), request)
    request.check_tokens(fit.num_tokens, fit.num_frames)
    if fit.num_frames < len(indices):
        indices = timeline.thin(indices, fit.num_frames)
        pictures = _pictures(clip, offset + indices, limits)
    else:
        pictures = chain([first_picture], pictures)

    encoder_inputs = []
    kept: list[np.ndarray] = []  # since the last encoder input
    timestamps = []
    skipped_timestamps = []
    for picture, timestamp in zip(pictures, clip.timeline.times[offset + indices].tolist(), strict=True):
        with _processing(request):
            resized = fit.resize(picture)
        if settings.skip_static and kept and _difference(resized, kept[-1]) < settings.skip_static:
            skipped_timestamps.append(timestamp)
            continue
        if len(kept) == vision.frames_per_input:
            encoder_inputs.append(vision.video_input(kept, is_last=False))
            kept = []
            if on_input:
                on_input(encoder_inputs[-1])
        kept.append(resized)
        timestamps.append(timestamp)
    encoder_inputs.append(vision.video_input(kept, is_last=True))
    _, height, width = first_picture.shape
    return Media(True, encoder_inputs, timestamps, width, height, timeline.duration, skipped_timestamps)


def _excerpt(timeline: Timeline, settings: ClipSettings) -> tuple[int, Timeline]:
    start = settings.start or 0
    if start and start >= timeline.duration:
        raise InvalidRequestError(f"video: start is {start:g}, but the clip lasts only {timeline.duration:g} seconds")
    return timeline.between(start, settings.end or math.inf)


def _pictures(clip: AnyClip, indices: np.ndarray, limits: MediaLimits) -> Iterator[torch.Tensor]:
    screen = None
    for frame in clip.frames(indices):
        screen = screen or Screen(frame, limits.max_pixels)
        yield _channels_first(screen.show(frame))


def _difference(frame: np.ndarray, other: np.ndarray) -> float:
    """From 0 for the same picture to 1 for black and white. The sum is of integers, so it is the same everywhere."""
    distances = np.maximum(frame, other) - np.minimum(frame, other)
    return int(distances.sum(dtype=np.int64)) / (255 * distances.size)


def _choose_frames(timeline: Timeline, settings: ClipSettings, vision: VisionFamily, limits: MediaLimits) -> np.ndarray:
    if settings.fps is None and settings.max_frames is None:
        usual = timeline.at_rate(vision.default_fps) if vision.default_fps else _processor_frames(timeline, vision)
        return timeline.thin(usual, limits.max_frames)
    frames = np.arange(len(timeline.times)) if settings.fps is None else timeline.at_rate(settings.fps)
    frames = timeline.thin(frames, settings.max_frames or len(frames))
    if len(frames) > limits.max_frames:
        raise InvalidRequestError(
            f"video: these settings take {len(frames)} frames, more than the limit of {limits.max_frames}; "
            "lower video.fps or video.max_frames"
        )
    return frames


def _processor_frames(timeline: Timeline, vision: VisionFamily) -> np.ndarray:
    """The frames that the model's own processor would take."""
    count = len(timeline.times)
    if not vision.samples_frames or count <= vision.frames_per_input:
        return np.arange(count)
    rate = count / timeline.duration
    metadata = VideoMetadata(count, rate, duration=timeline.duration)
    try:
        indices = np.asarray(vision.processor.video_processor.sample_frames(metadata))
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
