"""Runs code that a client's input can crash, stall or bloat in a process of its own, where that costs one request.

A fork server builds one host object, which may take seconds of imports. Each sandbox is then a fork of that
server, ready in milliseconds, and runs the host's methods on request.

A sandbox is charged for its own time and memory alone, so a call ends the same way on a busy machine as on an idle one.
Its caller watches it from outside: a decoder that is merely refused memory may skip a frame and carry on.
"""

import asyncio
import gc
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import psutil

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
_WATCH_SECONDS = 0.02
_DEFAULT_MEMORY = 256 << 20
# Of a call's arguments. One emoji makes Python keep a text at four bytes a character, and decoding copies it.
_MEMORY_PER_BYTE = 10
_SMALL_MEMORY = 32 << 20  # that each sandbox may take, whatever the others hold
_BACKSTOP = 3  # times the limit: what the system refuses, should the caller be late. It counts untouched pages too.

_caller: Connection | None = None  # of this process, if it is a sandbox


class _Report(NamedTuple):
    value: Any


class _Result(NamedTuple):
    value: Any
    cpu_seconds: float  # since the fork
    peak_bytes: int


def report(value: Any) -> None:
    """For a method to hand its caller a part of the result early. Outside a sandbox it does nothing."""
    if _caller:
        _caller.send(_Report(value))


class CrashError(Exception):
    """The sandbox died, or its method raised something that is not meant for a user."""


class MemoryLimitError(CrashError):
    """The sandbox outgrew its limit."""


