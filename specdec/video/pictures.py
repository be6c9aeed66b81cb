"""A list of pictures as a clip."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from av import VideoFrame

from specdec.errors import InvalidRequestError
from specdec.protocol.media import MediaLimits
from specdec.video.frames import Frame
from specdec.video.image import show_image
from specdec.video.sampling import Timeline

USUAL_FPS = 2  # that Qwen's clients assume


class PictureClip:
    def __init__(self, files: list[bytes], fps: float, limits: MediaLimits) -> None:
        self._files = files
        self._max_pixels = limits.max_pixels
        self.timeline = Timeline(np.arange(len(files)) / fps, len(files) / fps)
        if self.timeline.duration > limits.max_seconds:
            raise InvalidRequestError(f"video: it lasts more than the limit of {limits.max_seconds:g} seconds")

    def frames(self, indices: np.ndarray) -> Iterator[Frame]:
        for index in indices.tolist():
            try:
                pixels = show_image(self._files[index], self._max_pixels)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"video: frame {index}: {str(error).removeprefix('image: ')}") from error
            yield Frame(VideoFrame.from_ndarray(pixels, "rgb24"), Fraction(1), None)
