"""The protocols' other kinds of tool, as the functions that a model calls, and its calls in their terms again."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specdec.api.exchange import Json, objects
from specdec.api.reply import ToolCall
from specdec.errors import InvalidRequestError
from specdec.validation import quote

# How the types of the tools begin that OpenAI's and Anthropic's servers run, and those of their calls and results.
_HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "mcp", "image_generation", "video_", "clock", "wait"),
    *("code_", "bash_code_", "text_editor_code_", "program", "advisor", "server_tool_use"),
)
_TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Called(NamedTuple):
    """A call, as its client knows the tool."""

    name: str
    namespace: str | None
    text: str | None  # of a custom tool, which takes one text


def is_hosted(item: Json) -> bool:
    """This server runs no tool, so a model is offered none of these."""
    return str(item.get("type")).startswith(_HOSTED)


def unknown_tool(place: str, tool: Json) -> InvalidRequestError:
    problem = f"only its vendor's models know tools of the type {quote(tool.get('type'))}"
    return InvalidRequestError(f"{place}: {problem}; describe it as a function, with a schema")


class Toolbox:
    """Takes tools in the form of the Responses API. One in a namespace keeps its own name, unless another has that."""

    def __init__(self, tools: Iterable[tuple[str, Json]], later: Iterable[tuple[str, Json]] = ()) -> None:
        """The conversation brings the `later` ones, perhaps more than once."""
        members = list(_members(tools))
        given = set(map(_key, members))
        members += {_key(tool): tool for tool in _members(later) if _key(tool) not in given}.values()
        counts = Counter(tool["name"] for tool in members)
        self._names = {
            (space, name): f"{space}__{name}" if space and counts[name] > 1 else name
            for space, name in map(_key, members)
        }
        self._origins = {self._names[_key(tool)]: (*_key(tool), tool["type"] == "custom") for tool in members}
        self.functions = [_function(tool) | {"name": self._names[_key(tool)]} for tool in members]

    def name_of(self, reference: Json) -> Any:
        """The model's name for the tool that a call or a choice names."""
        name = reference.get("name")
        return self._names.get(_key(reference), name) if isinstance(name, str) else name

    def names_in(self, reference: Json) -> list[Any]:
        """A choice may also name a whole namespace."""
        if reference.get("type") == "namespace":
            return [name for (space, _), name in self._names.items() if space == reference.get("name")]
        return [] if is_hosted(reference) else [self.name_of(reference)]

    def called(self, call: ToolCall) -> Called:
        namespace, name, is_custom = self._origins.get(call.name, (None, call.name, False))
        if not is_custom:
            return Called(name, namespace, None)
        arguments = json.loads(call.arguments)
        text = arguments.get("input", next(iter(arguments.values()), ""))
        return Called(name, namespace, text if isinstance(text, str) else json.dumps(text, ensure_ascii=False))


def _key(tool: Json) -> tuple[str | None, str]:
    return str(tool["namespace"]) if tool.get("namespace") else None, tool["name"]


def _members(tools: Iterable[tuple[str, Json]]) -> Iterator[Json]:
    for place, tool in tools:
        if tool.get("type") != "namespace":
            yield from _checked(place, tool)
            continue
        note = f"{tool.get('name')}: {tool.get('description') or ''}"  # which only the first member repeats
        for inner_place, member in objects(tool.get("tools"), f"{place}.tools"):
            description = f"[{note}] {member.get('description') or ''}".strip()
            yield from _checked(inner_place, member | {"namespace": tool.get("name"), "description": description})
            note = str(tool.get("name"))


def _checked(place: str, tool: Json) -> list[Json]:
    if is_hosted(tool):
        return []
    if tool.get("type") not in ("function", "custom"):
        raise unknown_tool(place, tool)
    if not isinstance(tool.get("name"), str):
        raise InvalidRequestError(f"{place}.name: expected a string")
    return [tool]


def _function(tool: Json) -> Json:
    if tool["type"] == "function":
        return tool
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"grammar": {"syntax": syntax, "definition": text}} | {"syntax": syntax, "definition": text}:
            description += f"\nThe input follows this {syntax} grammar:\n{text}"
    return {"description": description.strip(), "parameters": _TEXT_PARAMETERS}
