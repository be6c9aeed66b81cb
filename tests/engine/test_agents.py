"""Tools and reasoning, from a request to its reply. The weights are random, so a grammar or a bias steers them."""

import json
import re
import uuid

import jsonschema
import pytest

from specdec import Engine
from specdec.errors import ConfigError, InvalidRequestError
from specdec.text.tokenizer import ModelTokenizer
from tests.replies import content, join_by_choice
from tests.templates import CLOCK, WEATHER, real_template, save_with_template, tool

TOOLS = [WEATHER, CLOCK]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
NAMED = {"type": "function", "function": {"name": "clock"}}
CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_template(tmp_path_factory.mktemp("agent"), "qwen3")


@pytest.fixture(scope="module")
def agent(folder):
    with Engine({"model": folder, **CPU}, "self", name="agent") as engine:
        yield engine


@pytest.fixture(scope="module")
def bias(folder):
    token_map = ModelTokenizer(folder).token_map
    return lambda favours: {token_map[token]: value for token, value in favours.items()}


@pytest.fixture
def thoughtful(bias):
    """It thinks for a while, and then makes a few calls."""
    favours = bias({"<think>": 30, "</think>": 4, "<|eos|>": 1, "Ċ": 1})
    return {"tools": TOOLS, "tool_choice": "required", "logit_bias": favours, "max_tokens": 500}


def test_calls_and_reasoning_are_the_same_drafted_or_plain_streamed_or_not(agent, thoughtful):
    replies = []
    for seed in range(4):
        fields = thoughtful | {"seed": seed, "logprobs": True, "n": 2}
        plain = agent.generate("Go", speculation="off", **fields).choices
        for speculation in "auto", "drafter", "retrieval":
            streamed = join_by_choice(agent.stream("Go", speculation=speculation, **fields))
            assert list(map(content, streamed)) == list(map(content, plain))
        replies += plain

    calls = [call for reply in replies for call in reply.tool_calls]
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
    assert len({call.id for call in calls}) == len(calls)
    assert any(len(reply.tool_calls) > 1 for reply in replies)
    finished = [reply for reply in replies if reply.finish_reason == "tool_calls"]
    assert finished and not any(reply.text for reply in finished)
    assert any(reply.reasoning_content and reply.specdec.reasoning_tokens > 2 for reply in finished)


