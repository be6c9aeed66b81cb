"""`specdec serve MODEL` with a real small model, under the clients that agents use."""

import json
from pathlib import Path

import anthropic
import grpc
import httpx
import openai
import pydantic
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from specdec import Client
from tests.servers import KEY, SPECDEC_SERVE, descendants, serve_run
from tests.templates import WEATHER, real_template

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ORIGIN = "https://app.example"
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
FUNCTION = WEATHER["function"]
# So small a model has not learnt to call, so it is made to.
FORCED = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
GREEDY = {"model": MODEL, "temperature": 0}
RESULT = "It is 17 degrees."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "tools.jinja").write_text(real_template("qwen2_5"))
    command = [*SPECDEC_SERVE, MODEL, "--precision=w8a8", "--chat-template=tools.jinja", f"--allow-origin={ORIGIN}"]
    with serve_run(folder, None, KEY, command=command) as server:
        yield server


@pytest.fixture
def official(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def over_grpc(server):
    """The loop's two replies, which every other protocol has to give too."""
    with Client(server.address, api_key=KEY) as client:
        first = client.generate(QUESTION, **GREEDY, **FORCED)
        [call] = first.tool_calls
        history = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        second = client.generate(history, tools=[WEATHER], max_tokens=12, **GREEDY)
    assert (call.name, first.finish_reason, bool(second.text)) == ("weather", "tool_calls", True)
    return call, second


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_with_openais_chat(official, over_grpc, is_streamed):
    def ask(messages, **fields):
        if not is_streamed:
            return official.chat.completions.create(messages=messages, **GREEDY, **fields).choices[0]
        with official.chat.completions.stream(messages=messages, **GREEDY, **fields) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    expected_call, expected = over_grpc
    first = ask(QUESTION, **FORCED)
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.id, call.function.arguments) == (
        "tool_calls",
        expected_call.id,
        expected_call.arguments,
    )
    history = [*QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert ask(history, tools=[WEATHER], max_tokens=12).message.content == expected.text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_with_openais_responses(official, over_grpc, is_streamed):
    def ask(items, **fields):
        fields |= GREEDY | {"input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not is_streamed:
            return official.responses.create(**fields)
        with official.responses.stream(**fields) as stream:
            return list(stream)[-1].response

    expected_call, expected = over_grpc
    [call] = ask(QUESTION, tool_choice={"type": "function", "name": "weather"}).output
    assert (call.type, call.arguments) == ("function_call", expected_call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask([*QUESTION, call, result], max_output_tokens=12)
    assert (second.output_text, second.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_with_anthropics_messages(claude, over_grpc, is_streamed):
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}]

    def ask(messages, **fields):
        fields |= {"model": MODEL, "messages": messages, "tools": tools, "extra_body": {"temperature": 0}}
        if not is_streamed:
            return claude.messages.create(**fields)
        with claude.messages.stream(**fields) as stream:
            return stream.get_final_message()

    expected_call, expected = over_grpc
    first = ask(QUESTION, max_tokens=99, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    [call] = first.content
    assert (first.stop_reason, call.input) == ("tool_use", json.loads(expected_call.arguments))
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT, "cache_control": {"type": "ephemeral"}}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(history, max_tokens=12)
    assert second.content[0].text == expected.text
    counted = claude.messages.count_tokens(model=MODEL, messages=history, tools=tools).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens == expected.usage.prompt_tokens


def test_a_parsed_reply_goes_back_as_history(official):
    class Verdict(pydantic.BaseModel):
        is_sunny: bool

    first = official.chat.completions.parse(messages=QUESTION, response_format=Verdict, **GREEDY).choices[0].message
    history = [*QUESTION, first, *QUESTION]
    assert (
        official.chat.completions.parse(messages=history, response_format=Verdict, **GREEDY).choices[0].message.parsed
    )


def test_each_protocol_refuses_in_its_own_form(official, claude, http):
    with pytest.raises(openai.BadRequestError, match=r"previous_response_id: .* stores no responses"):
        official.responses.create(input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        official.responses.retrieve("resp_1")
    long = [{"role": "user", "content": "a " * 9000}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as caught:
        official.chat.completions.create(messages=long, **GREEDY)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        claude.messages.create(model=MODEL, messages=long, max_tokens=1)
    assert refused.value.body["type"] == "error"
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.count_tokens(model=MODEL, messages=QUESTION)
    unknown = http.post("/v1/embeddings")
    assert (unknown.status_code, "POST /v1/embeddings" in unknown.json()["error"]["message"]) == (404, True)


def test_tokenize_and_detokenize(http):
    tokens = http.post("/tokenize", json={"prompt": "Grüße 😊", "return_token_strs": True}).json()
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["token_strs"]), 8192)
    assert http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": "Grüße 😊"}
    chat = http.post("/tokenize", json={"messages": QUESTION, "add_generation_prompt": False}).json()
    assert http.post("/detokenize", json={"tokens": chat["tokens"]}).json()["prompt"].endswith("Oslo?<|im_end|>\n")
    assert "past the vocabulary" in http.post("/detokenize", json={"tokens": [2**40]}).text


def test_only_the_allowed_origin_gets_cors_headers(server):
    for origin, allowed in (ORIGIN, ORIGIN), ("https://other.example", None):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        reply = httpx.options(f"{server.url}/v1/chat/completions", headers=headers)
        assert reply.headers.get("access-control-allow-origin") == allowed


def test_grpcs_health_service_needs_no_key(server):
    with grpc.insecure_channel(server.address) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        assert (
            next(health.Watch(HealthCheckRequest(service="specdec.v1.Inference"))).status == HealthCheckResponse.SERVING
        )
        with pytest.raises(grpc.RpcError) as caught:
            health.Check(HealthCheckRequest(service="other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_it_prints_only_its_own_lines_and_ray_asks_no_cloud(server, over_grpc):
    lines = server.log.read_text().splitlines()
    assert any(line.startswith("specdec: drafter: ") for line in lines)  # a download's progress may come first
    assert [line for line in lines if not line.startswith("specdec: ") or "request id" in line] == []
    [dashboard, *_] = descendants(server.process, "dashboard/dashboard.py")
    home = Path(dashboard.environ()["HOME"])
    assert home != Path.home() and (home / "ray_bootstrap_config.yaml").is_file()


def test_serves_own_api_answers_though_the_dashboard_is_trimmed(server):
    """The line that says `ready` can learn the ports only from the API that `serve deploy` calls."""
    assert server.url in server.log.read_text().partition("specdec: ready")[2]
