"""Times a device's work and fetches its results, without waiting for it until they are needed."""

import time

import numpy as np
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


class Download:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def has_arrived(self) -> bool:
        return True

    def result(self) -> np.ndarray:
        return self._array


class GpuDownload(Download):
    def __init__(self, tensor: torch.Tensor) -> None:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        super().__init__(pinned.copy_(tensor, non_blocking=True).numpy())
        self._copied = torch.cuda.Event()
        self._copied.record()

    def has_arrived(self) -> bool:
        return self._copied.query()

    def result(self) -> np.ndarray:
        self._copied.synchronize()
        return self._array
