"""Completions, video, metrics, logs and live settings, on the real server."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import grpc
import jsonschema
import openai
import pytest

from specdec import Engine, errors
from specdec.api import inference_pb2 as pb
from specdec.api.inference_pb2_grpc import InferenceStub
from specdec.api.protobuf import encode_request
from specdec.api.request import make_request
from tests.engine.test_video import CLIP, question
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.servers import KEY, MAX_REQUEST_BYTES, metric
from tests.video.clips import make_clip
from tests.waiting import eventually

WATCHING = {"max_tokens": 12, "seed": 3, "logprobs": True, "ignore_eos": True, "video": {"fps": 2}}


@pytest.fixture(scope="module")
def watched(watcher, decoding_in_process):
    with Engine(watcher, name="video") as engine:
        return engine.generate(question(), **WATCHING, speculation="off")


@pytest.mark.parametrize(
    "asked", [{"prompt": "Once upon", "echo": True}, {"messages": question()}], ids=["text", "video"]
)
def test_a_group_of_real_processes_matches_one_rank_and_keeps_the_promise(client, watcher, decoding_in_process, asked):
    """tests/parallel/test_tensor_parallel.py has every size and precision."""
    request = asked | WATCHING | {"model": "video", "top_logprobs": 1, "prompt_cache_key": "group"}
    plain = client.generate(**request, speculation="off")
    drafted = client.generate(**request, speculation="drafter", draft_tokens=3)
    with Engine(watcher | {"tensor_parallel": 1}, name="video") as engine:
        whole = engine.generate(**request)
    assert content(drafted) == content(plain) == content(whole)
    assert drafted.specdec.accepted_tokens > 0
    assert plain.system_fingerprint == whole.system_fingerprint


def test_completions_take_several_prompts_and_echo_them(official, engine):
    prompts, fields = [[40, 41, 42], [50, 51]], {"max_tokens": 4, "seed": 5, "n": 2, "echo": True}
    reply = official.completions.create(model="tiny", prompt=prompts, logprobs=1, **fields)
    expected = [c for p in prompts for c in engine.generate(prompt_token_ids=p, logprobs=True, **fields).choices]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(c.text for c in expected))
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs == [entry.logprob for entry in expected[0].prompt_logprobs + expected[0].logprobs]
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0], logprobs.text_offset[:3]) == (None, None, [0, 1, 2])
    assert reply.usage.prompt_tokens == 5

    *chunks, last = official.completions.create(
        model="tiny", prompt=prompts, stream=True, stream_options={"include_usage": True}, **fields
    )
    texts = ["".join(c.choices[0].text for c in chunks if c.choices[0].index == index) for index in range(4)]
    assert (texts, last.usage.total_tokens) == ([c.text for c in expected], reply.usage.total_tokens)
    assert (
        official.completions.create(model="tiny", prompt="Hi", extra_body={"ignore_eos": True}).usage.completion_tokens
        == 16
    )


def test_a_reply_is_scored_to_the_same_bits_over_http_and_grpc(official, client):
    extra = {"return_token_ids": True, "speculation": "drafter"}
    messages = [{"role": "user", "content": "Hi"}]
    reply = official.chat.completions.create(
        model="tiny", messages=messages, max_tokens=20, temperature=0.7, logprobs=True, extra_body=extra
    )
    [choice], start = reply.choices, len(reply.prompt_token_ids)
    token_ids, sampled = reply.prompt_token_ids + choice.token_ids, [entry.logprob for entry in choice.logprobs.content]
    scored = official.completions.create(
        model="tiny", prompt=token_ids, max_tokens=0, extra_body={"prompt_logprobs": 0}
    )
    assert [
        entry["logprob"] for place in scored.choices[0].prompt_logprobs[start:] for entry in place.values()
    ] == sampled
    over_grpc = client.generate(prompt_token_ids=token_ids, max_tokens=0, prompt_logprobs=0, return_token_ids=True)
    assert (over_grpc.prompt_token_ids, [e.logprob for e in over_grpc.prompt_logprobs[start:]]) == (token_ids, sampled)


def test_a_reply_that_is_sent_in_parts_is_one_json_value(official):
    reply = official.completions.create(model="tiny", prompt="x" * 200, echo=True, logprobs=2, n=32, max_tokens=1)
    assert [len(choice.logprobs.tokens) for choice in reply.choices] == [201] * 32


def test_a_reply_can_be_sent_back_as_it_came(official):
    messages = [{"role": "user", "content": "Hi"}]
    reply = official.chat.completions.create(model="tiny", messages=messages, max_completion_tokens=3, n=2)
    messages += [reply.choices[1].message.model_dump(), *messages]
    assert official.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage.completion_tokens == 1
    assert official.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="Not Found"):
        official.embeddings.create(model="tiny", input="Hi")


def test_both_protocols_give_the_same_json_choices_and_echoes(official, client, engine):
    request = with_schema(SCHEMA) | {"seed": 2, "n": 2, "echo": True, "token_origins": True, "speculation": "off"}
    assert client.generate(**request) == engine.generate(**request)
    response_format = {"type": "json_schema", "json_schema": {"name": "fruit", "strict": True, "schema": SCHEMA}}
    reply = official.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "Hi"}], response_format=response_format
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


def test_a_clip_gets_the_same_reply_over_both_protocols(client, http, watched):
    reply = client.generate(question(), **WATCHING, speculation="drafter")
    assert content(reply) == content(watched)
    assert (reply.specdec.video.tokens, reply.specdec.video.kept_tokens, reply.specdec.drafted_tokens > 0) == (
        96,
        9,
        True,
    )

    messages = question()
    messages[0]["content"][0] = {
        "type": "video_url",
        "video_url": {"url": f"data:video/mp4;base64,{base64.b64encode(CLIP).decode()}"},
    }
    body = http.post("/v1/chat/completions", json={"messages": messages, **WATCHING}).json()
    assert (body["choices"][0]["message"]["content"], body["specdec"]["video"]) == (
        watched.text,
        asdict(reply.specdec.video),
    )


def test_health_and_text_are_answered_while_a_clip_is_being_decoded(server, client, http):
    clip = question(("video", make_clip(4, seed=99)))
    decoders = server.decoders()
    with ThreadPoolExecutor(1) as pool:
        try:
            for decoder in decoders:
                decoder.suspend()
            reply = pool.submit(client.generate, clip, **WATCHING)
            eventually(lambda: metric(http, "waiting_sequences", model="video") == 1, 60)
            assert http.get("/health").status_code == 200
            assert client.generate("Hi", model="video", max_tokens=2).token_ids
            assert not reply.done()
        finally:
            for decoder in decoders:
                decoder.resume()
    assert reply.result().specdec.video.tokens


def test_a_request_outlives_the_process_that_decodes_its_clip(server, client, http, start_bystander):
    clip = question(("video", make_clip(4, seed=98)))
    bystander = start_bystander()
    [decoder] = server.decoders()
    decoder.suspend()
    with server.slowed(), ThreadPoolExecutor(1) as pool:
        reply = pool.submit(client.generate, clip, **WATCHING)
        eventually(lambda: metric(http, "waiting_sequences", model="video") == 1, 60)
        decoder.kill()
    assert content(reply.result()) == content(client.generate(clip, **WATCHING, prompt_cache_key="another"))
    bystander.check()


def test_a_clip_at_the_size_limit_works_and_one_byte_more_is_refused(client, watched):
    def padded(size):
        """An MP4 file may hold a `free` box of any size."""
        return question(("video", CLIP + size.to_bytes(4) + b"free" + bytes(size - 8)))

    overhead = encode_request(make_request(padded(10**7), WATCHING)).ByteSize() - 10**7
    assert content(client.generate(padded(MAX_REQUEST_BYTES - overhead), **WATCHING)) == content(watched)
    with pytest.raises(errors.RequestTooLargeError, match=f"{MAX_REQUEST_BYTES + 1} bytes"):
        client.generate(padded(MAX_REQUEST_BYTES - overhead + 1), **WATCHING)


def test_specdec_chat_asks_about_a_clip_in_colour(run, server, watched, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_API_KEY", KEY)
    (clip := tmp_path / "clip.mp4").write_bytes(CLIP)
    options = ["--address", server.address, "--fps", 2, "--seed", 3, "--max-tokens", 12, "--speculation", "drafter"]
    status, printed = run("chat", "--video", clip, "What happens here?", "--color", *options)
    assert (status, "\x1b[32m" in printed) == (0, True)
    assert watched.text.startswith(re.sub(r"\x1b\[\d+m", "", printed).removesuffix("\n"))


def test_a_deadline_cancels_its_request(server, http):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        request = pb.GenerateRequest(model="single", prompt="Hi", ignore_eos=True)
        InferenceStub(channel).Generate(request, timeout=0.5, metadata=[("authorization", f"Bearer {KEY}")])
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: metric(http, "running_sequences") == metric(http, "cache_use_ratio") == 0)


def test_a_request_is_counted_and_logged_without_its_words(server, client, http):
    names = "generated_tokens_total", "accepted_tokens_total", "first_token_seconds_count", "requests_total"
    before = [metric(http, name) for name in names]
    reply = client.generate("secret words", max_tokens=77, ignore_eos=True, speculation="drafter")
    assert [metric(http, name) - old for name, old in zip(names, before, strict=True)] == [
        77,
        reply.specdec.accepted_tokens,
        1,
        1,
    ]
    assert metric(http, "accepted_tokens_total", source="drafter", depth="1") > 0
    with pytest.raises(errors.InvalidRequestError):
        client.generate("secret words" * 30)
    eventually(lambda: "completion_tokens=77 " in server.log.read_text())
    assert "secret" not in server.log.read_text()
    assert "InvalidRequestError:" not in server.log.read_text()  # as a traceback would end


def test_a_refusal_is_logged_with_its_id_and_reason(server, http):
    http.post("/v1/completions", json={"prompt": "Hi", "n": 999}, headers={"x-request-id": "order-66"})
    eventually(lambda: re.search("id='order-66' status=InvalidRequestError .*reason=.n: ", server.log.read_text()))


def test_user_config_changes_settings_without_a_reload_until_it_is_removed(server, client):
    num_loads = server.log.read_text().count("specdec: load")
    settings = {"models": {"tiny": {"speculation": "drafter", "draft_tokens": 1}}, "limits": {"max_choices": 9}}
    server.deploy({"name": "router", "user_config": settings})
    eventually(lambda: "user_config is applied" in server.log.read_text(), 60)
    statistics = client.generate("Hi", max_tokens=30, ignore_eos=True).specdec
    assert 0 < statistics.verifier_passes - statistics.drafted_tokens <= 2
    with pytest.raises(errors.InvalidRequestError, match="limit of 9"):
        client.generate("Hi", n=10)

    server.deploy()
    eventually(lambda: "user_config is removed" in server.log.read_text(), 60)
    assert len(client.generate("Hi", n=10, max_tokens=1).choices) == 10
    assert server.log.read_text().count("specdec: load") == num_loads
