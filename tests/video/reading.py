"""Decodes in the test's own process."""

from specdec.protocol.media import MediaLimits, MediaRequest
from specdec.video.decoding import decode


def read_clip(adapter, data, *, fps=None, max_frames=None, max_tokens=10**6, limits=None):
    return decode(data, MediaRequest(True, fps, max_frames, max_tokens), adapter, limits or MediaLimits())


def read_image(adapter, data, *, max_tokens=10**6, limits=None):
    return decode(data, MediaRequest(False, None, None, max_tokens), adapter, limits or MediaLimits())
