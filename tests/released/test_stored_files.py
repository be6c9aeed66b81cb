"""What commit 482c294 wrote into `stored/`, from a tiny model with random weights. The files are never written anew.

specdec quantize tiny --output quantized --bits 5.5 --tokens 512
specdec generate --model quantized --drafter none --temperature 0 --max-tokens 6 \
    --input questions.jsonl --output answers.jsonl
specdec bench --category qa --concurrency 1 --concurrency 2 --max-tokens 16 --output speeds.jsonl, with two sides
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from specdec import Engine
from specdec.bench.report import read_results

STORED = Path(__file__).with_name("stored")
ANSWERS = (STORED / "answers.jsonl").read_bytes().splitlines(keepends=True)


@pytest.fixture
def job(run, tmp_path, monkeypatch):
    """Runs the stored job on an output that holds these texts."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def job(texts, *options, model="quantized"):
        (output := Path("answers.jsonl")).write_bytes(b"".join(texts))
        settings = ["--model", model, "--drafter", "none", "--temperature", 0, "--max-tokens", 6]
        status, _ = run("generate", *settings, "--input", "questions.jsonl", "--output", output, *options)
        return status, output.read_bytes().splitlines(keepends=True)

    return job


def test_the_checkpoint_gives_the_tokens_and_logprobs_that_it_gave():
    stored = json.loads(ANSWERS[1])
    with Engine({"model": str(STORED / "quantized"), "device": "cpu"}) as engine:
        reply = engine.generate(prompt="Il était une fois", logprobs=True, temperature=0, max_tokens=6)
    assert reply.token_ids == stored["token_ids"]
    expected = [entry["logprob"] for entry in stored["logprobs"]]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_batch_output_resumes_with_every_record_as_it_was(job):
    assert job(ANSWERS, "--resume") == (
        "specdec: 2 of 6 requests failed; see `error` in their lines of output",
        ANSWERS,
    )

    _, resumed = job([*ANSWERS[1:5], ANSWERS[5][:40]], "--resume")
    assert resumed[1:5] == ANSWERS[1:5]
    for index in 0, 5:
        new, old = json.loads(resumed[index]), json.loads(ANSWERS[index])
        assert (new["id"], new["text"], new["token_ids"]) == (old["id"], old["text"], old["token_ids"])
    assert job(resumed, "--resume")[1] == resumed


def test_a_batch_output_that_two_jobs_wrote_at_once_resumes(job):
    assert job([*ANSWERS[:3], *ANSWERS[1:]], "--resume")[1] == ANSWERS


def test_a_batch_output_resumes_with_its_model_under_any_name_and_with_no_other(job, verifier):
    status, kept = job(ANSWERS[:2], "--resume", model=verifier)
    assert ("line 1 was answered by another model, 'quantized'" in status, kept) == (True, ANSWERS[:2])
    for move in shutil.copytree, shutil.move:
        status, kept = job(ANSWERS, "--resume", model=move("quantized", move.__name__))
        assert ("2 of 6 requests failed" in status, kept) == (True, ANSWERS)


def test_a_batch_output_is_replaced_only_if_its_job_finished(job):
    status, kept = job(ANSWERS[:4])
    assert ("did not finish" in status, kept) == (True, ANSWERS[:4])
    assert [json.loads(text)["job"]["lines"] for text in job(ANSWERS)[1]] == [6] * 6


def test_benchmark_results_open_with_every_figure(run, tmp_path):
    path = STORED / "speeds.jsonl"
    rows = [json.loads(text) for text in path.read_bytes().splitlines()]
    summaries = [asdict(summary) for summary in read_results(path)]
    assert [{name: summary[name] for name in rows[0]} for summary in summaries] == rows
    assert run("bench", "--include", path, "--plot", tmp_path / "speed.svg") == (0, "")
    assert ">auto<" in (tmp_path / "speed.svg").read_text()
