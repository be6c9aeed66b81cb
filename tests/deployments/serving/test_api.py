"""The real `serve run`, with both placements, through real clients."""

import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection, IncompleteRead

import grpc
import httpx
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from specdec import AsyncClient, Client, errors
from specdec.api import inference_pb2 as pb
from specdec.api.inference_pb2_grpc import InferenceStub
from specdec.api.protobuf import decode_reply
from specdec.api.reply import join
from tests.replies import content
from tests.servers import BIN, KEY, MAX_REQUEST_BYTES, metric
from tests.waiting import eventually

HELLO = [{"role": "user", "content": "안녕 👋"}]
SAMPLED = {"max_tokens": 40, "temperature": 0.8, "seed": 7, "logprobs": True, "top_logprobs": 2}
ENDLESS = {"model": "single", "ignore_eos": True}


def post(http, **fields):
    return http.post("/v1/chat/completions", content=json.dumps({"messages": HELLO, "max_tokens": 5} | fields))


def test_start_up_says_where_to_connect(server, client, http):
    assert f"gRPC on {server.address}, OpenAI API on {server.url}/v1. Try: specdec chat" in server.log.read_text()
    assert (
        client.list_models()
        == [model["id"] for model in http.get("/v1/models").json()["data"]]
        == ["tiny", "single", "video"]
    )


@pytest.mark.parametrize("model", ["tiny", "single"])
def test_grpc_replies_are_those_of_plain_decoding_in_process(client, engine, model):
    expected = content(engine.generate(HELLO, **SAMPLED, speculation="off"))
    request = SAMPLED | {"model": model, "speculation": "drafter"}
    for reply in client.generate(HELLO, **request), join(list(client.stream(HELLO, **request))):
        assert replace(content(reply), model="tiny", system_fingerprint=expected.system_fingerprint) == expected
        assert reply.specdec.accepted_tokens > 0


def test_every_field_crosses_grpc(client, engine):
    request = SAMPLED | {"prompt_token_ids": [5, 6], "min_tokens": 3, "stop": ["zz"], "stop_token_ids": [9]}
    request |= {"top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": -(2**63), "logit_bias": {8: 1.5}, "ignore_eos": True}
    request |= {"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "verification": "exact"}
    request |= {"speculation": "drafter", "draft_tokens": 2}
    assert client.generate(**request) == engine.generate(**request)


def test_concurrent_async_streams_equal_their_solo_runs(server, engine):
    async def run():
        async with AsyncClient(server.address, api_key=KEY) as client:

            async def streamed(seed):
                return join([chunk async for chunk in client.stream(HELLO, **SAMPLED | {"seed": seed})])

            return await asyncio.gather(client.generate(HELLO, **SAMPLED | {"seed": 0}), *map(streamed, range(1, 16)))

    expected = [content(engine.generate(HELLO, **SAMPLED | {"seed": seed})) for seed in range(16)]
    assert list(map(content, asyncio.run(run()))) == expected


def test_the_openai_client_gets_the_same_reply(official, engine):
    chat = official.chat.completions
    expected = engine.generate(HELLO, **SAMPLED)
    reply = chat.create(model="tiny", messages=HELLO, **SAMPLED, extra_body={"speculation": "drafter"})
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [entry.logprob for entry in choice.logprobs.content] == [entry.logprob for entry in expected.logprobs]
    assert (reply.usage.total_tokens, reply.specdec["seed"]) == (expected.usage.total_tokens, 7)
    assert reply.system_fingerprint == expected.system_fingerprint

    *chunks, last = chat.create(
        model="tiny", messages=HELLO, **SAMPLED, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", choice.finish_reason)
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_stream_ends_with_statistics_and_done(http):
    *_, last, done, _ = post(http, stream=True).text.split("\n\n")
    assert done == "data: [DONE]"
    assert json.loads(last.removeprefix("data: "))["specdec"]["verifier_passes"] > 0


def test_continuous_usage_counts_with_every_chunk(official):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"max_tokens": 500, "stream": True, "stream_options": options, "extra_body": {"ignore_eos": True}}
    counts = [
        chunk.usage.completion_tokens for chunk in official.completions.create(model="single", prompt="Hi", **fields)
    ]
    assert counts == sorted(counts)
    assert 0 < counts[0] < counts[-1] == 500


def test_nulls_and_fields_that_change_nothing_are_accepted(http):
    extras = {"user": "me", "n": 1, "tools": [], "stop": None, "top_p": None, "functions": None, "store": False}
    reply = post(http, **extras, max_tokens=None, max_completion_tokens=3, ignore_eos=True)
    assert reply.json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"logit_bias": {"258": 1}}, 400, "vocabulary of 258"),
        ({"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        ({"n": 0}, 400, "n: "),
        ({"\ud800": 1}, 400, ""),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, "context of 256"),
        ({"model": "huge"}, 404, "huge"),
        ({"user": "x" * MAX_REQUEST_BYTES}, 413, f"limit of {MAX_REQUEST_BYTES}"),
    ],
)
def test_http_errors(http, fields, status, named, stream):
    response = post(http, **fields, stream=stream)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 50_000])
