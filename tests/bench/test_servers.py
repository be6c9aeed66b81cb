import json
import shlex
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from specdec.bench.compare import compare
from specdec.bench.prompts import Prompt
from specdec.bench.sides import open_sides
from specdec.errors import SpecdecError

PROMPTS = {"qa": [Prompt("qa", "?")] * 2}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def fake(port, folder, query=""):
    command = [sys.executable, Path(__file__).with_name("fake_server.py"), port, folder]
    return f"http://127.0.0.1:{port}{query} {shlex.join(map(str, command))}"


def bench(commands, pause=False):
    with ExitStack() as resources:
        return list(compare(open_sides([], [], None, resources, commands), PROMPTS, 1, {}, pause=pause))


def assert_none_is_left(folder):
    pids = [int(path.name) for path in folder.glob("[0-9]*")]
    assert pids
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
            assert process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("pause", "order"), [(False, "acacca" + "bbb"), (True, "abc" + "abc" + "bca")])
def test_each_server_has_the_machine_to_itself(tmp_path, pause, order):
    first, second = free_ports(2)
    commands = [fake(first, tmp_path, "?tag=a"), fake(second, tmp_path, "?tag=b"), f"http://127.0.0.1:{first}?tag=c"]
    summaries = bench(commands, pause)
    assert [row.side[-1] for row in summaries if row.category == "all"] == ["a", "b", "c"]
    requests = [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]
    assert requests == [[f"model {second if tag == 'b' else first}", tag, True] for tag in order]
    assert_none_is_left(tmp_path)


def test_a_server_that_exits_is_quoted_and_the_paused_ones_are_stopped(tmp_path):
    first, second = free_ports(2)
    with pytest.raises(SpecdecError, match="sh exited with status 3\nno such model"):
        bench([fake(first, tmp_path), f"http://127.0.0.1:{second} sh -c 'echo no such model; exit 3'"], pause=True)
    assert_none_is_left(tmp_path)


def test_a_port_that_answers_already_is_refused(tmp_path):
    [port] = free_ports(1)
    with ExitStack() as resources:
        [side] = open_sides([], [], None, resources, [fake(port, tmp_path)])
        with side.server.running(), pytest.raises(SpecdecError, match="another server already answers"):
            bench([fake(port, tmp_path)])


@pytest.mark.parametrize("text", ["", "llama-server -m x", "http://127.0.0.1:1", "http://127.0.0.1:1 sh -c 'x"])
def test_a_side_needs_a_url_and_a_command(text):
    with pytest.raises(SpecdecError, match="expected a URL and then a command"):
        bench([text])


def test_paused_servers_cannot_share_a_port(tmp_path):
    [port] = free_ports(1)
    with pytest.raises(SpecdecError, match="a port of its own"):
        bench([fake(port, tmp_path), fake(port, tmp_path)], pause=True)