@pytest.mark.parametrize("limit", [{"tool_choice": NAMED}, {"parallel_tool_calls": False}])
def test_a_single_call_and_its_result_go_back_as_history(agent, thoughtful, limit):
    question = [{"role": "user", "content": "Go"}]
    reply = agent.generate(question, seed=0, reasoning_effort="none", **thoughtful | limit)
    [call] = reply.tool_calls
    assert (reply.finish_reason, reply.reasoning_content) == ("tool_calls", "")
    assert call.name == "clock" or "tool_choice" not in limit
    history = [*question, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    second = agent.generate(history, tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens > reply.usage.prompt_tokens + len(call.arguments) + len("Noon")


def test_a_cut_off_call_is_text(agent):
    reply = agent.generate("Go", tools=TOOLS, tool_choice=NAMED, reasoning_effort="none", max_tokens=17)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ('<tool_call>\n{"name": "clock', [], "length")


def test_a_strict_tool_binds_only_once_the_model_calls_it(agent, bias):
    strict = {"tools": [tool("clock", {"zone": {"const": 3}}, ["zone"], strict=True)], "reasoning_effort": "none"}
    assert agent.generate("Go", logit_bias=bias({"a": 50}), max_tokens=3, **strict).text == "aaa"
    reply = agent.generate("Go", logit_bias=bias({"<tool_call>": 50, "<|eos|>": 30}), **strict)
    assert [call.arguments for call in reply.tool_calls] == ['{"zone": 3}']
    unused = agent.generate("Go", logit_bias=bias({"<tool_call>": 50}), max_tokens=1, tool_choice="none", **strict)
    assert unused.text == "<tool_call>"


def test_a_format_begins_after_the_thought_and_stop_strings_skip_it(agent, bias):
    favours = bias({"<think>": 30, "</think>": 20, "x": 23})
    reply = agent.generate("Go", structured_outputs={"choice": ["yes", "no"]}, logit_bias=favours, seed=1, stop="x")
    assert "x" in reply.reasoning_content
    assert (reply.text in ("yes", "no"), reply.finish_reason) == (True, "stop")


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": "[a-c]{2}/\\d"}, r"[a-c]{2}/\d"),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_structured_outputs(agent, outputs, pattern):
    assert re.fullmatch(pattern, agent.generate(prompt="Go", structured_outputs=outputs, seed=0).text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [CLOCK, CLOCK]}, "used twice"),
        ({"tools": [WEATHER], "tool_choice": NAMED}, "not among"),
        ({"tool_choice": "required"}, "not among"),
        ({"tools": [tool("a b", {})]}, "tools.0.function.name"),
        (
            {"tools": [tool("f", {"a": {"pattern": "(?=a)"}}, strict=True)]},
            "'pattern' at '#/properties/a': look-around",
        ),
        ({"tools": [tool("f", {"a": {"description": "x" * 10**6}})]}, "maximum context length is 8192"),
        ({"chat_template_kwargs": {"messages": []}}, "messages cannot be set here"),
        ({"chat_template_kwargs": {"a": json.loads("[" * 200 + "]" * 200)}}, "nested"),
        ({"chat_template_kwargs": {"a": "\ud800"}}, "surrogates"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs: "),
    ],
)
def test_a_bad_field_is_named(agent, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        agent.generate("Go", **fields)


def test_a_tool_that_is_not_strict_may_have_any_schema(agent):
    tools = [tool("clock", {"a": {"type": "string", "pattern": "(?=a)"}})]
    reply = agent.generate("Go", tools=tools, tool_choice=NAMED, reasoning_effort="none", max_tokens=34)
    assert reply.text.startswith('<tool_call>\n{"name": "clock", "arguments": {')


def test_a_template_without_tools_says_so(engine):
    with pytest.raises(InvalidRequestError, match="chat template has no tool calls"):
        engine.generate("Go", tools=TOOLS)


def test_a_configs_own_template_and_variables(verifier, engine, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(real_template("qwen3").replace("\n", "\r\n"), encoding="utf-8-sig", newline="")
    variables = {"enable_thinking": False}
    with Engine({"model": verifier, **CPU}, chat_template=str(path), chat_template_kwargs=variables) as own:
        path.unlink()
        quiet, thinking = (own.generate("Go", max_tokens=1, reasoning_effort=effort) for effort in (None, "low"))
    assert thinking.usage.prompt_tokens == len("<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n")
    assert quiet.usage.prompt_tokens - thinking.usage.prompt_tokens == len("<think>\n\n</think>\n\n")
    assert quiet.system_fingerprint != engine.generate("Go", max_tokens=1).system_fingerprint
    for template, cause in {str(path): "cannot be read", "a\n{% if %}": "chat_template: line 2"}.items():
        with pytest.raises(ConfigError, match=cause):
            Engine(verifier, chat_template=template)


def sources(engine, prompt, **fields):
    reply = engine.generate(prompt, token_origins=True, **fields)
    return [origin.source for origin in reply.token_origins]


def test_an_earlier_reply_is_drafted_for_its_own_tenant_alone(verifier, free_drafts):
    fields = {"seed": 3, "max_tokens": 60, "ignore_eos": True}
    with Engine({"model": verifier, **CPU}) as engine:
        assert sources(engine, "Go", prompt_cache_key="a", **fields).count("history") == 0
        assert sources(engine, "Go", prompt_cache_key="b", **fields).count("history") == 0
        assert sources(engine, "Go", prompt_cache_key="a", draft_from_history=False, **fields).count("history") == 0
        assert sources(engine, "Go", prompt_cache_key="a", **fields).count("history") > 40


def test_names_and_keys_are_drafted(folder, free_drafts):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    with Engine({"model": folder, **CPU}) as engine:
        drafted = sources(engine, "Go", seed=0, **fields)
    assert drafted.count("verifier") < len(drafted) / 4


def test_scoring_runs_a_shared_prefix_once_and_gives_the_same_logprobs(engine):
    def score(prompt, key, top_logprobs=2):
        fields = {"echo": True, "logprobs": True, "top_logprobs": top_logprobs, "max_tokens": 0}
        return engine.generate(prompt=prompt, prompt_cache_key=key, **fields)

    shared = "The quick brown fox jumps over the lazy dog, and then it " * 2
    engine.generate(prompt=shared, max_tokens=1, prompt_cache_key="scores")  # its pages come with no logprobs
    assert score(shared + "naps", "scores").specdec.cached_tokens == 0
    for prompt, count, num_cached in (shared + "runs", 2, 112), (shared[:64] + "!?", 2, 48), (shared, 3, 0):
        reply = score(prompt, "scores", count)
        assert reply.specdec.cached_tokens == num_cached
        assert content(reply) == content(score(prompt, uuid.uuid4().hex, count))
        assert (reply.text, reply.token_ids, reply.usage.completion_tokens) == (prompt, [], 0)
        assert (len(reply.prompt_logprobs), reply.finish_reason) == (len(prompt), "length")


def test_a_batch_takes_strings_messages_and_shared_settings(engine):
    requests = ["Hi", [{"role": "user", "content": "Hi"}], {"prompt": "Hi", "max_tokens": 2}, 7]
    first, second, third, bad = engine.generate_many(iter(requests), max_tokens=5, seed=1, ignore_eos=True)
    assert content(first) == content(second) == content(engine.generate("Hi", max_tokens=5, seed=1, ignore_eos=True))
    assert (len(third.token_ids), type(bad)) == (2, InvalidRequestError)
