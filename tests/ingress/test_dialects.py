"""Real templates, with transformers as the oracle for prompts, and each template's own calls for the readers."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from specdec.api.request import Request
from specdec.ingress.detokenizer import Detokenizer
from specdec.ingress.dialects.json_calls import ListedMistralCalls
from specdec.ingress.dialects.reader import Delta, Expectation, Reader, Start
from specdec.ingress.dialects.syntax import FunctionCall
from specdec.ingress.grammars import build_grammar
from specdec.ingress.schemas import describe_demands
from specdec.text.template_date import utc_today
from tests.ingress.conversations import ARGUMENTS, NOTE, QUESTION, STRING, TOOLS, prompt, read, spelled, turn
from tests.templates import (
    CLOCK,
    FAMILIES,
    VOCAB_SIZE,
    WITHOUT_CALLS_IN_THE_TEMPLATE,
    tool,
)

END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eos|>", "<|tool_response>", "<|call|>", "<|end_of_text|>")


@pytest.fixture(params=FAMILIES)
def model(request, model_of):
    return model_of(request.param)


def own_rendering(model, calls, **fields):
    """What the template makes of a turn, from where the model would begin it to its end token."""
    request, token_ids, expected = prompt(model, reasoning_effort="low" if "mistral" not in model.family else "high")
    if model.family in WITHOUT_CALLS_IN_THE_TEMPLATE:
        text = model.dialect.syntax.write([FunctionCall(*call) for call in calls])
    else:
        messages = [*QUESTION, turn(*calls, **fields)]
        variables = model.writer.write(request, utc_today()).variables
        whole = model.theirs.apply_chat_template(messages, tools=TOOLS, tokenize=False, **variables)
        assert whole.startswith(spelled(model, token_ids))
        text = whole.removeprefix(spelled(model, token_ids))
        text = text[: min(text.index(tag) for tag in END_OF_TURN if tag in text)]
    return request, expected, model.tokenizer.encode(text)


def calls_for(model):
    calls = [("note", ARGUMENTS), ("weather", {"city": "Oslo"})]
    return calls[:1] if model.dialect.syntax.has_one_call_a_turn else calls


def matcher_for(model, request, expected):
    grammar = build_grammar(describe_demands(request, model.dialect, expected.start))
    tokenizer = LLTokenizer(model.tokenizer.backend.to_str(), VOCAB_SIZE, sorted(model.tokenizer.end_token_ids))
    return LLMatcher(tokenizer, grammar, log_level=0)


def test_the_prompt_is_transformers(model):
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Saved."}
    theirs = turn(("note", ARGUMENTS), reasoning_content="Why not.")
    if model.family in WITHOUT_CALLS_IN_THE_TEMPLATE:
        theirs["content"] = model.dialect.syntax.write([FunctionCall("note", ARGUMENTS)])
    question = QUESTION
    if model.family == "phi4-mini":
        question = [QUESTION[0] | {"tools": json.dumps([each["function"] for each in TOOLS])}, QUESTION[1]]
    ours = turn(("note", ARGUMENTS), reasoning_content="Why not.", as_text=True, content=None)

    for own_history, history in ([], []), ([ours, result], [theirs, result]):
        for variables in {}, {"enable_thinking": True}:
            expected = model.theirs.apply_chat_template(
                question + history, tools=TOOLS, add_generation_prompt=True, **variables
            )
            assert prompt(model, QUESTION + own_history, chat_template_kwargs=variables)[1] == expected["input_ids"]


def test_the_templates_own_calls_parse_back_and_a_cut_off_one_is_text(model):
    calls = calls_for(model)
    _, expected, token_ids = own_rendering(model, calls, reasoning_content="Let me\nsee.")
    reasoning = "Let me\nsee." if "Let me" in spelled(model, token_ids) else ""
    assert read(model, expected, token_ids) == Delta(reasoning, "", calls)

    for length in range(len(token_ids)):
        delta = read(model, expected, token_ids[:length], is_cut_off=True)
        assert delta.calls == calls[: len(delta.calls)]
        text = spelled(model, token_ids[:length])
        if "None" in text and not delta.calls:
            assert text.endswith(delta.content) and "note" in delta.content and "None" in delta.content


def test_where_the_text_is_cut_changes_nothing(model):
    _, expected, token_ids = own_rendering(model, calls_for(model), reasoning_content="Hm.")
    generator = random.Random(0)
    tags = list(model.dialect.markers.token_ids.values())
    for _ in range(60):
        damaged = list(token_ids)
        for _ in range(generator.randrange(3)):
            start = generator.randrange(len(damaged))
            damaged[start : start + generator.randrange(9)] = generator.choices(token_ids + 9 * tags, k=2)
        one_by_one = read(model, expected, damaged)
        detokenizer = Detokenizer(model.tokenizer)
        text = "".join(model.dialect.markers.mark(token_id, detokenizer.add(token_id)) for token_id in damaged)
        assert model.dialect.reader(expected).finish(text + detokenizer.flush(), is_cut_off=False) == one_by_one
        json.dumps([one_by_one.reasoning, one_by_one.content, one_by_one.calls], ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "demand", [{"tool_choice": "required"}, {"tools": [NOTE, tool("weather", {"city": STRING}, strict=True)]}]
)
def test_the_grammar_allows_the_templates_own_calls(model, demand):
    _, expected, token_ids = own_rendering(model, calls_for(model), reasoning_content="Hm.")
    matcher = matcher_for(model, Request.parse({"messages": QUESTION, "tools": TOOLS} | demand), expected)
    allowed = matcher.try_consume_tokens(token_ids)
    assert spelled(model, token_ids[:allowed]) == spelled(model, token_ids)
    assert matcher.is_accepting()


def test_whatever_the_grammar_allows_is_a_valid_call(model):
    kinds = {
        "text": STRING,
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "short": {"type": "string", "pattern": "^[0-9]{2}$"},
        "mode": {"enum": ["1", "null", 2]},
        "list": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "point": {"$ref": "#/$defs/point"},
    }
    hard = tool("hard", kinds, ["short"], strict=True)
    point = {"type": "object", "properties": {"x": {"enum": [1, "a"]}}, "additionalProperties": False}
    hard["function"]["parameters"]["$defs"] = {"point": point}
    request, _, expected = prompt(model, tools=[hard, CLOCK], tool_choice="required")
    initial = matcher_for(model, request, expected)
    endings = [model.tokenizer.encode(text) for text in ("\n</parameter>\n", "</think>", '"')]
    generator = random.Random(1)
    keys = set()
    for _ in range(25):
        matcher = initial.deep_copy()
        token_ids = []
        while not matcher.is_accepting():
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0]
            tags = [[token_id] for token_id in allowed.tolist() if token_id > 257 or token_id < 2]
            exits = tags + [ending for ending in endings if matcher.validate_tokens(ending) == len(ending)]
            step = generator.choice(exits) if exits and generator.random() < 0.3 else [int(generator.choice(allowed))]
            assert matcher.consume_tokens(step)
            token_ids += step
        delta = read(model, expected, token_ids)
        assert delta.calls and not delta.content, spelled(model, token_ids)
        for name, arguments in delta.calls:
            jsonschema.validate(arguments, expected.functions[name])
            keys |= arguments.keys()
    assert len(keys) >= 4


def test_tags_in_tools_and_their_results_stay_text(model):
    def tags_of(text):
        named = tool("note", {text: STRING | {"description": text}}, description=text)
        history = [turn(("note", {text: text}), reasoning_content=text), {"role": "tool", "content": text}]
        history[1]["tool_call_id"] = "abcdefgh0"
        token_ids = prompt(model, [{"role": "user", "content": text}, *history], tools=[named])[1]
        assert "0000" not in spelled(model, token_ids)
        return [token_id for token_id in token_ids if token_id in model.tokenizer.tag_token_ids.values()]

    assert tags_of("".join(model.tokenizer.tag_token_ids)) == tags_of("plain")


def test_a_tag_that_the_model_only_spells_is_content(model_of):
    model = model_of("qwen3")
    text = '<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>'
    token_ids = [token_id for character in text for token_id in model.tokenizer.encode(character)]
    assert read(model, prompt(model)[2], token_ids) == Delta(content=text)


@pytest.mark.parametrize(
    "body",
    ["", "{", "[]", '{"name": "other"}', '{"name": "note", "arguments": 1}', '{"name": "note", "body": "x"}']
    + ['{"name": "note", "arguments": {"a": ' + value + "}}" for value in ("NaN", "1e999", '"\\ud800"', "[" * 2000)],
    ids=lambda body: body[:44],
)
def test_a_malformed_call_is_content(model_of, body):
    model = model_of("qwen3")
    text = f"So:\n<tool_call>{body}</tool_call> and more "
    assert read(model, prompt(model)[2], model.tokenizer.encode(text)) == Delta(content=text)


@pytest.mark.parametrize("family", ["qwen3", "qwen3 with tags as plain text", "qwen3-coder"])
def test_a_value_may_hold_the_closing_tag(model_of, family):
    model = model_of(family)
    call = FunctionCall("note", {"body": "a </tool_call> b"})
    token_ids = model.tokenizer.encode(f"Sure.\n{model.dialect.syntax.write([call])}\nDone.")
    assert read(model, prompt(model)[2], token_ids) == Delta("", "Sure.\nDone.", [call])


def test_gpt_oss_as_the_model_writes_it(model_of):
    model = model_of("gpt-oss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"body": "x"}'
    for text, delta in {
        thought + call: Delta("Hm.", "", [("note", {"body": "x"})]),
        thought + "<|channel|>final<|message|>Yes.": Delta("Hm.", "Yes."),
    }.items():
        assert read(model, prompt(model)[2], model.tokenizer.encode(text)) == delta


def test_the_older_mistral_list(model_of):
    markers = model_of("mistral").dialect.markers
    reader = Reader(markers, None, ListedMistralCalls(), Expectation(Start.ANSWERING, {"note": {}}))
    text = (
        '[TOOL_CALLS] [{"name": "note", "arguments": {"a": 1}, "id": "abcdefgh0"}, {"name": "note", "arguments": {}}]'
    )
    assert reader.finish(markers.to_symbols(text), is_cut_off=False).calls == [("note", {"a": 1}), ("note", {})]


def test_every_call_of_a_turn_reaches_the_prompt(model):
    calls = turn(("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}), content="Wait.", reasoning_content="Hm.")
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{i}", "content": f"result {i}"} for i in range(2)]
    text = spelled(model, prompt(model, [*QUESTION, calls, *results])[1])
    assert text.rindex("Oslo") < text.index("result 0") and text.index("Rome") < text.index("result 1")


def test_thinking_can_be_turned_off(model):
    assert prompt(model, reasoning_effort="none")[2].start is not Start.THINKING
    if model.family in ("qwen3", "qwen3-thinking", "qwen3.5", "qwen3.8", "gemma4", "gpt-oss", "smollm3"):
        assert prompt(model, reasoning_effort="none")[2].start is Start.ANSWERING
        assert prompt(model, reasoning_effort="low")[2].start in (Start.MAY_THINK, Start.THINKING)


@pytest.mark.parametrize(
    ("family", "effort", "shown"),
    [
        ("gpt-oss", "high", "Reasoning: high"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("gpt-oss", "minimal", "Reasoning: low"),
        ("qwen3.8", "high", "set to xhigh"),
        ("qwen3.8", "minimal", "set to low"),
        ("mistral", "low", '"reasoning_effort": "high"'),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(model_of, family, effort, shown):
    model = model_of(family)
    assert shown in spelled(model, prompt(model, reasoning_effort=effort)[1])


def test_a_final_message_is_continued_as_in_transformers(model):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    _, token_ids, expected = prompt(model, messages, tools=[], continue_final_message=True)
    assert token_ids == model.theirs.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert expected.start is Start.MID_ANSWER
