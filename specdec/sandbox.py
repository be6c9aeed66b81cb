"""Runs code that a client's input can crash or stall in a process of its own, where that costs one request.

A fork server builds one host object, which may take seconds of imports. Each sandbox is then a fork of that
server, ready in milliseconds, and runs the host's methods on request.
"""

import asyncio
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from specdec.errors import SpecdecError, UnavailableError

T = TypeVar("T")
OnReport = Callable[[Any], object] | None

# A fork keeps only the thread that made it, so no library may start a pool.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
}


_caller: Connection | None = None  # of this process, if it is a sandbox


class _Report(NamedTuple):
    value: Any


def report(value: Any) -> None:
    """For a method to hand its caller a part of the result early. Outside a sandbox it does nothing."""
    if _caller:
        _caller.send(_Report(value))


class CrashError(Exception):
    """The sandbox died, or its method raised something that is not meant for a user."""


class Sandbox:
    """One forked process. One thread may call it, and any other may close it."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        self._connection = Connection(connection.detach())
        self._lifeline = lifeline  # the fork server kills the process when this closes
        self._has_started = False

    def call(self, method: Callable[..., T], *arguments: Any, seconds: float, on_report: OnReport = None) -> T:
        """Runs a method of the host's class. The fork server's own start does not count towards `seconds`."""
        self._wait_for_start()
        try:
            self._connection.send((method, arguments))
            deadline = time.monotonic() + seconds
            while isinstance(result := self._receive(deadline), _Report):
                if on_report:
                    on_report(result.value)
        except (EOFError, OSError):
            raise CrashError("it crashed") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Ends the process even in mid-call, which also frees the thread that waits for it."""
        self._lifeline.close()

    def _receive(self, deadline: float) -> Any:
        seconds = deadline - time.monotonic()
        if seconds > 0 and self._connection.poll(seconds):
            return self._connection.recv()
        return TimeoutError()  # not raised: it is an OSError, which `call` takes for a crash

    def _wait_for_start(self) -> None:
        if self._has_started:
            return
        try:
            self._connection.recv()
        except (EOFError, OSError):
            raise UnavailableError("a sandbox process did not start; see the server's log") from None
        self._has_started = True


class ForkServer:
    """Starts on first use. It and its sandboxes end with this process, however that ends."""

    def __init__(self, host: Callable[..., Any], *arguments: Any) -> None:
        self._name = host.__name__
        self.build_host = partial(host, *arguments)
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def start(self) -> None:
        """Does not wait for the host to be built."""
        if self._is_closed:
            raise UnavailableError("the server is shutting down")
        if self._process and self._process.poll() is None:
            return
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Started as a module, since multiprocessing would run the user's script again.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "specdec.sandbox", self._name],
                stdin=theirs.fileno(),
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the parent
            )
        self._control.send(pickle.dumps(self.build_host))

    def fork(self) -> Sandbox:
        self.start()
        connection, their_connection = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        with their_connection, their_lifeline:
            descriptors = [their_connection.fileno(), their_lifeline.fileno()]
            try:
                socket.send_fds(self._control, [b"fork"], descriptors)
            except ConnectionError:  # the server is dying, and has not been reaped yet
                self._process = None
                self.start()
                socket.send_fds(self._control, [b"fork"], descriptors)
        return Sandbox(connection, lifeline)

    def close(self) -> None:
        self._is_closed = True
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._control.close()
            threading.Thread(target=self._process.wait, daemon=True).start()


class SandboxPool:
    """For an event loop: each job gets a fresh sandbox, a few at a time. Cancelling a job ends its process."""

    def __init__(self, server: ForkServer, size: int) -> None:
        self.server = server
        self._turns = asyncio.Semaphore(size)
        self._threads = ThreadPoolExecutor(size, "specdec-sandbox")

    async def run(self, method: Callable[..., T], *arguments: Any, seconds: float, on_report: OnReport = None) -> T:
        """A job that crashes gets a second try, since something else may have ended its process."""
        loop = asyncio.get_running_loop()

        def on_loop(value: Any) -> None:
            if on_report:
                loop.call_soon_threadsafe(on_report, value)

        def job(sandbox: Sandbox) -> T:
            return sandbox.call(method, *arguments, seconds=seconds, on_report=on_loop)

        async with self._turns:
            with suppress(CrashError, UnavailableError):
                return await self._run_once(job)
            return await self._run_once(job)

    async def _run_once(self, job: Callable[[Sandbox], T]) -> T:
        sandbox = self.server.fork()
        try:
            return await asyncio.wrap_future(self._threads.submit(job, sandbox))
        finally:
            sandbox.close()


def _run_fork_server() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=sys.stdin.fileno())
    host = pickle.loads(control.recv(1 << 16))()
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is not control:  # a lifeline has closed
                selector.unregister(key.fd)
                os.close(key.fd)
                os.kill(key.data, signal.SIGKILL)
                os.waitpid(key.data, 0)
                continue
            message, descriptors, _, _ = socket.recv_fds(control, 16, 2)
            if not message:
                os.killpg(os.getpid(), signal.SIGKILL)  # the parent has ended
            connection, lifeline = descriptors
            pid = os.fork()
            if pid == 0:
                control.close()
                _run_sandbox(host, Connection(connection))
            os.close(connection)
            selector.register(lifeline, selectors.EVENT_READ, pid)


def _run_sandbox(host: object, connection: Connection) -> None:
    global _caller
    _caller = connection
    try:
        connection.send("started")
        while True:
            method, arguments = connection.recv()
            connection.send(_result_of(method, host, *arguments))
    finally:
        os._exit(0)


def _result_of(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except SpecdecError as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return CrashError(repr(error)[:200])


if __name__ == "__main__":
    # Under its own name, so that the parent knows the classes that it pickles.
    from specdec import sandbox

    sandbox._run_fork_server()
