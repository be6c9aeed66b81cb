"""An animated WebP as a clip. FFmpeg cannot decode one, so Pillow does."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
from av import VideoFrame
from PIL import Image

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.frames import Frame, check_size
from specdec.video.sampling import Timeline

# As browsers show a frame that claims to take next to no time.
_SHORTEST_MILLISECONDS = 10
_USUAL_MILLISECONDS = 100


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data[8:12] == b"WEBP"


class WebpClip:
    def __init__(self, data: bytes, limits: MediaLimits) -> None:
        self._data = data
        borders = [0]
        with self._open() as image:
            check_size("video", *image.size, limits.max_pixels)
            for index in range(getattr(image, "n_frames", 1)):
                image.seek(index)
                image.load()
                duration = image.info.get("duration", 0)
                borders.append(borders[-1] + (duration if duration > _SHORTEST_MILLISECONDS else _USUAL_MILLISECONDS))
                if borders[-1] / 1000 > limits.max_seconds:
                    raise InvalidRequestError(f"video: it lasts more than the limit of {limits.max_seconds:g} seconds")
        self.timeline = Timeline(np.array(borders[:-1]) / 1000, borders[-1] / 1000)

    def frames(self, indices: np.ndarray) -> Iterator[Frame]:
        with self._open() as image:
            for index in sorted(set(indices.tolist())):
                image.seek(index)
                yield Frame(VideoFrame.from_ndarray(np.array(image.convert("RGBA")), "rgba"), Fraction(1), None)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=["WEBP"]) as image:
                yield image
        except (OSError, EOFError, ValueError, Image.DecompressionBombError) as error:
            raise InvalidRequestError(f"video: the WebP is damaged or cut off: {error}") from error
