"""What coding agents send besides functions and plain messages, and what they get back."""

import asyncio
import json
from dataclasses import replace

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from specdec.api import event_stream
from specdec.api.anthropic import MessagesExchange
from specdec.api.openai import ChatExchange
from specdec.api.protobuf import decode_request, encode_request
from specdec.api.reply import Reply, Statistics, ToolCall, Usage
from specdec.api.responses import ResponsesExchange
from specdec.errors import InvalidRequestError
from tests.templates import CLOCK, WEATHER

USAGE = Usage(9, 5, 14)
HI = {"role": "user", "content": "Hi"}
SAVE = {"type": "function", "name": "save"}
FILES = {"type": "namespace", "name": "files", "description": "Files.", "tools": [SAVE]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
EVENT = TypeAdapter(ResponseStreamEvent)


def calling(name, **arguments):
    calls = [ToolCall("call_0", name, json.dumps(arguments))]
    return Reply("m", "fp", "", [1], [], "tool_calls", USAGE, Statistics(0), tool_calls=calls)


def request_of(kind, body):
    [request] = kind(json.loads(json.dumps(body)), 1).take_requests()
    return request


def names(tools):
    return [tool.function.name for tool in tools]


def events(text):
    return [EVENT.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]


@pytest.mark.parametrize(
    ("tools", "reply", "item"),
    [
        ([FILES], calling("save"), {"type": "function_call", "name": "save", "namespace": "files"}),
        ([FILES, SAVE], calling("files__save"), {"type": "function_call", "name": "save", "namespace": "files"}),
        ([FILES, SAVE], calling("save"), {"type": "function_call", "name": "save", "namespace": None}),
        ([PATCH], calling("patch", input='a"\n'), {"type": "custom_tool_call", "name": "patch", "input": 'a"\n'}),
        ([FILES | {"tools": [PATCH]}], calling("patch", input="a"), {"namespace": "files", "input": "a"}),
    ],
)
def test_a_call_goes_out_in_its_tools_terms_and_comes_back(tools, reply, item):
    body = {"input": [HI], "tools": [*tools, {"type": "web_search"}]}
    [whole] = Response.model_validate_json("".join(ResponsesExchange(body, 1).whole(reply))).output
    assert item.items() <= whole.model_dump().items()
    *_, delta, _, done, _ = events(ResponsesExchange(body | {"stream": True}, 1).events(reply, USAGE))
    assert done.item.model_dump(exclude={"id"}) == whole.model_dump(exclude={"id"})
    assert delta.delta == item.get("input", "{}")

    output = {"type": f"{whole.type}_output", "call_id": whole.call_id, "output": "Saved."}
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    request = request_of(ResponsesExchange, body | {"input": [HI, searched, whole.model_dump(), output]})
    [call], [earlier] = reply.tool_calls, request.messages[1].tool_calls
    assert call.name in names(request.tools) and len(request.tools) == len(tools)
    assert (earlier.function.name, earlier.function.arguments) == (call.name, json.loads(call.arguments))
    assert (request.messages[2].tool_call_id, request.messages[2].text) == (call.id, "Saved.")


def test_chat_has_custom_tools_too():
    custom = {"type": "custom", "custom": {"name": "patch"}}
    body = {"messages": [HI], "tools": [WEATHER, custom], "tool_choice": custom}
    reply = ChatCompletion.model_validate_json("".join(ChatExchange(body, 1).whole(calling("patch", input="a"))))
    message = reply.choices[0].message
    assert message.tool_calls[0].custom.input == "a"
    request = request_of(ChatExchange, body | {"messages": [HI, message.model_dump()]})
    assert names(request.callable_tools) == ["patch"]
    assert request.messages[1].tool_calls[0].function.arguments == {"input": "a"}


def test_tools_that_the_conversation_brings_are_offered_once():
    item = {"type": "additional_tools", "role": "developer", "tools": [SAVE, PATCH]}
    request = request_of(ResponsesExchange, {"input": [HI, item, item], "tools": [SAVE]})
    assert names(request.tools) == ["save", "patch"] and "a+" in request.tools[1].function.description


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(mode):
    def chat(name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return request_of(ChatExchange, {"messages": [HI], "tools": [WEATHER, CLOCK], "tool_choice": choice})

    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "clock"}]}
    tools = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
    responses = request_of(ResponsesExchange, {"input": "Hi", "tools": tools, "tool_choice": choice})
    for request in chat("clock"), responses, decode_request(encode_request(responses).SerializeToString()):
        assert (names(request.tools), names(request.callable_tools)) == (["weather", "clock"], ["clock"])
        assert (request.must_call, request.has_grammar) == (mode == "required", True)
    with pytest.raises(InvalidRequestError, match="not among `tools`"):
        chat("other")


