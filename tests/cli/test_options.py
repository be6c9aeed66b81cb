"""A model's keys as flags and keywords, and a conversation on a terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from specdec import Engine
from specdec.api import inference_pb2 as pb
from specdec.api import inference_pb2_grpc as stubs
from specdec.cli import foreign_flags
from specdec.cli.models import ModelOptions
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.plan.config_file import parse_serve_config
from specdec.plan.defaults import model_settings
from tests.servers import SHIPPED_CONFIG


def test_flags_and_assignments_reach_the_served_config(run, verifier, drafter, monkeypatch):
    launched = []
    monkeypatch.setattr("specdec.cli.serve._launch", lambda document, *_, **__: launched.append(document))
    flags = "--context-length 99 --cache-tokens 512 --max-sequences 3 --threads 1 --tensor-parallel 2 --device cpu"
    keys = "name=007", "speculation=drafter", "drafter.precision=bf16", "video.fps=0.5", "verifier.replicas=2"
    keys += "cache_precision=int8", "prefix_cache=False", "chat_template_kwargs.note=a=b: é"
    options = *flags.split(), "--drafter", drafter, "--media-host", "Images.example", *(f"--set={key}" for key in keys)
    assert run("serve", verifier, *options)[0] == 0

    config = parse_serve_config(launched[0])
    worker = {"cache_tokens": 512, "threads": 1, "tensor_parallel": 2, "device": "cpu", "replicas": 2}
    assert config.media_hosts == ["images.example"]
    assert config.models[0].model_dump(exclude_unset=True) == {
        "name": "007",
        "verifier": {"model": verifier, "cache_precision": "int8", **worker},
        "drafter": {"model": drafter, "placement": "colocated", "precision": "bf16"},
        "speculation": "drafter",
        "video": {"fps": 0.5},
        "chat_template_kwargs": {"note": "a=b: é"},
        "prefix_cache": False,
        "context_length": 99,
        "max_sequences": 3,
    }
    assert "2 verifier ranks" in (plan := run("plan", verifier, *flags.split())[1]) and "for 512 tokens" in plan
    assert "--set goes with a hub id" in run("plan", SHIPPED_CONFIG, "--set", "max_rows=9")[0]


def test_a_picked_drafter_takes_its_keys(verifier):
    options = ModelOptions(["drafter.precision=w4a4", "speculation=drafter"])
    drafter = ModelConfig.parse(model_settings(verifier, **options.keys)).drafter
    assert (drafter.model, drafter.precision) == ("self", "w4a4")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--set max_rows", "takes KEY=VALUE"),
        ("--set limits.max_choices=2", "a model has no key 'limits'"),
        ("--set verifier.thread=2", "verifier.thread: unknown"),
        ("--set verifier.revision=1234567", "leave out `revision`"),
        ("--set video=3 --set video.fps=1", "video is set already"),
        ("--threads 1 --set verifier.threads=2", "it is set already"),
        ("--drafter none --set drafter.precision=w4a8", "there is no drafter"),
        ("--context-length 999", "past the model's 256"),
        ("--device cuda:0", "verifier.device"),
        ("--max-model-len 4096", "use --context-length"),
        ("--tensor_parallel_size=2", "use --tensor-parallel"),
        ("-ngl 99", "use --device"),
    ],
)
def test_a_mistake_is_named(run, verifier, options, cause):
    assert cause in run("serve", verifier, *options.split())[0]


def test_the_advice_names_flags_and_keys_that_exist(run):
    advice = " ".join(foreign_flags._ADVICE.values()).replace(",", "").split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "200")
        assert {word for word in advice if word.startswith("--")} <= set(run("serve", "--help")[1].split())
    ModelOptions([word for word in advice if "=" in word])


def test_a_verifiers_keys_are_keywords(verifier):
    with Engine(verifier, precision="w8a8", cache_tokens=64, threads=None) as engine:
        assert engine.config.verifier.model_dump(exclude_unset=True) == {
            "model": verifier,
            "precision": "w8a8",
            "cache_tokens": 64,
        }
    with pytest.raises(ConfigError, match="precison: unknown"):
        Engine(verifier, precison="w8a8")


class Talker(stubs.InferenceServicer):
    """Never ends its first reply."""

    def __init__(self):
        self.conversations = []
        self.was_cancelled = threading.Event()

    def GenerateStream(self, request, context):
        self.conversations.append([message.parts[0].text for message in request.messages])
        turn = len(self.conversations)
        context.add_callback(self.was_cancelled.set)  # before the reply, which Ctrl-C may follow at once
        yield pb.GenerateReply(text=f"Reply {turn}", token_ids=[1])
        if turn == 1:
            self.was_cancelled.wait(60)


def test_a_chat_edits_lines_and_outlives_ctrl_c():
    server, talker = grpc.server(ThreadPoolExecutor(2)), Talker()
    stubs.add_InferenceServicer_to_server(talker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "specdec.cli", "chat", "--address", f"127.0.0.1:{port}"]
    # A shell's background job hands on that Ctrl-C is ignored. `preexec_fn` would fork under gRPC's threads.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    chat = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    signal.signal(signal.SIGINT, previous)

    def wait_for(text):
        shown = b""
        while not shown.endswith(text):
            assert select.select([keyboard], [], [], 60)[0], shown
            shown += os.read(keyboard, 1)

    try:
        wait_for(b"> ")
        os.write(keyboard, b"ello\x01H\n")  # Ctrl-A goes to the line's start
        wait_for(b"Reply 1")
        chat.send_signal(signal.SIGINT)
        assert talker.was_cancelled.wait(60)
        wait_for(b"> ")
        os.write(keyboard, b"\x10 again\n")  # Ctrl-P recalls the last line
        wait_for(b"Reply 2")
        wait_for(b"> ")
        os.write(keyboard, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        server.stop(None)
        os.close(keyboard)
        os.close(terminal)
    assert talker.conversations == [["Hello"], ["Hello", "Reply 1", "Hello again"]]
