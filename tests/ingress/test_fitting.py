"""Whatever a conversation holds, each family's real template shows all of it."""

import json
import random
import shutil

import pytest

from specdec.ingress.chats import ChatWriter
from specdec.ingress.dialects.registry import find_dialect
from specdec.text.tokenizer import ModelTokenizer
from tests.ingress.conversations import QUESTION, TOOLS, prompt, spelled, turn
from tests.templates import FAMILIES, WITHOUT_TOOLS, real_template, tool
from tests.tiny_models import edit_json


def conversation(roles):
    messages = []
    for place, role in enumerate(roles):
        text = f"<{place}>"
        if role == "call":
            messages.append(turn(("note", {"body": text}), reasoning_content="Hm."))
        elif role == "empty":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append({"role": role, "content": text, "tool_call_id": "abcdefgh0" if role == "tool" else ""})
    return messages


def text_of(model, messages, **fields):
    return spelled(model, prompt(model, messages, **fields)[1])


@pytest.mark.parametrize("family", FAMILIES | WITHOUT_TOOLS)
def test_every_message_is_shown_in_its_place(model_of, family):
    model = model_of(family)
    kinds = ["system", "developer", "user", "assistant", "tool", "empty", *["call"] * (family in FAMILIES)]
    generator = random.Random(0)
    for _ in range(80):
        roles = generator.choices(kinds, k=generator.randint(1, 6))
        text = text_of(model, conversation(roles), tools=generator.choice([[], TOOLS]) if family in FAMILIES else [])
        places = {text.find(f"<{place}>"): role for place, role in enumerate(roles) if role != "empty"}
        in_order = [place for place, role in places.items() if role != "call"]  # a joined turn's calls come last
        assert -1 not in places and in_order == sorted(in_order), roles


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("roles", ["system user", "system user call tool", "user assistant user"])
def test_a_later_system_message_leaves_the_turns_before_it_alone(model_of, family, roles):
    model = model_of(family)
    before, after = (text_of(model, conversation(each.split())) for each in (roles, f"{roles} system"))
    last = f"<{len(roles.split()) - 1}>"
    assert before.partition(last)[0] == after.partition(last)[0]


def test_messages_are_joined_only_where_the_template_needs_it(model_of):
    messages = conversation(["system", "developer", "user", "user"])
    assert "[INST] <0>\n\n<1>\n\n<2>\n\n<3> [/INST]" in text_of(model_of("mistral-v3"), messages, tools=[])
    assert "system\n<0>\n\n<1><|im_end|>\n<|im_start|>user\n<2><|" in text_of(model_of("qwen3.5"), messages, tools=[])
    assert text_of(model_of("qwen2.5"), messages, tools=[]).count("<|im_end|>") == 4


def test_a_template_that_takes_parts_is_fitted_too(model_of):
    model = model_of("gemma3")
    messages = conversation(["system", "system", "user", "user", "assistant", "system"])
    in_parts = type(model)(**vars(model) | {"writer": ChatWriter(model.tokenizer, model.dialect, {}, in_parts=True)})
    assert text_of(in_parts, messages, tools=[]) == text_of(model, messages, tools=[])

    tokenizer = ModelTokenizer(model.theirs.name_or_path, real_template("smolvlm"))  # which takes nothing but parts
    writer = ChatWriter(tokenizer, find_dialect(tokenizer), {}, in_parts=True)
    assert "User: <1>" in text_of(
        type(model)(tokenizer=tokenizer, writer=writer), conversation(["user", "tool"]), tools=[]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_earlier_call_is_shown_whatever_its_arguments(model_of, family):
    for arguments in '{"path": "a.t', '["a.t"]', '{"a.t": NaN}', "a.t\ud800":
        call = turn(content="Saving.") | {"tool_calls": [{"id": "c", "name": "note", "arguments": arguments}]}
        text = text_of(model_of(family), [*QUESTION, call, {"role": "tool", "tool_call_id": "c", "content": "Bad."}])
        assert text.index("a.t") < text.index("Bad.") and "Saving." in text


@pytest.mark.parametrize("family", FAMILIES)
def test_any_valid_schema_is_shown(model_of, family):
    schemas = [True, {}, {"type": ["string", "null"]}, {"type": "array"}, {"type": "object"}, {"const": None}]
    for value in 1, None, True, [1], {"a": 1}:
        schemas += [{"enum": [value], "default": value}, {"oneOf": [{"default": value}], "default": value}]
    schemas += [{"type": "array", "items": schema} for schema in schemas]
    properties = {"items": {"type": "string"}} | {f"key{place}": schema for place, schema in enumerate(schemas)}
    tools = [tool("flat", properties), tool("deep", {"inner": {"type": "object", "properties": properties}})]
    text = text_of(model_of(family), QUESTION, tools=[*tools, {"function": {"name": "bare"}}])
    assert text.count(f"key{len(schemas) - 1}") == 2 and "bare" in text


def test_a_template_for_tools_serves_only_requests_with_tools(model_of, tmp_path):
    model = model_of("qwen2.5")
    folder = shutil.copytree(model.theirs.name_or_path, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    sources = {"default": "smollm2", "tool_use": "qwen2_5"}
    templates = [{"name": name, "template": real_template(source)} for name, source in sources.items()]
    edit_json(folder / "tokenizer_config.json", {"chat_template": templates})
    tokenizer = ModelTokenizer(str(folder))
    writer = ChatWriter(tokenizer, find_dialect(tokenizer), {}, in_parts=False)
    both = type(model)(tokenizer=tokenizer, writer=writer)

    messages = conversation(["user", "call", "tool"])
    assert text_of(both, messages) == text_of(model, messages)
    plain = text_of(both, messages, tools=[])
    assert "SmolLM" in plain and json.dumps({"body": "<1>"}) in plain
