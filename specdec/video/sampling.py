"""Chooses a clip's frames by the times at which a player shows them."""

from dataclasses import dataclass

import numpy as np

TIME_TOLERANCE = 0.001  # Matroska rounds times to milliseconds


@dataclass(frozen=True, eq=False)
class Timeline:
    times: np.ndarray  # when each frame appears: rising, in seconds from the first
    duration: float

    def between(self, start: float, end: float) -> tuple[int, "Timeline"]:
        """What a player shows from `start` until `end`, as a clip of its own, and its first frame's index here."""
        first = int(np.searchsorted(self.times, start + TIME_TOLERANCE, "right")) - 1 if start else 0
        stop = int(np.searchsorted(self.times, end - TIME_TOLERANCE))
        times = self.times[first : max(stop, first + 1)] - start
        times[0] = 0
        return first, Timeline(times, min(end, self.duration) - start)

    def shown_at(self, moments: np.ndarray) -> np.ndarray:
        """The frames on the screen at these moments, each once."""
        return np.unique(np.searchsorted(self.times, moments, "right") - 1)

    def at_rate(self, fps: float) -> np.ndarray:
        """The frames on the screen at a multiple of 1 / `fps`."""
        borders = np.append(self.times, self.duration) - TIME_TOLERANCE
        ticks_before = np.ceil(borders * fps)
        ticks_before[0] = -1  # the first frame always counts
        return np.flatnonzero(np.diff(ticks_before) > 0)

    def thin(self, frames: np.ndarray, count: int) -> np.ndarray:
        """At most `count` of `frames`, spread evenly in time from the first to the last."""
        if len(frames) <= count:
            return frames
        times = self.times[frames]
        moments = np.linspace(times[0], times[-1], count) + TIME_TOLERANCE
        picks = np.searchsorted(times, moments, "right") - 1
        # A frame that stays up for several moments is picked once, and its neighbours replace the repeats:
        # picks are distinct if the number of frames skipped before each never falls, and leaves enough.
        order = np.arange(count)
        num_skipped = np.maximum.accumulate(picks - order)
        num_skipped = np.minimum(num_skipped, len(frames) - count)
        return frames[order + num_skipped]
