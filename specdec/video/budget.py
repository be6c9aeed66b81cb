"""Fits a clip into its budget of tokens: with smaller frames where the model takes them, and then with fewer."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.errors import InvalidRequestError
from specdec.models.vision.family import VisionFamily
from specdec.protocol.media import MediaRequest


class Fit(NamedTuple):
    num_frames: int
    num_tokens: int
    resize: Callable[[Tensor], np.ndarray]


def fit_budget(vision: VisionFamily, picture: Tensor, num_frames: int, request: MediaRequest) -> Fit:
    """For at most `num_frames` frames like this picture."""

    def fit(count: int, resize: Callable[[Tensor], np.ndarray]) -> Fit:
        return Fit(count, vision.video_tokens(resize(picture), count), resize)

    def at_usual_size(count: int) -> Fit:
        return fit(count, partial(vision.resize_frame, num_frames=count))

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