class _Total:
    """The memory of a fork server's sandboxes, beyond the small amount that each may take.

    The largest always goes on, up to its own limit. The others share `max_bytes`, and wait when that is used up.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held: dict[Sandbox, int] = {}
        self._changed = threading.Condition()

    def add(self, sandbox: "Sandbox") -> None:
        with self._changed:
            self._held[sandbox] = 0

    def remove(self, sandbox: "Sandbox") -> None:
        with self._changed:
            self._held.pop(sandbox, None)
            self._changed.notify_all()

    def grow(self, sandbox: "Sandbox", num_bytes: int, process: psutil.Process) -> None:
        """Returns once there is room, or the sandbox is closed. Until then its process stands still."""

        def may_go_on() -> bool:
            largest = max(self._held.values(), default=0)
            return self._held.get(sandbox, largest) == largest or sum(self._held.values()) - largest <= self._max_bytes

        with self._changed:
            if sandbox not in self._held or num_bytes - _SMALL_MEMORY <= self._held[sandbox]:
                return
            self._held[sandbox] = num_bytes - _SMALL_MEMORY
            if not may_go_on():
                process.suspend()
                self._changed.wait_for(may_go_on)
                process.resume()


class Sandbox:
    """One forked process. One thread may call it, and any other may close it."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket, memory: int, total: _Total) -> None:
        self._connection = Connection(connection.detach())
        self._lifeline = lifeline  # the fork server kills the process when this closes
        self._memory = memory
        self._total = total
        self._has_started = False
        self._max_bytes = 0
        self._cpu_seconds = 0.0  # of the earlier calls
        total.add(self)

    def call(self, method: Callable[..., T], *arguments: Any, seconds: float, on_report: OnReport = None) -> T:
        """Runs a method of the host's class. Waiting for a core, memory or the fork server is not in `seconds`."""
        self._wait_for_start()
        try:
            self._send(pickle.dumps((method, arguments)))
            result = self._receive(seconds, on_report)
        except (EOFError, OSError, psutil.Error):
            raise CrashError("it crashed") from None
        if isinstance(result, MemoryError):
            raise MemoryLimitError(f"it took more than {self._max_bytes >> 20} MiB of memory")
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Ends the process even in mid-call, which also frees the thread that waits for it."""
        self._lifeline.close()
        self._total.remove(self)

    def _send(self, message: bytes) -> None:
        max_bytes = self._memory + _MEMORY_PER_BYTE * len(message)
        if max_bytes > self._max_bytes:
            self._max_bytes = max_bytes
            _, inherited = resource.getrlimit(resource.RLIMIT_DATA)
            with suppress(ValueError):  # the inherited limit is lower
                limits = self._data_at_start + _BACKSTOP * max_bytes, inherited
                resource.prlimit(self._process.pid, resource.RLIMIT_DATA, limits)
        self._connection.send_bytes(message)

    def _receive(self, seconds: float, on_report: OnReport) -> Any:
        """Errors are returned, since a `TimeoutError` is an `OSError`, which `call` takes for a crash."""
        idle_seconds = 0.0
        while True:
            message = self._connection.recv() if self._connection.poll(_WATCH_SECONDS) else None
            if isinstance(message, _Report) and on_report:
                on_report(message.value)
            if message is None and self._process.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED):
                idle_seconds += _WATCH_SECONDS
            value, cpu_seconds, peak_bytes = message if isinstance(message, _Result) else self._so_far()
            if peak_bytes - self._bytes_at_start > self._max_bytes:
                return MemoryError()
            if cpu_seconds - self._cpu_seconds + idle_seconds > seconds:
                return TimeoutError()
            self._total.grow(self, peak_bytes - self._bytes_at_start, self._process)
            if isinstance(message, _Result):
                self._cpu_seconds = cpu_seconds
                return value

    def _so_far(self) -> _Result:
        times = self._process.cpu_times()
        return _Result(None, times.user + times.system, self._process.memory_info().rss)

    def _wait_for_start(self) -> None:
        if self._has_started:
            return
        try:
            self._process = psutil.Process(self._connection.recv())
            at_start = self._process.memory_info()
        except (EOFError, OSError, psutil.Error):
            raise UnavailableError("a sandbox process did not start; see the server's log") from None
        self._bytes_at_start, self._data_at_start = at_start.rss, at_start.data
        self._has_started = True


class ForkServer:
    """Starts on first use. It and its sandboxes end with this process, however that ends."""

    def __init__(self, host: Callable[..., Any], *arguments: Any, shared_memory: int = 1 << 30) -> None:
        self._name = host.__name__
        self._total = _Total(shared_memory)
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
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the parent
            )
        self._control.send(pickle.dumps(self.build_host))

    def fork(self, memory: int = _DEFAULT_MEMORY) -> Sandbox:
        """The sandbox may grow by `memory` bytes, and by more in proportion to what it is sent."""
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
        return Sandbox(connection, lifeline, memory, self._total)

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

    async def run(
        self,
        method: Callable[..., T],
        *arguments: Any,
        seconds: float,
        memory: int = _DEFAULT_MEMORY,
        on_report: OnReport = None,
    ) -> T:
        """A job that crashes gets a second try, since something else may have ended its process."""
        loop = asyncio.get_running_loop()

        def on_loop(value: Any) -> None:
            if on_report:
                loop.call_soon_threadsafe(on_report, value)

        def job(sandbox: Sandbox) -> T:
            return sandbox.call(method, *arguments, seconds=seconds, on_report=on_loop)

        async with self._turns:
            try:
                return await self._run_once(job, memory)
            except MemoryLimitError:
                raise
            except (CrashError, UnavailableError):
                return await self._run_once(job, memory)

    async def _run_once(self, job: Callable[[Sandbox], T], memory: int) -> T:
        sandbox = self.server.fork(memory)
        try:
            return await asyncio.wrap_future(self._threads.submit(job, sandbox))
        finally:
            sandbox.close()


def _run_fork_server() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=sys.stdin.fileno())
    gc.disable()  # its imports make a million objects that all stay
    host = pickle.loads(control.recv(1 << 16))()
    gc.freeze()  # or each sandbox's collector would walk them, and copy their pages
    gc.enable()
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
        log = _silence_libraries() if sys.stderr else sys.stdout
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # a machine that runs out ends a sandbox first
        connection.send(os.getpid())
        while True:
            method, arguments = connection.recv()
            value = _result_of(host, method, arguments, log)
            usage = resource.getrusage(resource.RUSAGE_SELF)
            connection.send(_Result(value, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10))
    finally:
        os._exit(0)


def _silence_libraries() -> TextIO:
    """Their warnings and panics quote the client's input. Returns the only way that is left to the log."""
    log = os.fdopen(os.dup(sys.stderr.fileno()), "w")
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # which leads nowhere
    return log


def _result_of(host: object, method: Callable[..., Any], arguments: tuple[Any, ...], log: TextIO) -> Any:
    try:
        return method(host, *arguments)
    except SpecdecError as error:
        return error
    except MemoryError:
        return MemoryError()
    except Exception as error:
        # Without its message, which may quote the client's input.
        kind = type(error).__name__
        frames = "".join(traceback.format_tb(error.__traceback__))
        print(f"{kind} in a sandbox:\n{frames}", end="", file=log, flush=True)
        return CrashError(f"it raised {kind}")


if __name__ == "__main__":
    # Under its own name, so that the parent knows the classes that it pickles.
    from specdec import sandbox

    sandbox._run_fork_server()
