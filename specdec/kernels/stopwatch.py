"""Times a device's work without waiting for it."""

import time

import torch


class Stopwatch:
    """For a device that has done its work when a call returns. It starts as it is made."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def has_ended(self) -> bool:
        return True

    def seconds(self) -> float:
        return self._stopped - self._started


class GpuStopwatch(Stopwatch):
    """From when the GPU has done all earlier work until it has done what was launched before `stop`."""

    def __init__(self) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._start.record()

    def stop(self) -> None:
        self._end.record()

    def has_ended(self) -> bool:
        return self._end.query()

    def seconds(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000
