"""What models write besides their template's own form. Each reply is read a token at a time, and whole."""

import random

import pytest

from specdec.ingress.dialects.reader import Delta
from tests.ingress.conversations import STRING, prompt, read
from tests.templates import tool

SAVE = tool("save", {"path": STRING, "text": STRING, "lines": {"type": "integer"}})
PATH = [("save", {"path": "a.txt"})]
BOTH = [("save", {"path": "a.txt", "text": "hi"})]
FUNCTION = "<function=save>\n<parameter=path>\na.txt\n</parameter>\n</function>"
BLOCK = f"<tool_call>\n{FUNCTION}\n</tool_call>"
JSON = '{"name": "save", "arguments": {"path": "a.txt"}}'
NULL = {"type": "null"}


def reply(model, text, tools=(SAVE,), is_cut_off=False, **fields):
    expected = prompt(model, tools=list(tools), **{"reasoning_effort": "none"} | fields)[2]
    delta = read(model, expected, model.tokenizer.encode(text), is_cut_off)
    assert model.dialect.reader(expected).finish(model.dialect.markers.to_symbols(text), is_cut_off=is_cut_off) == delta
    return delta


def xml(parameters):
    return f"<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:save{arguments}<tool_call|>".replace("^", '<|"|>')


SLIPS = [
    ("qwen3.5", xml("<parameter=path>\na.txt\n<parameter=text>\nhi\n</parameter>\n"), Delta(calls=BOTH)),
    ("qwen3.5", xml("<parameter=path>\na.txt\n<parameter=text>\nhi\n"), Delta(calls=BOTH)),
    (
        "qwen3.5",
        xml("<parameter=text>\n<parameter=path>\n<parameter=x>\n</parameter>\n<parameter=path>\na\n</parameter>\n"),
        Delta(calls=[("save", {"text": "<parameter=path>\n<parameter=x>", "path": "a"})]),
    ),
    ("qwen3.5", BLOCK.replace("</function>", ""), Delta(calls=PATH)),
    ("qwen3.5", BLOCK.removesuffix("</tool_call>") + BLOCK, Delta(calls=2 * PATH)),
    ("qwen3.5", f"<tool_call>\n{FUNCTION}\n{FUNCTION}\n</tool_call>", Delta(calls=2 * PATH)),
    ("qwen3.5", FUNCTION, Delta(calls=PATH)),
    ("qwen3-coder", f"Sure.\n{FUNCTION}\n</tool_call>\n{FUNCTION}", Delta("", "Sure.", 2 * PATH)),
    ("qwen3-coder", f"Not <function=other>.\n{BLOCK}", Delta("", "Not <function=other>.", PATH)),
    ("qwen3-coder", f"With <function=save>:\n{BLOCK}", Delta("", "With <function=save>:", PATH)),
    ("qwen3", JSON, Delta(calls=PATH)),
    ("qwen3", f"{JSON}\n</tool_call>", Delta(calls=PATH)),
    ("qwen3", f"Send {JSON}", Delta(content=f"Send {JSON}")),
    ("qwen3", f"<tool_call>{JSON[:-1]}</tool_call>", Delta(calls=PATH)),
    ("qwen3", f"<tool_call>{JSON}}}</tool_call>", Delta(calls=PATH)),
    ("qwen3", "<tool_call>{'name': 'save', 'arguments': {'path': 'a.txt',}}</tool_call>", Delta(calls=PATH)),
    ("qwen3", "<think>Hm.</think>Four.", Delta("Hm.", "Four.")),
    ("qwen3", "Four<think>Hm.</think>.", Delta("Hm.", "Four.")),
    ("qwen3", "The <think> tag.", Delta(content="The <think> tag.")),
    ("mistral", "[TOOL_CALLS]save[ARGS]{'path': 1.10}", Delta(calls=[("save", {"path": "1.10"})])),
    ("mistral", '[TOOL_CALLS]save[ARGS]{"lines": "3"}', Delta(calls=[("save", {"lines": 3})])),
    ("gemma4", "<|channel>thought\nHm.<channel|>Four.", Delta("Hm.", "Four.")),
    ("gemma4", "It is <|channel>thought\nHm.<channel|>four.<|channel>thought\nOh", Delta("Hm.Oh", "It is four.")),
    ("gemma4", gemma("{path:'a.txt'}"), Delta(calls=PATH)),
    ("gemma4", gemma("{path:a.txt^}"), Delta(calls=PATH)),
    ("gemma4", gemma("{path:^a.txt}"), Delta(calls=PATH)),
    ("gemma4", gemma("{path:a.txt,text:hi^}"), Delta(calls=BOTH)),
    ("gemma4", gemma("{text:a, b^,path:1.10}"), Delta(calls=[("save", {"text": "a, b", "path": "1.10"})])),
    ("gemma4", gemma("{text:a, b}"), Delta(content=gemma("{text:a, b}"))),
    ("gpt-oss", "<|channel|>final to=assistant<|message|>Four.", Delta(content="Four.")),
    ("gpt-oss", " to=self<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Four.", Delta("Hm.", "Four.")),
    ("gpt-oss", "<|channel|>commentary to=save json<|message|>{'path': 'a.txt'}", Delta(calls=PATH)),
]