def test_a_body_that_is_no_json_object_gets_400(http, body):
    assert http.post("/v1/chat/completions", content=body).status_code == 400


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"prompt_token_ids": [-1]}, "INVALID_ARGUMENT", "prompt_token_ids"),
        ({"prompt_token_ids": [258]}, "INVALID_ARGUMENT", "vocabulary"),
        ({"prompt": "x", "max_tokens": 0}, "INVALID_ARGUMENT", "max_tokens"),
        ({"prompt": "x", "temperature": float("nan")}, "INVALID_ARGUMENT", "temperature"),
        (
            {"messages": [{"role": "user", "parts": [{"video": b"x"}]}], "model": "tiny"},
            "INVALID_ARGUMENT",
            "text only",
        ),
        ({"messages": [{"role": "user", "parts": [{}]}]}, "INVALID_ARGUMENT", "messages.0"),
        ({"prompt": "x", "model": "huge"}, "NOT_FOUND", "huge"),
    ],
)
def test_grpc_errors_leave_a_running_stream_untouched(server, client, engine, fields, code, named):
    request = {"max_tokens": 60, "ignore_eos": True, "seed": 0, "speculation": "off"}
    running = client.stream(HELLO, **request)
    first = next(running)
    with grpc.insecure_channel(server.address) as channel:
        stub, metadata = InferenceStub(channel), [("authorization", f"Bearer {KEY}")]
        for call in stub.Generate, lambda *args, **options: next(stub.GenerateStream(*args, **options)):
            with pytest.raises(grpc.RpcError) as caught:
                call(pb.GenerateRequest(**fields), metadata=metadata)
            assert caught.value.code().name == code
            assert named in caught.value.details()
    assert join([first, *running]).token_ids == engine.generate(HELLO, **request).token_ids


@pytest.mark.parametrize("key", [None, "wrong"])
def test_both_protocols_need_the_key_but_probes_do_not(server, key, monkeypatch):
    monkeypatch.delenv("SPECDEC_API_KEY", raising=False)
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {key}"} if key else {}) as http:
        assert [post(http).status_code, http.get("/v1/models").status_code, http.get("/metrics").status_code] == [
            401
        ] * 3
        assert http.get("/health").status_code == 200
    with Client(server.address, api_key=key) as client:
        for call in client.list_models, lambda: client.generate("Hi"), lambda: next(client.stream("Hi")):
            with pytest.raises(errors.AuthenticationError):
                call()


def test_the_service_is_found_by_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        assert "specdec.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_client_that_leaves_gives_up_its_place(server, client, http):
    def has_room():
        return client.generate("Hi", **ENDLESS, max_tokens=1).finish_reason == "length"

    stream = client.stream("Hi", **ENDLESS)
    next(stream)
    stream.close()
    assert has_room()
    with http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True, **ENDLESS}) as response:
        next(response.iter_lines())
    assert has_room()
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/chat/completions", json={"messages": HELLO, **ENDLESS}, timeout=0.5)
    assert has_room()


@pytest.mark.parametrize("leaves", [True, False])
def test_a_grpc_client_that_stops_reading_gives_up_its_place(server, http, leaves):
    """Ray's own proxy misses a client that leaves during a write."""
    request = pb.GenerateRequest(prompt="Hi", logprobs=True, top_logprobs=20, **ENDLESS)
    narrow_window = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, narrow_window) as channel:
        start = metric(http, "generated_tokens_total")
        stub, metadata = InferenceStub(channel), [("authorization", f"Bearer {KEY}")]
        call = stub.GenerateStream(request, metadata=metadata)
        eventually(lambda: metric(http, "generated_tokens_total") > start + 300, 60)
        if leaves:
            call.cancel()
        # On the same connection, which the server would otherwise drop first on a slow machine.
        reply = stub.Generate(pb.GenerateRequest(prompt="Hi", max_tokens=1, **ENDLESS), metadata=metadata, timeout=120)
        assert decode_reply(reply).finish_reason == "length"
        with pytest.raises(grpc.RpcError, match="cancelled" if leaves else "unread"):
            list(call)


def test_an_http_client_that_stops_reading_gives_up_its_place(server, client):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20, **ENDLESS}
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.sock = socket.socket()
        # With loopback's large segments, the kernel would take megabytes of the reply before any counted as unread.
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        connection.sock.settimeout(60)
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        assert client.generate("Hi", **ENDLESS, max_tokens=1).finish_reason == "length"
        with pytest.raises(IncompleteRead):
            response.read()


def test_a_full_queue_refuses_and_then_drains(client, http):
    occupant = client.stream("Hi", **ENDLESS)
    next(occupant)
    with ThreadPoolExecutor(17) as pool:
        futures = [pool.submit(post, http, **ENDLESS) for _ in range(17)]
        eventually(lambda: any(future.done() for future in futures))
        with pytest.raises(errors.QueueFullError, match="16 requests are waiting"):
            client.generate("Hi", **ENDLESS)
        occupant.close()
    assert sorted(future.result().status_code for future in futures) == [200] * 16 + [429]


def test_specdec_chat_and_bench_reach_the_server(server, engine, tmp_path):
    def specdec(*arguments):
        command = [BIN / "specdec", *arguments]
        return subprocess.run(command, env={"SPECDEC_API_KEY": KEY}, capture_output=True, check=True).stdout

    printed = specdec("chat", "Hi", "--address", server.address, "--seed", "1", "--max-tokens", "20")
    assert printed.decode() == engine.generate("Hi", seed=1, max_tokens=20).text + "\n"

    sides = [f"--url={server.url}?model=single&speculation={mode}&name={mode}" for mode in ("off", "drafter")]
    specdec("bench", *sides, "--api-key", KEY, "--per-category=1", "--max-tokens=16", "--output", tmp_path / "out")
    *_, off, drafting = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (off["side"], off["category"], off["tokens_per_pass"]) == ("off", "all", 1)
    assert drafting["tokens_per_pass"] > 1
    assert drafting["same_text"] == drafting["requests"] == 6


def test_without_an_admin_key_no_route_changes_weights_or_adapters(http, verifier):
    for route in "/update_weights_from_disk", "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        assert http.post(route, json={"model": "tiny", "model_path": verifier}).status_code == 404
