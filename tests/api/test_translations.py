"""The Responses and Messages translations, checked with their makers' own types."""

import json
from dataclasses import replace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from specdec.api.anthropic import MessagesExchange
from specdec.api.openai import ChatExchange
from specdec.api.protobuf import decode_reply, decode_request, encode_reply, encode_request
from specdec.api.reply import Reply, Statistics, ToolCall, Usage, join
from specdec.api.responses import ResponsesExchange
from specdec.errors import InvalidRequestError
from tests.templates import WEATHER

USAGE = Usage(9, 5, 14)
EMPTY = Reply("m", "fp", "", [1], [])
CALLS = [ToolCall(f"call_{index}", "weather", '{"city": "Oslo"}', index) for index in range(2)]
CHUNKS = [
    replace(EMPTY, reasoning_content="Let me"),
    replace(EMPTY, reasoning_content=" see.", text="One"),
    replace(EMPTY, text=" moment."),
    EMPTY,
    replace(EMPTY, tool_calls=CALLS, finish_reason="tool_calls", usage=USAGE, specdec=Statistics(0)),
]
HI = {"role": "user", "content": "Hi"}
PIXEL = "data:image/png;base64,AAAA"
NAMED = {"type": "function", "function": {"name": "weather"}}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]},
        join(CHUNKS).message,
        *({"role": "tool", "tool_call_id": call.id, "content": "Cold"} for call in CALLS),
    ],
    "tools": [WEATHER],
    "tool_choice": NAMED,
    "reasoning_effort": "low",
    "max_tokens": 7,
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}},
}


def whole(kind, body):
    return json.loads("".join(kind(body, 1).whole(join(CHUNKS))))


def streamed(kind, body, event_type):
    exchange = kind(body | {"stream": True}, 1)
    text = "".join(exchange.events(chunk, USAGE) for chunk in CHUNKS)
    return [TypeAdapter(event_type).validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]


def responses_body():
    output = whole(ResponsesExchange, {"input": "Hi"})["output"]
    results = [{"type": "function_call_output", "call_id": call.id, "output": "Cold"} for call in CALLS]
    return {
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": PIXEL}]}, *output, *results],
        "tools": [{"type": "function", **WEATHER["function"]}],
        "tool_choice": {"type": "function", "name": "weather"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 7,
        "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}},
        "store": True,
    }


def messages_body():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Cold"} for call in CALLS]
    return {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [image]},
            {"role": "assistant", "content": whole(MessagesExchange, {"messages": [HI]})["content"]},
            {"role": "user", "content": results},
        ],
        "tools": [{"name": "weather", "description": "Does it.", "input_schema": WEATHER["function"]["parameters"]}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "null"}}},
        "max_tokens": 7,
    }


BODIES = [(ChatExchange, CHAT), (ResponsesExchange, responses_body()), (MessagesExchange, messages_body())]


@pytest.mark.parametrize(("kind", "body"), BODIES)
def test_every_protocol_means_the_same_request(kind, body):
    [request] = kind(body, 1).take_requests()
    [expected] = ChatExchange(CHAT, 1).take_requests()
    assert request.model_dump(exclude={"chat_template_kwargs"}) == expected.model_dump(exclude={"chat_template_kwargs"})
    assert decode_request(encode_request(request).SerializeToString()).model_dump() == request.model_dump()


def test_a_reply_survives_grpc():
    assert decode_reply(encode_reply(join(CHUNKS))) == join(CHUNKS)


def test_responses_events_add_up_to_the_whole_reply():
    def without_ids(response):
        return [item.model_dump(exclude={"id"}) for item in response.output]

    events = streamed(ResponsesExchange, {"input": "Hi"}, ResponseStreamEvent)
    expected = Response.model_validate(whole(ResponsesExchange, {"input": "Hi"}))
    assert [item.type for item in expected.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (events[-1].type, without_ids(events[-1].response)) == ("response.completed", without_ids(expected))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "One moment."


def test_messages_events_open_and_close_each_block():
    events = streamed(MessagesExchange, {"messages": [HI]}, RawMessageStreamEvent)
    expected = Message.model_validate(whole(MessagesExchange, {"messages": [HI]}))
    started = [event.content_block.type for event in events if event.type == "content_block_start"]
    assert started == [block.type for block in expected.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]
    assert (events[-2].delta.stop_reason, events[-1].type) == ("tool_use", "message_stop")


def test_a_final_assistant_message_is_continued_and_thinking_is_off_unless_asked_for():
    [request] = MessagesExchange({"messages": [HI, {"role": "assistant", "content": "It"}]}, 1).take_requests()
    assert (request.continue_final_message, request.reasoning_effort) == (True, "none")


def containers(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [] if children is None else [value, *(inner for child in children for inner in containers(child))]


@pytest.mark.parametrize(("kind", "body"), BODIES)
@settings(max_examples=400, derandomize=True, deadline=None)
@given(data=st.data())
def test_a_wrong_value_anywhere_is_accepted_or_refused(kind, body, data):
    body = json.loads(json.dumps(body))
    container = data.draw(st.sampled_from([each for each in containers(body) if each]))
    key = data.draw(st.sampled_from(list(container if isinstance(container, dict) else range(len(container)))))
    container[key] = data.draw(st.sampled_from([None, True, -1, "", "\ud800", [], [None], [[]], {}, {"type": {}}]))
    try:
        [request] = kind(body, 1).take_requests()
    except InvalidRequestError as error:
        assert str(error).encode()
    else:
        assert request.messages
