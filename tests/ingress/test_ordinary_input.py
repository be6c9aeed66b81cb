"""What real clients send. Each is accepted, or refused in words that say what to change."""

import base64
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from specdec.api.openai import ChatExchange
from specdec.api.request import Request
from specdec.errors import InvalidRequestError
from specdec.ingress.schema_rewriting import rewrite
from tests.replies import content

HI = {"role": "user", "content": "Hi"}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    key: pydantic.UUID4


def read(**body):
    [request] = ChatExchange(body, 1).take_requests()
    return [message.for_template() for message in request.messages]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    "additions",
    [
        {
            "parsed": {"a": 1},
            "refusal": None,
            "annotations": [],
            "audio": None,
            "function_call": None,
            "tool_calls": None,
        },
        {"provider_specific_fields": {"refusal": None}, "images": [], "thinking_blocks": [], "id": "msg_1"},
        {"content": [{"type": "text", "text": "Yes", "cache_control": {"type": "ephemeral"}}]},
        {"content": None, "refusal": "Yes"},
    ],
)
def test_what_clients_add_to_a_message_is_dropped(additions):
    plain = {"role": "assistant", "content": "Yes"}
    assert read(messages=[HI, plain | additions], prompt_cache_options={"ttl": "1h"}) == [HI, plain]


def test_what_would_change_the_reply_is_not_dropped():
    assert read(messages=[{"role": "assistant", "content": None, "reasoning": "Hm"}])[0]["reasoning_content"] == "Hm"
    with pytest.raises(InvalidRequestError, match="prefix: send continue_final_message"):
        read(messages=[{"role": "assistant", "content": "It", "prefix": True}])
    with pytest.raises(InvalidRequestError, match=r"messages\.0\.content: Field required"):
        read(messages=[{"role": "user", "contnet": "Hi"}])


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("data", [b"\xff", b"\xff\xfe", b"\xfb\xff\xfe"])
def test_base64_needs_no_padding(encode, data):
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encode(data).decode().rstrip('=')}"}}
    assert Request.parse({"messages": [{"role": "user", "content": [part]}]}).media[0].data == data


def test_vllms_fields(engine):
    greedy = engine.generate(prompt="Hi", temperature=0, max_tokens=9)
    assert content(engine.generate(prompt="Hi", top_p=0, stop="", max_tokens=9)) == content(greedy)
    fields = {"prompt": "Hi", "logit_bias": {0: 100}, "max_tokens": 2}
    assert engine.generate(**fields).text == ""
    assert engine.generate(**fields, skip_special_tokens=False).text == "<|start|><|start|>"


def test_pydantics_tagged_unions_and_uuids(engine):
    for seed in range(3):
        home = Home.model_validate_json(engine.generate("Hi", seed=seed, **with_schema(Home.model_json_schema())).text)
        assert isinstance(home.key, uuid.UUID)


@pytest.mark.parametrize("names", [{}, {"pattern": "^k[0-9]$"}, {"enum": ["a", "b"]}])
def test_zods_records(engine, names):
    schema = {"type": "object", "propertyNames": {"type": "string", **names}, "additionalProperties": {"const": 1}}
    quote = 2 + sorted(map(chr, range(33, 127))).index('"')
    replies = engine.generate("Hi", n=6, seed=0, logit_bias={quote: 5}, **with_schema(schema)).choices
    values = [json.loads(reply.text) for reply in replies if reply.finish_reason == "stop"]
    assert any(values)
    for value in values:
        jsonschema.validate(value, schema)


def test_a_property_named_like_a_keyword_is_left_alone():
    schema = {"properties": {"format": {"const": {"format": "path"}}, "propertyNames": {}}}
    rewrite(copy := json.loads(json.dumps(schema)))
    assert copy == schema


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ({"type": "string", "pattern": "^(?!a)"}, "'pattern' at '#/$defs/inner/items': look-around"),
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' at '#/$defs/inner/items'"),
        ({"type": "string", "format": "isbn"}, "'format' at '#/$defs/inner/items'"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_with_its_place(engine, inner, cause):
    schema = {"properties": {"a": {"$ref": "#/$defs/inner"}}, "$defs": {"inner": {"type": "array", "items": inner}}}
    with pytest.raises(InvalidRequestError) as caught:
        engine.generate("Hi", **with_schema(schema))
    assert cause in str(caught.value)
