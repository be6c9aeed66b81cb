"""Decodes in the test's own process."""

from specdec.config import ClipSettings
from specdec.protocol.media import MediaLimits, MediaRequest
from specdec.video.decoding import decode


def read_clip(vision, data, *, room=10**6, limits=None, **settings):
    return decode(data, MediaRequest(True, ClipSettings(**settings), 10**6, room), vision, limits or MediaLimits())


def read_small_image(vision, data, *, is_low_detail=False, max_pixels=None):
    request = MediaRequest(False, ClipSettings(max_pixels=max_pixels), 0, 10**6, is_low_detail)
    return decode(data, request, vision, MediaLimits())


def read_image(vision, data, *, room=10**6, limits=None):
    return decode(data, MediaRequest(False, ClipSettings(), 0, room), vision, limits or MediaLimits())
