"""Captures passes and the stages of a round as CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time


class GraphPool:
    """Graphs of the current GPU. They share memory, since no workspace outlives a pass."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts as long as one of its graphs

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        run()  # compiles and loads the kernels, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would free cached memory on every GPU, and so wait for ranks that wait for this one.
        with _CAPTURING, _collector_paused(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        # One graph cannot launch another, so a pass within a round's graph is captured again.
        return lambda: run() if torch.cuda.is_current_stream_capturing() else graph.replay()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting a dropped model would destroy its graphs, which breaks a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
