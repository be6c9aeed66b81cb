"""The real Codex CLI, Claude Code and OpenCode each edit a file, with the settings that docs/agents.md gives.

Those that are not on the PATH are skipped. They would call their makers, so they run only where there is no network.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pytest

from rehearsals.scripted import CONTEXT_LENGTH, DONE, save_scripted
from tests.manifests import ROOT
from tests.servers import serve_run

KEY = "made-up"
MODEL = "coder"
PROGRAMS = {
    "codex": ["exec", "--skip-git-repo-check", "--sandbox=danger-full-access"],
    "claude": ["--permission-mode=acceptEdits", "--print"],
    "opencode": ["run"],
}
SETTINGS_FILES = {
    "codex": ".codex/config.toml",
    "claude": ".claude/settings.json",
    "opencode": ".config/opencode/opencode.json",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def server(tmp_path_factory, project):
    path = project / "colour.txt"
    tasks = {
        "task-of-codex": [("get_goal", {}), ("exec_command", {"cmd": f"sed -i s/red/blue/ {path}"})],
        "task-of-claude": [
            ("ToolSearch", {"query": "select:WebFetch", "max_results": 1}),
            ("Read", {"file_path": path}),
            ("Edit", {"file_path": path, "old_string": "red", "new_string": "blue"}),
        ],
        "task-of-opencode": [
            ("read", {"filePath": path}),
            ("edit", {"filePath": path, "oldString": "red", "newString": "blue"}),
        ],
    }
    verifier = {"model": save_scripted(tmp_path_factory.mktemp("scripted"), tasks), "device": "cpu"}
    models = [{"name": MODEL, "verifier": verifier | {"cache_tokens": 2 * CONTEXT_LENGTH}, "max_sequences": 1}]
    with serve_run(tmp_path_factory.mktemp("server"), {"models": models}, KEY) as server:
        yield server


@pytest.fixture
def recorder(server):
    """Stands before the server, and keeps each request with its response."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            response = httpx.post(server.url + self.path, content=body, headers=dict(self.headers), timeout=600)
            relay.exchanges.append((json.loads(body), response))
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            self.wfile.write(response.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.exchanges = []
        threading.Thread(target=relay.serve_forever).start()
        yield relay
        relay.shutdown()


def documented_settings(program):
    page = (ROOT / "docs" / "agents.md").read_text()
    return re.search(rf"`~/{re.escape(SETTINGS_FILES[program])}`.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


def first_count(pattern, response):
    return int(re.search(rf'"(?:{pattern})": ?(\d+)', response.text)[1])


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_edits_a_file_and_its_prompts_stay_cached(program, project, tmp_path, request):
    if not shutil.which(program) or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(f"needs {program}, and a network namespace with loopback alone")
    recorder = request.getfixturevalue("recorder")
    settings = tmp_path / SETTINGS_FILES[program]
    settings.parent.mkdir(parents=True)
    settings.write_text(documented_settings(program).replace(":8000", f":{recorder.server_port}"))
    (project / "colour.txt").write_text("red\n")

    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "SPECDEC_API_KEY": KEY}
    command = [program, *PROGRAMS[program], f"task-of-{program}"]
    ran = subprocess.run(
        command, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert [response.text for _, response in recorder.exchanges if response.is_error] == []
    assert (ran.returncode, DONE in ran.stdout) == (0, True), ran.stdout + ran.stderr
    assert (project / "colour.txt").read_text() == "blue\n"

    # A request without tools is a conversation of its own, such as one that asks for a title.
    _, *later = [response for body, response in recorder.exchanges if body.get("tools")]
    counts = [(first_count("cached_tokens", each), first_count("prompt_tokens|input_tokens", each)) for each in later]
    print(f"{program}: tokens cached and in all: {counts}")
    assert counts and all(cached >= 0.9 * total for cached, total in counts)


def test_streams_that_wait_their_turn_show_that_they_live(server):
    messages = [{"role": "user", "content": "Hi"}]
    options = {"api_key": KEY, "max_retries": 0, "timeout": 15}  # for which a client bears silence
    official = openai.OpenAI(base_url=f"{server.url}/v1", **options)
    claude = anthropic.Anthropic(base_url=server.url, **options)

    def chat():
        with official.chat.completions.stream(model=MODEL, messages=messages) as stream:
            return stream.get_final_completion().choices[0].message.content

    def responses():
        with official.responses.stream(model=MODEL, input=messages) as stream:
            return stream.get_final_response().output_text

    def anthropics():
        with claude.messages.stream(
            model=MODEL, messages=messages, max_tokens=9, thinking={"type": "adaptive"}
        ) as stream:
            return stream.get_final_text()

    endless = {"max_tokens": CONTEXT_LENGTH, "extra_body": {"ignore_eos": True, "speculation": "off"}}
    with ThreadPoolExecutor() as pool:
        with official.completions.create(model=MODEL, prompt="Hi", stream=True, **endless) as ahead:
            waiting = [pool.submit(ask) for ask in (chat, responses, anthropics)]
            with pytest.raises(openai.BadRequestError, match="past the vocabulary"):
                official.completions.create(model=MODEL, prompt=[10**6], stream=True)
            deadline = time.monotonic() + 25
            next(chunk for chunk in ahead if time.monotonic() > deadline)
            assert not any(each.done() for each in waiting)
        assert [each.result() for each in waiting] == 3 * [DONE]
