"""Starts, pauses and stops a benchmark's servers, since even an idle one slows another down."""

import logging
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from specdec.errors import ConfigError, UnavailableError

logger = logging.getLogger("specdec")

_START_SECONDS = 1800  # it may have to download a model
_POLL_SECONDS = 0.25
_STOP_SECONDS = 60
_SETTLE_SECONDS = 0.3  # after a pause, for the timers that have come due
_SHOWN_LINES = 5


class Server:
    def __init__(self, command: list[str], url: str, find_model: Callable[[], str]) -> None:
        """`find_model` raises UnavailableError until the server is ready."""
        self.model = ""
        self._command = command
        self.url = url
        self._find_model = find_model
        self._processes: set[psutil.Process] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._is_ready():
            raise ConfigError(f"--server: another server already answers at {self.url}")
        logger.info("starting %s, and waiting for it at %s", " ".join(self._command), self.url)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            # In a session of its own it gets no Ctrl-C, so it is stopped only once.
            leader = psutil.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            self._processes = {leader}
            try:
                if problem := self._wait_until_ready(leader):
                    log.seek(0)
                    last_lines = "".join(log.readlines()[-_SHOWN_LINES:])
                    raise ConfigError(f"--server: {self._command[0]} {problem}\n{last_lines}".strip())
                yield
            finally:
                self._stop(leader)

    def pause(self) -> None:
        self._find_descendants()
        self._for_each_process(psutil.Process.suspend)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._for_each_process(psutil.Process.resume)
        time.sleep(_SETTLE_SECONDS)
        yield
        self.pause()

    def _is_ready(self) -> bool:
        try:
            self.model = self._find_model()
        except UnavailableError:
            return False
        return True

    def _wait_until_ready(self, leader: psutil.Popen) -> str | None:
        """Returns what went wrong."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if leader.poll() is not None:
                return f"exited with status {leader.returncode}"
            if time.monotonic() > deadline:
                return f"did not answer at {self.url} within {_START_SECONDS} s"
            time.sleep(_POLL_SECONDS)
        self._find_descendants()
        return None

    def _stop(self, leader: psutil.Popen) -> None:
        self._find_descendants()
        self._for_each_process(psutil.Process.resume)
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            leader.terminate()
            leader.wait(_STOP_SECONDS)
        self._for_each_process(psutil.Process.kill)

    def _find_descendants(self) -> None:
        """They stay known after their parent has gone."""
        self._for_each_process(lambda process: self._processes.update(process.children(recursive=True)))

    def _for_each_process(self, action: Callable[[psutil.Process], None]) -> None:
        for process in list(self._processes):
            with suppress(psutil.NoSuchProcess):
                action(process)
