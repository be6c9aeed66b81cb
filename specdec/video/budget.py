"""Fits a clip into its budget of tokens: with smaller frames where the model takes them, and then with fewer.

Fits an image or a frame into its bound on pixels, or else into the model's smallest size.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.errors import InvalidRequestError
from specdec.models.vision.family import VisionFamily
from specdec.protocol.media import EncoderInput, Media, MediaRequest


class Fit(NamedTuple):
    num_frames: int
    num_tokens: int
    resize: Callable[[Tensor], np.ndarray]


def fit_budget(vision: VisionFamily, picture: Tensor, num_frames: int, request: MediaRequest) -> Fit:
    """For at most `num_frames` frames like this picture."""

    def fit(count: int, resize: Callable[[Tensor], np.ndarray]) -> Fit:
        return Fit(count, vision.video_tokens(resize(picture), count), resize)

    def at_usual_size(count: int) -> Fit:
        return fit(count, partial(_bounded_frame, vision, num_frames=count, max_pixels=request.settings.max_pixels))

    budget = request.settings.max_tokens or min(request.context_share, vision.advised_tokens or request.context_share)
    usual = at_usual_size(num_frames)
    if usual.num_tokens <= budget:
        return usual

    frames_budget = budget - vision.closing_tokens
    input_tokens = (usual.num_tokens - vision.closing_tokens) // math.ceil(num_frames / vision.frames_per_input)
    if vision.least_input_tokens:
        input_tokens = max(1, min(input_tokens, vision.least_input_tokens, frames_budget))
    if input_tokens > frames_budget:
        least = input_tokens + vision.closing_tokens
        raise InvalidRequestError(
            f"video: one frame takes {least} tokens, but the clip's budget is {budget}; raise video.max_tokens"
        )
    count = min(num_frames, frames_budget // input_tokens * vision.frames_per_input)
    thinned = at_usual_size(count)
    if thinned.num_tokens <= budget:
        return thinned
    num_inputs = math.ceil(count / vision.frames_per_input)
    return fit(count, partial(vision.shrink_frame, max_tokens=frames_budget // num_inputs))


def fit_image(vision: VisionFamily, picture: Tensor, request: MediaRequest) -> Media:
    usual = vision.cut_image(picture)
    max_pixels = request.settings.max_pixels or math.inf
    if request.is_low_detail:
        max_pixels = min(max_pixels, _least_pixels(vision, usual.encoder_inputs[0].pixels))
    if sum(each.pixels.size for each in usual.encoder_inputs) <= 3 * max_pixels:
        return usual
    if usual.compact_inputs or usual.tile_columns:  # the whole, without its tiles
        return replace(usual, encoder_inputs=usual.compact_inputs or usual.encoder_inputs[-1:], tile_columns=0)
    if vision.least_input_tokens:
        resized = _shrunk(vision, picture, usual.encoder_inputs[0].pixels, int(max_pixels))
    else:
        resized = vision.resize_frame(picture, 1)
    smaller = EncoderInput.of(resized[None], vision.frame_grid(resized), is_video=False)
    return replace(usual, encoder_inputs=[smaller]) if smaller.num_tokens < usual.min_tokens else usual


def _least_pixels(vision: VisionFamily, usual: np.ndarray) -> int:
    """Of a family that takes any size: what its processor would enlarge an image to, or else its smallest frame."""
    if not vision.least_input_tokens:
        return 0
    stated = vision.processor.image_processor.size.shortest_edge  # which counts pixels here
    return stated or vision.least_input_tokens * _token_pixels(vision, usual)


def _bounded_frame(vision: VisionFamily, frame: Tensor, num_frames: int, max_pixels: int | None) -> np.ndarray:
    usual = vision.resize_frame(frame, num_frames)
    if max_pixels and usual.size > 3 * max_pixels and vision.least_input_tokens:
        return _shrunk(vision, frame, usual, max_pixels)
    return usual


def _shrunk(vision: VisionFamily, picture: Tensor, usual: np.ndarray, max_pixels: int) -> np.ndarray:
    return vision.shrink_frame(picture, max(1, max_pixels // _token_pixels(vision, usual)))


def _token_pixels(vision: VisionFamily, resized: np.ndarray) -> int:
    rows, _ = vision.frame_grid(resized)
    return (resized.shape[-2] // rows) ** 2
