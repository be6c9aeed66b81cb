"""A long call that runs a little at a time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

T = TypeVar("T")

_current = threading.local()


class Pausable(Generic[T]):
    """The function has a thread, to keep its stack on, but runs only while its owner waits in `advance`."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._result: Future[T] = Future()
        self._deadline = 0.0
        self._is_cancelled = False
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        threading.Thread(target=self._run, name="specdec-pausable", daemon=True).start()

    def advance(self, seconds: float) -> bool:
        """Runs up to the first `pause_if_due` after this long. Returns whether the function has ended."""
        if not self._result.done():
            self._deadline = time.perf_counter() + seconds
            self._resumed.release()
            self._paused.acquire()
        return self._result.done()

    def result(self) -> T:
        return self._result.result()

    def cancel(self) -> None:
        self._is_cancelled = True
        self.advance(0)

    def _run(self) -> None:
        _current.call = self
        try:
            self._wait_for_turn()
            self._result.set_result(self._function())
        except Exception as error:
            self._result.set_exception(error)
        finally:
            self._paused.release()

    def _wait_for_turn(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise CancelledError


def pause_if_due() -> None:
    """For the function of a `Pausable` to call. Anywhere else it does nothing."""
    call = getattr(_current, "call", None)
    if call and time.perf_counter() >= call._deadline:
        call._paused.release()
        call._wait_for_turn()
