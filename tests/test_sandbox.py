import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from specdec.errors import InvalidRequestError, UnavailableError
from specdec.sandbox import CrashError, ForkServer, SandboxPool
from tests.waiting import eventually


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