def test_claude_codes_changing_line_is_left_out():
    line = "x-anthropic-billing-header: cc_version=9.0.1; cch=11aa1;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    for system in blocks, f"{line}\nBe brief.":
        assert request_of(MessagesExchange, {"system": system, "messages": [HI]}).messages[0].text == "Be brief."
        messages = [{"role": "system", "content": system}, {"role": "user", "content": line}]
        assert [each.text for each in request_of(ChatExchange, {"messages": messages}).messages] == ["Be brief.", line]


def test_all_the_text_of_anthropics_blocks_reaches_the_model():
    text = [{"type": "text", "text": "Body"}]
    content = [
        {"type": "search_result", "title": "Title", "source": "Source", "content": text},
        {"type": "document", "context": "Context", "source": {"type": "content", "content": text}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "status": "failed", "content": content}
    passing = {"role": "system", "content": "Once", "clear_at": "next_user_message"}
    messages = [HI, passing, {"role": "user", "content": [result]}, passing]
    assert [message.text for message in request_of(MessagesExchange, {"messages": messages}).messages] == [
        "Hi",
        "Error:\nTitle\nSource\nBody\nContext\nBody",
        "Once",
    ]


def test_a_deferred_tool_is_described_where_it_is_loaded():
    tools = [{"name": "find"}, {"name": "save", "description": "Saves.", "defer_loading": True}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "save"}]}
    body = {"messages": [{"role": "user", "content": [result]}], "tools": tools}
    request = request_of(MessagesExchange, body)
    assert [tool.is_listed for tool in request.callable_tools] == [True, False]
    assert request.messages[0].text.endswith('{"name": "save", "description": "Saves."}')
    hosted_search = request_of(MessagesExchange, body | {"tools": [*tools, {"type": "tool_search_tool_bm25"}]})
    assert [tool.is_listed for tool in hosted_search.tools] == [True, True]


def test_a_ping_tells_responses_clients_the_state_so_far():
    exchange = ResponsesExchange({"input": "Hi", "stream": True}, 1)
    chunk = replace(Reply("m", "fp", "", [1], []), text="One")
    created, *others, latest = events(exchange.ping("m") + exchange.events(chunk, USAGE) + exchange.ping("m"))
    assert created.type == "response.created" and "response.created" not in [each.type for each in others]
    assert (latest.type, latest.response.output_text) == ("response.in_progress", "One")


def test_a_silent_stream_gets_its_headers_and_pings_once_it_may(monkeypatch):
    monkeypatch.setattr(event_stream, "BEAT_SECONDS", 0)
    sent = []

    async def send(message):
        sent.append(message.get("status") or message["body"])

    async def run():
        pings = ["", "", "a", "b"]
        pinging = asyncio.create_task(event_stream.EventStream(send).keep_alive(lambda: pings.pop(0)))
        while pings:
            assert len(pings) < 2 or not sent
            await asyncio.sleep(0)
        pinging.cancel()

    asyncio.run(run())
    assert sent == [200, b"a", b"b"]
