import errno
import hashlib
import io
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from specdec.cli.batch.lines import read_lines
from specdec.cli.batch.outputs import Output
from specdec.errors import InvalidRequestError
from tests.servers import write_config
from tests.video.clips import make_clip, make_image

LINES = [{"id": number, "prompt": f"é{number}"} for number in range(4)]


@pytest.fixture
def job(run, tmp_path, verifier, monkeypatch):
    """Runs these lines, in a folder that has no config."""
    monkeypatch.chdir(tmp_path)

    def job(lines, *options, model=("--model", verifier, "--drafter", "none")):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in/job.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        files = ["--input", "in/job.jsonl", "--output", "out.jsonl"]
        status, _ = run("generate", *model, *files, "--temperature", 0, "--max-tokens", 3, *options)
        return status, [json.loads(text) for text in (tmp_path / "out.jsonl").read_bytes().splitlines()]

    return job


@pytest.fixture
def answered(monkeypatch):
    """The numbers of the lines that get a record. A test empties it between runs."""
    numbers, add = [], Output.add
    monkeypatch.setattr(
        Output, "add", lambda output, line, record: numbers.append(line.number) or add(output, line, record)
    )
    return numbers


def cut(num_records, start=0):
    path = Path("out.jsonl")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[start : start + num_records]))


