"""Puts a request's conversation into the form that its model's template and dialect take."""

from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from specdec.api.request import Request
from specdec.errors import InvalidRequestError
from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.dialect import Dialect
from specdec.ingress.dialects.reader import Expectation
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Json
from specdec.protocol.requests import Outline
from specdec.text.chat import Chat
from specdec.text.control_tokens import encode_text, new_mark
from specdec.text.fitting import PROBE_TOOL, TemplateFit, nearest_effort
from specdec.text.tokenizer import ModelTokenizer

_ENDING_TOKENS = 64  # of a prompt, which show whether it has opened a thought
_MAX_OUTLINES = 128
_MAX_OUTLINED_KEYS = 32
_VALUE = 987654321  # stands for an argument's value in an outline


class ChatWriter:
    def __init__(self, tokenizer: ModelTokenizer, dialect: Dialect, variables: dict[str, Any], *, in_parts: bool):
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._variables = variables
        self._in_parts = in_parts
        # By whether a request has tools, which may take another branch of the template.
        self._fits = {
            bool(tools): TemplateFit(partial(self._render_probe, tools), in_parts=in_parts)
            for tools in ([], [PROBE_TOOL])
        }

    def check(self, request: Request) -> None:
        if (request.callable_tools or request.has_earlier_calls) and not self._dialect.syntax:
            raise InvalidRequestError(
                f"{'tools' if request.tools else 'messages'}: this model's chat template has no tool calls, or none in "
                "a known form; serve another model, or give this one a `chat_template` in its config"
            )

    def write(self, request: Request, today: date) -> Chat:
        messages = [message.for_template(in_parts=self._in_parts) for message in request.messages or ()]
        tools = [tool.for_template() for tool in request.tools if tool.is_listed]
        fit = self._fits[bool(tools)]
        chat = replace(
            self._tokenizer.escape_chat(messages, tools, self._variables_of(request, fit)),
            add_generation_prompt=not request.continue_final_message and request.add_generation_prompt is not False,
            continue_final_message=request.continue_final_message,
            add_special_tokens=bool(request.add_special_tokens),
            today=today,
        )
        syntax = self._dialect.syntax
        chat = replace(chat, messages=_with_visible_calls(fit.fit(chat.messages), syntax, fit))
        if syntax:
            syntax.adapt(chat.messages, chat.tools)
        is_off = chat.variables.get("enable_thinking") is False and chat.add_generation_prompt
        return self._dialect.without_thinking(chat) if is_off else chat

    def expect(self, request: Request, token_ids: list[int]) -> Expectation:
        assert request.messages
        ending = self._tokenizer.backend.decode(token_ids[-_ENDING_TOKENS:], skip_special_tokens=False)
        continued = request.messages[-1].text if request.continue_final_message else None
        functions = {tool.function.name: tool.function.parameters or {} for tool in request.callable_tools}
        start = self._dialect.start_after(ending, continued)
        return Expectation(start, functions, request.skip_special_tokens, request.has_grammar)

    def outlines(self, expected: Expectation) -> list[Outline]:
        """What a call of each tool says around its values, for drafting."""
        syntax = self._dialect.syntax
        if not syntax:
            return []
        outlines = []
        for name, schema in list(expected.functions.items())[:_MAX_OUTLINES]:
            texts = syntax.write([FunctionCall(name, _sample_arguments(schema))]).split(str(_VALUE))
            outlines.append([encode_text(self._tokenizer.backend, text) for text in texts if text])
        return outlines

    def _render_probe(self, tools: list[Json], messages: list[Json], **variables: Any) -> str:
        try:
            return self._tokenizer.render(Chat(new_mark(), messages, tools, self._variables | variables))
        except InvalidRequestError:
            return ""

    def _variables_of(self, request: Request, fit: TemplateFit) -> dict[str, Any]:
        variables = dict(self._variables)
        if request.reasoning_effort:
            variables["enable_thinking"] = request.reasoning_effort != "none"
            variables["reasoning_effort"] = request.reasoning_effort
        if request.reasoning_effort == "none":  # most templates that know the others refuse this one
            del variables["reasoning_effort"]
        variables |= request.chat_template_kwargs
        if "reasoning_effort" in variables:
            known = self._dialect.efforts or fit.efforts
            variables["reasoning_effort"] = nearest_effort(variables["reasoning_effort"], known)
        return variables


def _with_visible_calls(messages: list[Json], syntax: CallSyntax | None, fit: TemplateFit) -> list[Json]:
    """Some templates drop a message's calls, or all but its first. The model has to see what it has done."""
    if syntax and not fit.shows_calls:
        return [_with_calls_in_content(message, syntax) for message in messages]
    return _one_call_a_turn(messages) if syntax and syntax.has_one_call_a_turn else messages


def _with_calls_in_content(message: Json, syntax: CallSyntax) -> Json:
    calls = [FunctionCall(**call["function"]) for call in message.get("tool_calls", ())]
    if not calls:
        return message
    content = message["content"]
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": syntax.write(calls)}]}
    return message | {"content": "\n".join(filter(None, [content, syntax.write(calls)]))}


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each further call of a message becomes a turn of its own, just before its result."""
    turns: list[Json] = []
    deferred: list[Json] = []
    for message in messages:
        deferred_ids = [call["id"] for call in deferred]
        answered_id = message.get("tool_call_id", "")
        if message["role"] != "tool":
            turns += map(_turn_of, deferred)
            deferred = []
        elif answered_id in deferred_ids:
            turns.append(_turn_of(deferred.pop(deferred_ids.index(answered_id))))
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            deferred = calls[1:]
        turns.append(message)
    return turns + list(map(_turn_of, deferred))


def _turn_of(call: Json) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _sample_arguments(root: Json) -> Json:
    known = shapes.resolve(root, root).get("properties")
    if not isinstance(known, dict):
        return {}
    arguments: Json = {}
    for key, schema in list(known.items())[:_MAX_OUTLINED_KEYS]:
        is_string = shapes.allows(schema, root, "", is_exact=False)
        arguments[key] = str(_VALUE) if is_string else _VALUE
    return arguments
