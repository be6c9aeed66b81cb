"""Serves a worker's steps to one router at a time. During a rolling update there are two, and the newer one wins."""

import logging
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from specdec.config import Limits
from specdec.protocol.channel import BlockingChannel, open_listener
from specdec.protocol.steps import SupersededError, WorkerError

logger = logging.getLogger("specdec")

_MAX_FAILURES = 3  # in a row, before the worker is given up


class Worker(Protocol):
    def reset(self) -> Any: ...

    def step(self, step: Any) -> Any: ...


class WorkerServer:
    """A router opens with its lease, which is the time when it started, and gets the worker's info back."""

    def __init__(self, worker: Worker, host: str, *, survives_failures: bool = True) -> None:
        """After a failure the ranks of a group no longer agree on what comes next, so a group survives none."""
        self._worker = worker
        self._max_failures = _MAX_FAILURES if survives_failures else 1
        self._listener, self.address = open_listener(host)
        self._handover = threading.Lock()  # guards the two below
        self._lease = 0
        self._current: BlockingChannel | None = None
        self._worker_lock = threading.Lock()
        self._limits = Limits()
        self._max_step_seconds = self._limits.max_step_seconds
        self._step_started: float | None = None
        self._last_step_ended = 0.0
        self._num_failures = 0
        threading.Thread(target=self._accept, name="specdec-listener", daemon=True).start()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._step_started else time.monotonic() - self._last_step_ended

    @property
    def _is_given_up(self) -> bool:
        return self._num_failures >= self._max_failures

    def check_health(self) -> None:
        """Answers even in the middle of a long step."""
        if self._is_given_up:
            raise RuntimeError("the worker keeps failing")
        started = self._step_started
        if started and time.monotonic() - started > self._max_step_seconds:
            raise RuntimeError(f"a step has been running for more than max_step_seconds ({self._max_step_seconds:g})")

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        if self._current:
            self._current.interrupt()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(
                    target=self._handle_connection, args=(connection,), name="specdec-steps", daemon=True
                ).start()

    def _handle_connection(self, connection: socket.socket) -> None:
        channel = BlockingChannel(connection)
        with suppress(OSError):
            # Its replica stays listed until the next health check, and each try would cost the requests a move.
            if channel.is_authentic(self.address) and not self._is_given_up:
                [lease] = channel.receive()
                if self._take_over(lease, channel):
                    with self._worker_lock:
                        self._serve(channel)
                else:
                    channel.send(SupersededError())
        channel.close()

    def _take_over(self, lease: int, channel: BlockingChannel) -> bool:
        with self._handover:
            if lease < self._lease:
                return False
            if self._current:
                self._current.interrupt()
            self._lease = lease
            self._current = channel
            return True

    def _serve(self, channel: BlockingChannel) -> None:
        """Until the connection closes or the worker fails. A router that comes back finds it empty."""
        result = self._call(self._worker.reset)
        channel.send(result)
        steps: deque[Any] = deque()
        while not isinstance(result, WorkerError):
            if not steps:
                steps += channel.receive()
            result = self._run(steps.popleft())
            channel.send(result)

    def _run(self, step: Any) -> Any:
        self._limits = step.limits or self._limits
        is_change = getattr(step, "change", None)
        self._max_step_seconds = self._limits.max_failover_seconds if is_change else self._limits.max_step_seconds
        self._step_started = time.monotonic()
        result = self._call(self._worker.step, step)
        self._last_step_ended = time.monotonic()
        self._step_started = None
        if not isinstance(result, WorkerError):
            self._num_failures = 0
        return result

    def _call(self, method: Any, *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            logger.exception("the worker failed")
            self._num_failures += 1
            return WorkerError(repr(error))