@pytest.mark.parametrize(("family", "text", "delta"), SLIPS)
def test_a_slip_gets_its_one_sensible_reading(model_of, family, text, delta):
    assert reply(model_of(family), text) == delta


@pytest.mark.parametrize("family", sorted({family for family, *_ in SLIPS}))
def test_slips_in_any_mixture_are_read_alike_at_any_cut(model_of, family):
    model = model_of(family)
    texts = [text for own, text, _ in SLIPS if own[:5] == family[:5]] + ["</think>", " \n"]
    generator = random.Random(0)
    for _ in range(150):
        pieces = [text[: generator.choice([None, generator.randrange(80)])] for text in generator.choices(texts, k=3)]
        effort = generator.choice(["none", "high"])
        reply(model, "".join(pieces), is_cut_off=generator.random() < 0.3, reasoning_effort=effort)


def test_a_call_in_a_thought_counts_if_the_turn_ends_there(model_of):
    model = model_of("qwen3.5")
    text = f"I will save.\n{BLOCK}"
    assert reply(model, text, reasoning_effort="high") == Delta("I will save.", "", PATH)
    assert reply(model, f"{text}\n</think>\n\nNo.", reasoning_effort="high") == Delta(text, "No.")
    assert reply(model, text, is_cut_off=True, reasoning_effort="high") == Delta(text)


def test_a_thought_is_no_content_without_tools_either(model_of):
    assert reply(model_of("gemma4"), "<|channel>thought\nHm.<channel|>Four.", tools=()) == Delta("Hm.", "Four.")


def test_no_slip_gets_a_call_past_its_grammar(model_of):
    strict = tool("save", {"lines": {"type": "integer"}}, ["lines"], strict=True)
    assert reply(model_of("qwen3.5"), FUNCTION, [strict]) == Delta(content=FUNCTION)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("1.10", {"oneOf": [STRING, NULL]}, "1.10"),
        ("null", {"oneOf": [STRING, NULL]}, None),
        ("1.10", {"anyOf": [{"enum": ["latest"]}, STRING]}, "1.10"),
        ("1.10", {"allOf": [{"$ref": "#/$defs/text"}], "minLength": 1}, "1.10"),
        ("1.10", {"anyOf": [{"anyOf": [STRING, NULL]}, {"type": "integer"}]}, "1.10"),
        ("1.10", {"enum": ["latest"]}, "1.10"),
        ("1.10", {"type": ["string", "number"]}, 1.1),
        ("1.10", {"$ref": "#/$defs/circle"}, 1.1),
        ("3", {"anyOf": [{"enum": [1, 2]}, STRING]}, "3"),
        ("true", {"type": ["integer", "string"]}, "true"),
        ("NaN", {}, "NaN"),
        ('"hi"', {"type": "string", "minLength": 1}, '"hi"'),
        ('"hi"', {"enum": ["hi"]}, "hi"),
        ("['a', 'b']", {"type": "array", "items": STRING}, ["a", "b"]),
        ("['a', 'b']", STRING, "['a', 'b']"),
        ("{'a': True, 'b': 'it\\'s'}", {"type": "object"}, {"a": True, "b": "it's"}),
        ("many", {"type": "integer"}, "many"),
    ],
)
def test_a_value_has_a_type_that_its_schema_allows(model_of, text, schema, value):
    definitions = {"text": STRING, "circle": {"allOf": [{"$ref": "#/$defs/circle"}]}}
    own = {"properties": {"x": schema}}
    for parameters in own, {"anyOf": [{"properties": {"y": NULL}}, own]}, {"additionalProperties": schema}:
        save = {"function": {"name": "save", "parameters": parameters | {"$defs": definitions}}}
        [(_, arguments)] = reply(model_of("qwen3.5"), xml(f"<parameter=x>\n{text}\n</parameter>\n"), [save]).calls
        assert (arguments["x"], type(arguments["x"])) == (value, type(value))
