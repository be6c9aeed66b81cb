"""Whether this machine's FFmpeg reads the clips that users send."""

import io
from collections.abc import Iterator

import av
import numpy as np

from specdec.doctor.checks import Check
from specdec.protocol.media import MediaLimits
from specdec.video.clip import Clip
from specdec.video.display import Screen

_CODECS = ("h264", "hevc", "vp9", "av1")
_GREYS = (40, 120, 200)
_TOLERANCE = 4


def check_video() -> Iterator[Check]:
    missing = [codec for codec in _CODECS if codec not in av.codecs_available]
    yield Check(f"decoders for {', '.join(_CODECS)}", not missing, f"missing: {', '.join(missing) or 'none'}")

    limits = MediaLimits()
    clip = Clip(_grey_clip(), limits)
    frames = list(clip.frames(np.arange(len(_GREYS))))
    greys = [round(Screen(frame, limits.max_pixels).show(frame).mean()) for frame in frames]
    yield Check("a clip reads back", np.allclose(greys, _GREYS, atol=_TOLERANCE), f"greys {greys} for {list(_GREYS)}")


def _grey_clip() -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=1, width=64, height=48)
        for grey in _GREYS:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), grey, np.uint8))))
        container.mux(stream.encode())
    return file.getvalue()