def test_openais_batch_format(job, engine):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 5},
        "/v1/completions": {"prompt": ["a", "b"], "n": 2},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 5},
        "/v1/embeddings": {"input": "Hi"},
    }
    status, records = job(
        [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    )
    assert "1 of 4 requests failed" in status
    assert [record["custom_id"] for record in records] == list(bodies)
    assert [record["response"]["status_code"] for record in records] == [200, 200, 200, 400]
    chat, text, response, _ = (record["response"]["body"] for record in records)
    expected = engine.generate("Hi", temperature=0, max_tokens=5).text
    assert ChatCompletion.model_validate(chat).choices[0].message.content == expected
    assert Response.model_validate(response).output_text == expected
    assert [choice.index for choice in Completion.model_validate(text).choices] == [0, 1, 2, 3]
    assert "url: expected" in records[3]["error"]["message"]


def test_an_interrupted_job_resumes_with_each_line_once(job, tmp_path, drafter, monkeypatch):
    lines = [{"id": number, "prompt": f"é{number}"} for number in range(6)]
    lines[1] |= {"model": drafter}
    lines[3] |= {"id": 2}
    lines[4] = {"prompt": "no id", "model": "/no/such/folder"}
    status, whole = job(lines)
    assert "2 of 6 requests failed" in status
    assert [record["line"] for record in whole] == [1, 2, 3, 4, 5, 6]
    assert (whole[1]["model"], whole[3]["error"]) == (drafter, "line 3 has the id 2 too")

    add = Output.add
    added = []

    def add_until_interrupted(output, line, record):
        if len(added) == 2:
            added.append("interrupted")
            raise KeyboardInterrupt
        added.append(line.number)
        add(output, line, record)

    monkeypatch.setattr(Output, "add", add_until_interrupted)
    assert len(job(lines)[1]) == 2
    with (tmp_path / "out.jsonl").open("ab") as file:
        file.write('{"line": 4, "text": "é'.encode()[:-1])
    status, resumed = job(lines, "--resume")
    assert "2 of 6 requests failed" in status
    assert added == [1, 3, "interrupted", 2, 4, 5, 6]
    assert [r | {"specdec": None} for r in resumed] == [r | {"specdec": None} for r in whole]

    status, kept = job([{"id": "other", "prompt": "a"}], "--resume")
    assert ("line 1 of out.jsonl is no record of this input" in status, kept) == (True, resumed)


def test_a_resumed_job_answers_again_just_the_lines_whose_request_has_changed(job, answered, engine, drafter):
    def schema(*names):
        properties = {name: {"const": 1} for name in names}
        return {"prompt": "a", "structured_outputs": {"json": {"properties": properties, "required": ["x", "y"]}}}

    def chat(content):
        return {"custom_id": "chat", "body": {"messages": [{"role": "user", "content": content}]}}

    own_limit = {"id": "own", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    _, first = job([*LINES[:3], own_limit, chat("Hi"), schema("x", "y"), "broken", LINES[0]])
    rewritten = {"max_tokens": 2, "seed": None, "messages": [{"content": "Hi", "role": "user"}], "id": "own"}
    lines = [LINES[0], LINES[1] | {"prompt": "new"}, LINES[2] | {"model": drafter}, rewritten, chat("Ho")]
    lines += [schema("y", "x"), LINES[3], {"id": "mended", "prompt": "a"}]
    answered.clear()
    status, second = job(lines, "--resume")
    assert (status, sorted(answered), second[0], second[3]) == (0, [2, 3, 5, 6, 7, 8], first[0], first[3])
    assert second[1]["token_ids"] == engine.generate(prompt="new", temperature=0, max_tokens=3).token_ids

    answered.clear()
    _, third = job(lines, "--resume", "--max-tokens", 1)
    assert (sorted(answered), len(third[0]["token_ids"]), third[3]) == ([1, 2, 3, 5, 6, 7, 8], 1, first[3])


def test_records_follow_their_lines_to_new_places_and_the_job_counts_as_finished(job, answered):
    job(LINES)
    cut(2)
    answered.clear()
    status, records = job([LINES[3], LINES[1], LINES[0]], "--resume")
    assert (status, answered) == (0, [1])
    assert [(record["line"], record["id"]) for record in records] == [(1, 3), (2, 1), (3, 0)]
    assert job(LINES[:1])[0] == 0


def test_a_job_resumes_with_the_same_model_from_any_folder_and_with_no_other(job, tmp_path, verifier, drafter):
    copy = shutil.copytree(verifier, tmp_path / "copy")
    _, first = job(LINES)
    cut(2)
    for options in ["--model", drafter], ["--model", drafter, "--seed", 1], ["--precision", "w8a8"]:
        status, kept = job(LINES, "--resume", *options)
        assert ("line 1 was answered by another model" in status, kept) == (True, first[:2])

    status, resumed = job(LINES[:3], "--resume", "--model", copy, "--drafter", drafter)
    assert (status, [record["id"] for record in resumed]) == (0, [0, 1, 2])
    assert [record["model"] for record in resumed] == [verifier, verifier, str(copy)]
    shutil.copytree(drafter, copy, dirs_exist_ok=True)
    cut(1, start=2)
    assert "weights, files or settings have changed" in job(LINES, "--resume", "--model", copy)[0]


def test_only_a_finished_jobs_output_is_replaced_unasked(job):
    job(LINES[:2])
    status, records = job(LINES)
    assert (status, len(records)) == (0, 4)
    cut(3)
    for lines in LINES, LINES[:3], [{"id": "other", "prompt": "a"}]:
        status, kept = job(lines)
        assert ("--resume" in status, "--overwrite" in status, kept) == (True, True, records[:3])
    assert "not both" in job(LINES, "--resume", "--overwrite")[0]
    status, records = job(LINES[3:], "--overwrite")
    assert (status, [record["id"] for record in records]) == (0, [3])


def test_a_second_job_on_one_output_stops(job, monkeypatch):
    job(LINES)
    cut(2, start=1)
    Path("out.jsonl").write_bytes(b"\n" + Path("out.jsonl").read_bytes())  # so the first job swaps the file
    refusals, add = [], Output.add

    def add_beside_other_jobs(output, line, record):
        add(output, line, record)
        monkeypatch.setattr(Output, "add", add)
        refusals.extend(job(LINES, *options)[0] for options in (["--resume"], ["--overwrite"], []))

    monkeypatch.setattr(Output, "add", add_beside_other_jobs)
    status, records = job(LINES, "--resume")
    assert refusals == ["specdec: another job is writing out.jsonl"] * 3
    assert (status, [record["id"] for record in records]) == (0, [0, 1, 2, 3])


@pytest.mark.parametrize("kind", ["link to another file system", "hard link", "mounted by itself"])
def test_a_deleted_record_is_put_back_in_the_same_file_with_the_same_mode(job, tmp_path, monkeypatch, kind):
    (tmp_path / "elsewhere").mkdir()
    (real := tmp_path / "elsewhere/real.jsonl").touch(0o640)
    (os.link if kind == "hard link" else os.symlink)(real, "out.jsonl")
    rename = os.replace

    def rename_within_a_file_system(source, target):
        if Path(target) == real and (kind == "mounted by itself" or real.parent not in Path(source).parents):
            raise OSError(errno.EBUSY if kind == "mounted by itself" else errno.EXDEV, "cannot rename")
        rename(source, target)

    monkeypatch.setattr(os, "replace", rename_within_a_file_system)
    job(LINES)
    cut(3, start=1)
    status, records = job(LINES, "--resume")
    assert (status, [record["id"] for record in records]) == (0, [0, 1, 2, 3])
    assert (real.samefile("out.jsonl"), real.stat().st_mode & 0o777) == (True, 0o640)
    assert list(real.parent.iterdir()) == [real]


def test_an_output_that_an_editor_has_saved_loses_no_record(job, answered):
    _, records = job(LINES)
    texts = Path("out.jsonl").read_text().splitlines()
    Path("out.jsonl").write_text("\r\n".join([texts[1], "", *texts[2:]]), encoding="utf-8-sig")
    answered.clear()
    assert (job(LINES, "--resume")[1][1:], answered) == (records[1:], [1])


@pytest.mark.parametrize("line_break", ["\r\n", "\r", "\r\r\n"])
def test_any_line_break_gives_the_same_lines(line_break):
    texts = [json.dumps(line, ensure_ascii=False) for line in LINES]
    clean = list(read_lines("\n".join(texts).encode(), {}))
    assert list(read_lines(line_break.join(texts).encode("utf-8-sig"), {})) == clean
    assert [line.fields["prompt"] for line in clean] == ["é0", "é1", "é2", "é3"]


@pytest.mark.parametrize("value", [LINES, LINES[0]])
def test_indented_json_is_refused_as_a_whole(value):
    with pytest.raises(InvalidRequestError, match="one JSON value over many lines"):
        list(read_lines(json.dumps(value, indent=2).encode(), {}))


def test_a_requests_digest_is_the_one_that_records_already_hold():
    [line] = read_lines(b'{"id": 1, "prompt": "a"}', {"max_tokens": 3, "video": {}})
    assert line.request_digest == hashlib.sha256(b'[null, {"max_tokens": 3, "prompt": "a"}]').hexdigest()[:16]


def test_the_output_may_be_a_pipe(run, verifier, tmp_path):
    (tmp_path / "job.jsonl").write_text('{"prompt": "a", "max_tokens": 1}')
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        text = threads.submit(pipe.read_text)
        assert run("generate", "--model", verifier, "--input", tmp_path / "job.jsonl", "--output", pipe)[0] == 0
    assert len(json.loads(text.result())["token_ids"]) == 1


def test_media_by_path_and_a_model_for_each_line(job, tmp_path, verifier, video_model, decoding_in_process, answered):
    models = [
        {"name": "text", "verifier": {"model": verifier}},
        {"name": "eyes", "verifier": {"model": video_model("smolvlm")}},
    ]
    config = write_config(tmp_path, {"models": models})
    (tmp_path / "in").mkdir()
    (clip := tmp_path / "in/my clip.mp4").write_bytes(make_clip(4))
    parts = [
        {"type": "video", "video": "my clip.mp4"},
        {"type": "video_url", "video_url": {"url": clip.as_uri()}},
        {"type": "video", "video": "gone.mp4"},
        {"type": "video_url", "video_url": {"url": "http://127.0.0.1:1/clip.mp4"}},
        {"type": "text", "text": "Hi"},
    ]
    lines = [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
    _, (by_path, by_url, gone, remote, text) = job(lines, model=("--config", config))
    assert (by_path["model"], text["model"], by_path["token_ids"]) == ("eyes", "text", by_url["token_ids"])
    assert "there is no file 'gone.mp4'" in gone["error"]
    assert "nothing is fetched" in remote["error"]

    answered.clear()
    clip.write_bytes(make_clip(2))
    (tmp_path / "in/gone.mp4").write_bytes(make_clip(4))
    _, resumed = job(lines, "--resume", model=("--config", config))
    assert (answered, resumed[2]["token_ids"]) == ([1, 2, 3], by_path["token_ids"])
    clip.unlink()
    assert job(lines, "--resume", model=("--config", config))[1] == resumed


def test_frames_by_path_are_read_and_watched(job, tmp_path, video_model, decoding_in_process, answered):
    (tmp_path / "in").mkdir()
    for seed in range(2):
        (tmp_path / f"in/{seed}.png").write_bytes(make_image(seed=seed))
    lines = [{"messages": [{"role": "user", "content": [{"type": "video", "video": ["0.png", "1.png"]}]}]}]
    model = "--model", video_model("smolvlm"), "--drafter", "none"
    _, [record] = job(lines, model=model)
    assert record["specdec"]["video"]["timestamps"] == [0, 0.5]
    answered.clear()
    (tmp_path / "in/1.png").write_bytes(make_image(seed=2))
    job(lines, "--resume", model=model)
    assert answered == [1]


def test_the_input_is_never_overwritten(run, verifier, tmp_path, monkeypatch):
    (path := tmp_path / "job.jsonl").write_text('{"prompt": "a"}')
    assert "would overwrite" in run("generate", "--model", verifier, "--input", path, "--output", path)[0]
    with path.open() as redirected:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.FileIO(redirected.fileno(), closefd=False)))
        assert "would overwrite" in run("generate", "--model", verifier, "--output", path)[0]
