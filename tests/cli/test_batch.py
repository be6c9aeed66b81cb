import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from specdec.cli.batch.outputs import Output
from tests.servers import write_config
from tests.video.clips import make_clip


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


def test_media_by_path_and_a_model_for_each_line(job, tmp_path, verifier, video_model, decoding_in_process):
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


def test_the_input_is_never_overwritten(run, verifier, tmp_path):
    (path := tmp_path / "job.jsonl").write_text('{"prompt": "a"}')
    assert "would overwrite" in run("generate", "--model", verifier, "--input", path, "--output", path)[0]
