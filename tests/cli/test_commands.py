import base64
import json
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from specdec.cli.printing import with_a_clock
from specdec.config import ModelConfig
from specdec.plan.checks import read_architectures
from specdec.plan.memory import estimate
from specdec.worker.loading import load_verifier
from tests.kernels.problems import uncompressed_bytes
from tests.servers import write_config
from tests.tiny_models import save_checkpoint
from tests.video.clips import make_clip
from tests.worker.test_methods import matrices


@pytest.fixture
def config(tmp_path, verifier, drafter):
    model = {"name": "tiny", "verifier": {"model": verifier, "device": "cpu"}, "drafter": {"model": drafter}}
    return write_config(tmp_path, {"models": [model]})


def test_generate_prints_the_reply(run, config, engine):
    expected = engine.generate("Hi", seed=2, max_tokens=9).text
    assert run("generate", "Hi", "--config", config, "--seed", 2, "--max-tokens", 9) == (0, f"{expected}\n")


def test_a_bad_line_does_not_lose_the_others(run, config, engine, tmp_path):
    lines = ['{"prompt": "é"}', "", "{oops", '{"prompt": "x", "top_p": 7}', '{"prompt": "b", "max_tokens": 2}']
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    status, printed = run("generate", "--config", config, "--input", path, "--temperature", 0, "--max-tokens", 4)
    first, broken, refused, last = map(json.loads, printed.strip().split("\n"))
    assert "2 of 4 requests failed" in status
    assert first["token_ids"] == engine.generate(prompt="é", temperature=0, max_tokens=4).token_ids
    assert (broken["line"], refused["line"], last["line"], len(last["token_ids"])) == (3, 4, 5, 2)
    assert "not valid JSON" in broken["error"]
    assert "top_p" in refused["error"]


def test_a_line_overrides_the_options_field_by_field(run, tmp_path, video_model, decoding_in_process):
    config = write_config(
        tmp_path, {"models": [{"name": "v", "verifier": {"model": video_model("smolvlm"), "device": "cpu"}}]}
    )
    url = f"data:video/mp4;base64,{base64.b64encode(make_clip(8)).decode()}"
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What?"}]
    lines = [
        {},
        {"video": {"keep_ratio": 0.2}},
        {"video": None, "max_tokens": None},
        {"video": {"max_frames": None}, "max_completion_tokens": None},
        {"video": {"max_frames": 2}, "max_completion_tokens": 5},
        {"video": {"keep_ratio": 7}},
        {"video": 1},
    ]
    request = {"messages": [{"role": "user", "content": content}], "ignore_eos": True}
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(json.dumps(request | line) for line in lines))
    _, printed = run("generate", "--config", config, "--input", path, "--max-frames", 1, "--max-tokens", 3)
    *replies, bad_ratio, bad_type = map(json.loads, printed.strip().split("\n"))
    prompt_lengths = [reply["usage"]["prompt_tokens"] for reply in replies]
    assert prompt_lengths[:4] == [prompt_lengths[0]] * 4
    assert prompt_lengths[4] > prompt_lengths[0]
    assert [len(reply["token_ids"]) for reply in replies] == [3, 3, 3, 3, 5]
    assert bad_ratio["error"].startswith("video.keep_ratio:")
    assert bad_type["error"].startswith("video:")


def test_help_does_not_wait_for_torch():
    script = "import sys; sys.modules['torch'] = sys.modules['ray'] = None; from specdec.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert {"chat", "generate", "plan", "prune", "bench"} <= set(printed.split())


def test_plan_passes_a_good_config_and_names_a_bad_one(run, config, verifier, tmp_path):
    status, printed = run("plan", config)
    assert (status, printed.splitlines()[-1]) == (0, f"{config} is valid")
    write_config(tmp_path, {"models": [{"name": "a", "verifier": {"model": verifier}, "context_length": 999}]})
    assert "context_length is 999, past the model's 256" in run("plan", config)[0]
    assert "No such file" in run("plan", tmp_path / "missing.yaml")[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "w8a8", "w4a8", "nf4"])
def test_the_estimate_is_what_the_tensors_take(tmp_path, precision):
    cache = {"cache_tokens": 64, "cache_precision": "int8" if precision == "w8a8" else "bf16"}
    folder = save_checkpoint(tmp_path, vocab_size=288, hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    config = ModelConfig(name="m", verifier={"model": folder, "precision": precision, "device": "cpu", **cache})
    memory, decoder = estimate(config, "verifier"), load_verifier(config, read_architectures(config)).runner.decoder
    assert sum(map(uncompressed_bytes, matrices(decoder))) == pytest.approx(memory.weights, rel=0.03)
    assert decoder.cache.layers[0][:, :, :64].nbytes == memory.cache


def test_chat_says_when_there_is_no_server(run):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        assert f"the server at {address} is unavailable" in run("chat", "Hi", "--address", address)[0]


def test_bench_runs_in_process_at_each_concurrency(run, config, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"category": "qa", "turns": ["Why?", "And?"]}\n')
    sides = [f"--config={config}?speculation={mode}&ignore_eos=true&name={mode}" for mode in ("off", "drafter")]
    options = ["--prompts", prompts, "--concurrency=1", "--concurrency=3", "--max-tokens=12"]
    status, printed = run("bench", *sides, *options, "--output", tmp_path / "out")
    rows = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert (status, printed.count("drafter")) == (0, 4)
    totals = [(row["concurrency"], row["same_text"]) for row in rows if row["category"] == "all"]
    assert totals == [(1, 1), (1, 1), (3, 3), (3, 3)]


def test_bench_plots_its_run_beside_earlier_ones(run, config, tmp_path, one_round_a_step):
    def labels():
        return [text.text for text in ElementTree.parse(plot).iterfind(".//{*}text")]

    earlier, plot = tmp_path / "earlier.jsonl", tmp_path / "speed.svg"
    options = [f"--config={config}?ignore_eos=true&name=<a%26b>", "--category=qa", "--max-tokens=24", "--plot", plot]
    assert run("bench", *options, "--output", earlier)[0] == run("bench", *options, "--include", earlier)[0] == 0
    assert (labels().count("<a&b>"), {"earlier", "this run"} < set(labels())) == (2, True)
    assert run("bench", "--include", earlier, "--plot", plot) == (0, "")
    speed = json.loads(earlier.read_text().splitlines()[-1])["decode_tokens_per_second"]
    assert labels()[1:] == ["earlier", "<a&b>", f"{speed:.1f}"]
    assert "line 1: not valid JSON" in run("bench", "--include", config, "--plot", plot)[0]

    before = earlier.read_bytes(), plot.read_bytes()
    assert "No such file" in run("bench", f"--config={tmp_path}/typo.yaml", "--output", earlier, "--plot", plot)[0]
    assert (earlier.read_bytes(), plot.read_bytes()) == before


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_shows_a_clock_until_the_first_chunk(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    assert list(with_a_clock(iter("abc"), "encoding the media")) == ["a", "b", "c"]
    printed = capsys.readouterr()
    assert not printed.out
    assert ("encoding the media" in printed.err and "0:00:00" in printed.err) == is_terminal
