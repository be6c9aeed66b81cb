"""What a rehearsal asks of a server."""

import base64
import json

from tests.video.clips import make_clip


def about_a_1080p_clip(**fields):
    clip = base64.b64encode(make_clip(4, width=1920, height=1080)).decode()
    video = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{clip}"}}
    return {"messages": [{"role": "user", "content": [video, {"type": "text", "text": "What is this?"}]}], **fields}


def check_that_a_stream_outlives(disturb, http, request):
    """The reply must be long enough to be still open at its first token."""

    def logprobs(lines):
        for line in lines:
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                assert "error" not in chunk, chunk
                [choice] = chunk["choices"]
                yield from (choice.get("logprobs") or {}).get("content", ())

    request = request | {"seed": 1, "ignore_eos": True, "logprobs": True, "stream": True}
    drafted = request | {"speculation": "drafter", "draft_tokens": 2}
    with http.stream("POST", "/v1/chat/completions", json=drafted) as reply:
        assert reply.status_code == 200, reply.read()
        tokens = logprobs(reply.iter_lines())
        first = next(tokens)
        disturb()
        disturbed = [first, *tokens]
    assert len(disturbed) == request["max_tokens"]
    plain = http.post("/v1/chat/completions", json=request | {"speculation": "off"})
    assert disturbed == list(logprobs(plain.iter_lines()))
