"""Walks the openai and anthropic packages' request types, so that a field or a kind that they add shows up here."""

import collections.abc
import re
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import MessageCountTokensParams
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from specdec.api.anthropic import MessagesExchange, MessagesTokenCount
from specdec.api.openai import ChatExchange, TextExchange
from specdec.api.responses import ResponsesExchange
from specdec.errors import InvalidRequestError

HI = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HI, "logprobs": True, "tools": [{"type": "function", "function": {"name": "x"}}]}
MESSAGES = {"messages": HI, "tools": [{"name": "x", "input_schema": {}}]}
ROUTES = {
    "chat": (ChatExchange, chat.CompletionCreateParamsStreaming, CHAT),
    "completions": (TextExchange, completions.CompletionCreateParamsStreaming, {"prompt": "Hi"}),
    "responses": (
        ResponsesExchange,
        responses.ResponseCreateParamsStreaming,
        {"input": "Hi", "tools": [{"type": "function", "name": "x"}]},
    ),
    "messages": (MessagesExchange, messages.MessageCreateParamsStreaming, MESSAGES),
    "beta messages": (MessagesExchange, beta_messages.MessageCreateParamsStreaming, MESSAGES),
    "count_tokens": (MessagesTokenCount, MessageCountTokensParams, MESSAGES),
}
# Every refusal has to give one of these reasons.
REASONS = re.compile(
    "stores no|obsolete|write only text|read only text|runs no tools|no moderation model|writes no summaries"
    "|its vendor's models|only OpenAI's models|is offered to the model|request's own fields|ask for one token"
    "|logprobs: true|filling in the middle|pick one|send the file itself"
    "|audio is not supported|send tool_calls instead|only an assistant message has tool_calls"
)
# Where a type allows more than its API does.
VALUES = {"logit_bias": {"1": 1}, "best_of": 2, "url": "data:image/png;base64,AAAA", "data": "AAAA"}
VALUES |= {"image_url": VALUES["url"], "allowed_tools.tools": CHAT["tools"]}
VALUES["tool_choice.tools"] = [{"type": "function", "name": "x"}]
DEPTH = 3


def samples(kind, path):
    """A value of each form that a type allows. An object has its required keys, and each other key in turn."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind)
        extras = get_type_hints(kind, include_extras=True)
        required = [key for key in hints if key == "type" or re.match(r"[\w.]*\bRequired\[", str(extras[key]))]
        is_deep = len(path) >= DEPTH
        values = {key: samples(hints[key], (*path, key)) for key in (required if is_deep else hints)}
        least = {key: values[key][0] for key in required}
        return [least, *(least | {key: value} for key in values for value in values[key] if not is_deep)]
    if origin is Literal:
        return list(arguments)
    for name in ".".join(path[-2:]), path[-1]:
        if name in VALUES and (kind in (str, int) or origin in (dict, collections.abc.Iterable)):
            return [VALUES[name]]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in samples(arguments[0], path)]
    if arguments and origin is not dict:
        return [value for option in arguments if option is not type(None) for value in samples(option, path)]
    return [{str: "x", int: 1, float: 1.0, bool: True}.get(kind, {})]


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_is_taken_or_refused_with_its_reason(route):
    kind, params, body = ROUTES[route]
    unexplained = {}
    for field, hint in get_type_hints(params).items():
        for value in samples(hint, (field,)):
            if field in ("messages", "input") and isinstance(value, list):
                value = [*HI, *value]
            try:
                kind(body | {field: value}, 1)
            except InvalidRequestError as error:
                if not REASONS.search(str(error)):
                    unexplained[str(error)] = {field: value}
    assert not unexplained, "\n".join(f"{error}: {given}" for error, given in unexplained.items())
