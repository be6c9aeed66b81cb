import json
from xml.etree import ElementTree

import pytest

from specdec.bench import passes
from specdec.bench.compare import Wave, compare, summarize
from specdec.bench.prompts import Prompt, by_category, read_prompts
from specdec.bench.sides import Measurement, Piece, Side
from specdec.config import ModelConfig
from specdec.errors import InvalidRequestError
from specdec.plan.checks import read_architectures
from specdec.plan.memory import estimate
from specdec.worker.loading import load_verifier
from tests.checkpoints import save_checkpoint
from tests.servers import write_config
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


def test_plan_passes_a_good_config_and_names_a_bad_one(run, config, verifier, tmp_path):
    status, printed = run("plan", config)
    assert (status, printed.splitlines()[-1]) == (0, f"{config} is valid")
    write_config(tmp_path, {"models": [{"name": "a", "verifier": {"model": verifier}, "context_length": 999}]})
    assert "context_length is 999, past the model's 256" in run("plan", config)[0]
    assert "No such file" in run("plan", tmp_path / "missing.yaml")[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "w8a8", "w4a8", "nf4"])
def test_the_estimate_is_what_the_tensors_take(tmp_path, precision):
    folder = save_checkpoint(tmp_path, vocab_size=288, hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    config = ModelConfig(
        name="m", verifier={"model": folder, "precision": precision, "device": "cpu", "cache_tokens": 64}
    )
    memory, decoder = estimate(config, "verifier"), load_verifier(config, read_architectures(config)).runner.decoder
    assert sum(t.nbytes for matrix in matrices(decoder) for t in matrix.tensors) == pytest.approx(
        memory.weights, rel=0.03
    )
    assert decoder.cache.layers[:, :, :, :64].nbytes == memory.cache_per_token * memory.cache_tokens


def test_chat_says_when_there_is_no_server(run):
    assert "the server at 127.0.0.1:1 is unavailable" in run("chat", "Hi", "--address", "127.0.0.1:1")[0]


def test_bench_runs_in_process_at_each_concurrency(run, config, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"category": "qa", "turns": ["Why?", "And?"]}\n')
    sides = [f"--config={config}?speculation={mode}&ignore_eos=true&name={mode}" for mode in ("off", "drafter")]
    options = ["--prompts", prompts, "--concurrency=1", "--concurrency=3", "--max-tokens=12"]
    status, printed = run("bench", *sides, *options, "--output", tmp_path / "out")
    rows = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert (status, printed.count("drafter")) == (0, 4)
    assert [(row["concurrency"], row["same_text"]) for row in rows if row["category"] == "all"] == [(1, 1)] * 2 + [
        (3, 3)
    ] * 2


def test_bench_plots_its_run_beside_earlier_ones(run, config, tmp_path):
    def labels():
        return [text.text for text in ElementTree.parse(plot).iterfind(".//{*}text")]

    earlier, plot = tmp_path / "earlier.jsonl", tmp_path / "speed.svg"
    options = [f"--config={config}?ignore_eos=true&name=<a%26b>", "--category=qa", "--max-tokens=4", "--plot", plot]
    assert run("bench", *options, "--output", earlier)[0] == run("bench", *options, "--include", earlier)[0] == 0
    assert (labels().count("<a&b>"), {"earlier", "this run"} < set(labels())) == (2, True)
    assert run("bench", "--include", earlier, "--plot", plot) == (0, "")
    speed = json.loads(earlier.read_text().splitlines()[-1])["decode_tokens_per_second"]
    assert labels()[1:] == ["earlier", "<a&b>", f"{speed:.1f}"]
    assert "line 1: not valid JSON" in run("bench", "--include", config, "--plot", plot)[0]


def test_the_passes_benchmark_has_a_line_for_each_row_count(verifier, capsys):
    passes.main(verifier, rows=[1, 3], context=20, probe_mebibytes=1)
    _, _, *table = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in table] == [["bf16", "1"], ["bf16", "3"]]


def test_the_sides_take_turns():
    order = []

    def side(name):
        return Side(name, lambda request: order.append(name) or [Piece("x", 1)], {})

    list(compare([side("a"), side("b")], {"qa": [Prompt("qa", "?")] * 3}, 1, {}))
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"


def test_the_figures_follow_their_definitions():
    def counts(*numbers):
        return dict(zip(["verifier_passes", "drafted_tokens", "accepted_tokens"], numbers, strict=True))

    waves = [
        Wave("qa", 5, [Measurement("a", 11, counts(4, 9, 7), 1, 2), Measurement("b", 21, counts(12, 23, 9), 2, 3)])
    ]
    baseline = [Wave("qa", 1, [Measurement(text, 1, {}, 1, 0) for text in "ac"])]
    row = summarize(2, "qa", "side", waves, baseline)
    assert (row.first_token_seconds, row.decode_tokens_per_second, row.total_tokens_per_second) == (1.5, 6, 6.4)
    assert (row.tokens_per_pass, row.acceptance, row.same_text) == (2, 0.5, 1)


def test_prompts_are_spread_over_spec_benchs_tasks(tmp_path):
    questions = [{"category": "writing" if n < 5 else "math", "turns": [str(n)]} for n in range(10)]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, questions)))
    assert by_category(read_prompts(path), 2) == {"conversation": [Prompt("conversation", text) for text in "27"]}
    path.write_text('\n{"category": "qa", "turns": "Why?"}')
    with pytest.raises(InvalidRequestError, match="line 2: expected"):
        read_prompts(path)
