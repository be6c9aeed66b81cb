import asyncio
import mmap
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from specdec.errors import InvalidRequestError, UnavailableError
from specdec.sandbox import CrashError, ForkServer, MemoryLimitError, SandboxPool
from tests.waiting import eventually

MIB = 1 << 20


class Host:
    def __init__(self, name):
        self.name = name

    def greet(self):
        return self.name, os.getpid(), os.getppid()

    def refuse(self):
        raise InvalidRequestError("no")

    def crash(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def stall(self, note):
        note.write_text(str(os.getpid()))
        time.sleep(1000)

    def work(self, seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass
        return "done"

    def work_politely(self, seconds):
        os.nice(19)
        return self.work(seconds)

    def take(self, num_bytes, then_work=0):
        self.held = b"x" * num_bytes
        return self.work(then_work)

    def take_and_free(self, num_bytes):
        return len(b"x" * num_bytes)

    def reserve(self, num_bytes):
        return len(mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE))

    def measure(self, data):
        return len(data * 2)

    def quote(self, text):
        print(text, flush=True)
        os.write(2, text.encode())
        raise KeyError(text)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(story):
    async def main():
        pool = SandboxPool(ForkServer(Host, "host"), 2)
        try:
            await story(pool)
        finally:
            pool.server.close()
        with pytest.raises(UnavailableError, match="shutting down"):
            await pool.run(Host.greet, seconds=10)

    asyncio.run(main())


def test_a_crash_a_stall_and_a_refusal_cost_one_job_each(tmp_path):
    async def story(pool):
        name, first, server = await pool.run(Host.greet, seconds=10)
        with pytest.raises(InvalidRequestError, match="no"):
            await pool.run(Host.refuse, seconds=10)
        with pytest.raises(CrashError):
            await pool.run(Host.crash, seconds=10)
        with pytest.raises(TimeoutError):
            await pool.run(Host.stall, tmp_path / "pid", seconds=1)
        eventually(lambda: has_ended(int((tmp_path / "pid").read_text())) and has_ended(first))
        assert (await pool.run(Host.greet, seconds=10))[::2] == (name, server)

    run(story)


def test_a_call_is_charged_for_its_own_time_and_not_for_waiting_for_a_core():
    async def story(pool):
        with pytest.raises(TimeoutError):
            await pool.run(Host.work, 1000, seconds=0.1)
        # Both sandboxes get one core, of which the polite one has next to nothing while the other runs.
        *_, server = await pool.run(Host.greet, seconds=10)
        os.sched_setaffinity(server, [min(os.sched_getaffinity(0))])
        rival = asyncio.create_task(pool.run(Host.work, 1000, seconds=1000))
        polite = asyncio.create_task(pool.run(Host.work_politely, 0.03, seconds=0.2))
        await asyncio.sleep(0.5)
        rival.cancel()
        assert await polite == "done"

    run(story)


def test_a_sandbox_has_a_limit_on_memory_that_grows_with_its_input():
    async def story(pool):
        limits = {"seconds": 1000, "memory": 20 * MIB}
        assert await pool.run(Host.take, 10 * MIB, **limits) == "done"
        assert await pool.run(Host.measure, bytes(15 * MIB), **limits) == 30 * MIB
        for greedy in (Host.take, 30 * MIB, 1000), (Host.take_and_free, 30 * MIB), (Host.take, 1 << 40):
            with pytest.raises(MemoryLimitError, match="more than 20 MiB of memory"):
                await pool.run(*greedy, **limits)
        with pytest.raises(CrashError, match="OSError"):  # the system refuses what nobody would see in time
            await pool.run(Host.reserve, 100 * MIB, **limits)

    run(story)


def test_sandboxes_wait_while_their_total_is_used_up_but_for_the_largest_and_the_small():
    server = ForkServer(Host, "host", shared_memory=20 * MIB)
    largest, second, third, small = (server.fork() for _ in range(4))
    try:
        assert largest.call(Host.take, 80 * MIB, seconds=10) == second.call(Host.take, 45 * MIB, seconds=10) == "done"
        process = psutil.Process(third.call(Host.greet, seconds=10)[1])
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(third.call, Host.take, 45 * MIB, 0.1, seconds=10)
            try:
                eventually(lambda: process.status() == psutil.STATUS_STOPPED)
                assert small.call(Host.take, 20 * MIB, seconds=10) == "done"
                assert largest.call(Host.take, 90 * MIB, seconds=10) == "done"
                assert not waiting.done()
            finally:
                largest.close()
            assert waiting.result() == "done"
    finally:
        server.close()


def test_nothing_that_a_sandbox_prints_or_raises_reaches_the_log_but_where_it_failed(capfd):
    async def story(pool):
        with pytest.raises(CrashError, match=r"^it raised KeyError$"):
            await pool.run(Host.quote, "a secret", seconds=10)

    run(story)
    log = "".join(capfd.readouterr())
    assert "KeyError in a sandbox" in log and "in quote" in log
    assert "secret" not in log


def test_cancelling_a_job_ends_its_process_and_others_run_meanwhile(tmp_path):
    async def story(pool):
        stalled = asyncio.create_task(pool.run(Host.stall, note := tmp_path / "pid", seconds=1000))
        while not (note.exists() and note.read_text()):
            await asyncio.sleep(0.01)
        assert (await pool.run(Host.greet, seconds=10))[0] == "host"
        stalled.cancel()
        await asyncio.wait([stalled])
        eventually(lambda: has_ended(int(note.read_text())))

    run(story)


def test_a_fork_server_that_dies_is_replaced():
    async def story(pool):
        *_, server = await pool.run(Host.greet, seconds=10)
        os.kill(server, signal.SIGKILL)
        assert (await pool.run(Host.greet, seconds=10))[2] != server

    run(story)


def test_a_script_without_a_main_guard_works_and_its_processes_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "from specdec.sandbox import ForkServer\n"
        "from tests.test_sandbox import Host\n"
        "server = ForkServer(Host, 'host')\n"
        "sandbox = server.fork()\n"
        "print(*sandbox.call(Host.greet, seconds=10)[1:], flush=True)\n"
        "input()\n"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": os.getcwd()}}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **options) as script:
        sandbox, server = map(int, script.stdout.readline().split())
        script.kill()
    eventually(lambda: has_ended(sandbox) and has_ended(server))
