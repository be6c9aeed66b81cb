"""Fits a clip into its budget of tokens: with smaller frames where the model takes them, and then with fewer."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.errors import InvalidRequestError
from specdec.models.vision.adapter import Adapter
from specdec.protocol.media import MediaRequest


class Fit(NamedTuple):
    num_frames: int
    num_tokens: int
    resize: Callable[[Tensor], np.ndarray]


def fit_budget(adapter: Adapter, picture: Tensor, num_frames: int, request: MediaRequest) -> Fit:
    """For at most `num_frames` frames like this picture."""

    def fit(count: int, resize: Callable[[Tensor], np.ndarray]) -> Fit:
        return Fit(count, adapter.video_tokens(resize(picture), count), resize)

    def at_usual_size(count: int) -> Fit:
        return fit(count, partial(adapter.resize_frame, num_frames=count))

    budget = request.settings.max_tokens or min(request.context_share, adapter.advised_tokens or request.context_share)
    usual = at_usual_size(num_frames)
    if usual.num_tokens <= budget:
        return usual

    frames_budget = budget - adapter.closing_tokens
    input_tokens = (usual.num_tokens - adapter.closing_tokens) // math.ceil(num_frames / adapter.frames_per_input)
    if adapter.least_input_tokens:
        input_tokens = max(1, min(input_tokens, adapter.least_input_tokens, frames_budget))
    if input_tokens > frames_budget:
        least = input_tokens + adapter.closing_tokens
        raise InvalidRequestError(
            f"video: one frame takes {least} tokens, but the clip's budget is {budget}; raise video.max_tokens"
        )
    count = min(num_frames, frames_budget // input_tokens * adapter.frames_per_input)
    thinned = at_usual_size(count)
    if thinned.num_tokens <= budget:
        return thinned
    num_inputs = math.ceil(count / adapter.frames_per_input)
    return fit(count, partial(adapter.shrink_frame, max_tokens=frames_budget // num_inputs))
