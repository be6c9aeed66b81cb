import logging
import socket
import subprocess
from functools import cache

import pytest
from transformers import AutoConfig, AutoTokenizer

import specdec
from specdec.checkpoints import files
from specdec.errors import ConfigError
from specdec.plan import defaults
from specdec.plan.defaults import model_settings
from tests.servers import BIN, SHIPPED_CONFIG, free_ports

SMOLLM = "HuggingFaceTB/SmolLM2-{}-Instruct"


@pytest.fixture(scope="module")
def config_and_tokenizer(tmp_path_factory):
    """Gives a folder with those two. Some mirrors of the hub cannot list a repository, which transformers survives."""

    @cache
    def fetch(model):
        folder = tmp_path_factory.mktemp("hub")
        AutoConfig.from_pretrained(model).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        return folder

    return fetch


def test_version(run):
    assert run("--version") == (0, f"specdec {specdec.__version__}\n")


def test_generate_and_plan_take_a_folder(run, verifier, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = engine.generate("Hi", seed=2, max_tokens=9).text
    assert run("generate", "Hi", "--model", verifier, "--seed", 2, "--max-tokens", 9) == (0, f"{expected}\n")
    assert "drafter: self in w4a8" in run("plan", verifier)[1]
    assert "verifier.precision" in run("plan", verifier, "--precision", "w3")[0]
    assert "give --model" in run("generate", "Hi")[0]
    assert "edit the config" in run("serve", SHIPPED_CONFIG, "--precision", "w8a8")[0]


@pytest.mark.parametrize(
    ("model", "precision", "free_gib", "drafter", "said"),
    [
        (SMOLLM.format("1.7B"), None, 20, SMOLLM.format("135M"), "drafter: HuggingFaceTB/SmolLM2-135M"),
        (SMOLLM.format("135M"), None, 20, "self", "its own weights in 4 bits"),
        (SMOLLM.format("135M"), "w8a8", 20, "self", "its own weights in 4 bits"),
        (SMOLLM.format("135M"), "w4a8", 20, None, "drafter: none"),
        ("HuggingFaceTB/SmolLM3-3B", None, 20, SMOLLM.format("135M"), "drafter: HuggingFaceTB/SmolLM2-135M"),
        ("HuggingFaceTB/SmolLM3-3B", "w4a8", 20, SMOLLM.format("135M"), "drafter: HuggingFaceTB/SmolLM2-135M"),
        ("HuggingFaceTB/SmolLM3-3B", None, 7.7, None, "would take the total to"),
        ("HuggingFaceTB/SmolLM3-3B", None, 4, None, "--precision w8a8"),
    ],
)
def test_the_drafter_fits_the_memory(
    monkeypatch, caplog, config_and_tokenizer, model, precision, free_gib, drafter, said
):
    monkeypatch.setattr(files, "_download_small_files", config_and_tokenizer)
    monkeypatch.setattr(defaults, "free_memory", lambda: int(free_gib * 2**30))
    monkeypatch.setattr(defaults.logger, "propagate", True)
    with caplog.at_level(logging.INFO, "specdec"):
        assert model_settings(model, precision=precision, downloads=False).get("drafter", {}).get("model") == drafter
    assert said in caplog.text


@pytest.mark.parametrize("error", [ConfigError("the hub is down"), RuntimeError("the hub is down")])
def test_a_picked_drafter_that_cannot_be_downloaded_is_done_without(monkeypatch, caplog, config_and_tokenizer, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(files, "_download_small_files", config_and_tokenizer)
    monkeypatch.setattr(files, "_download_weights", fail)
    monkeypatch.setattr(defaults, "free_memory", lambda: 20 << 30)
    monkeypatch.setattr(defaults.logger, "propagate", True)
    with caplog.at_level(logging.INFO, "specdec"):
        assert "drafter" not in model_settings(SMOLLM.format("1.7B"))
    assert f"drafter: none ({SMOLLM.format('135M')} could not be downloaded: the hub is down)" in caplog.text


@pytest.mark.parametrize("option", ["--port", "--grpc-port"])
def test_a_taken_port_is_one_line(option):
    with socket.socket() as spare, socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        # Bound but not listening: the server may have it, and the system gives it to no other test.
        spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        spare.bind(("127.0.0.1", 0))
        ports = dict.fromkeys(["--port", "--grpc-port"], spare.getsockname()[1])
        ports[option] = taken.getsockname()[1]
        arguments = [f"{name}={port}" for name, port in ports.items()]
        ended = subprocess.run([BIN / "specdec", "serve", SHIPPED_CONFIG, *arguments], capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert (ended.returncode, line.endswith(f"{ports[option]}: Address already in use; see {option}")) == (1, True)


@pytest.mark.parametrize(("command", "hint"), [("serve", "name a model"), ("plan", "name a model"), ("bench", "--url")])
def test_outside_a_checkout_a_bare_command_says_what_to_give(run, tmp_path, monkeypatch, command, hint):
    monkeypatch.chdir(tmp_path)
    message, _ = run(command)
    assert "there is no serve_config.yaml here" in message
    assert hint in message


def test_chat_says_how_to_start_a_server(run):
    port, _ = free_ports()
    assert "`specdec serve` starts one" in run("chat", "Hi", "--address", f"127.0.0.1:{port}")[0]
