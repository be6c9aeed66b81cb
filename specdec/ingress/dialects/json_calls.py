"""The families whose calls are JSON."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from specdec.ingress.dialects.literals import DECODER, read_literal, read_literal_at
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.rules import Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions, Json

_BETWEEN_VALUES = re.compile(r"[\s;,}]*")  # with any brace too many
_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonCalls(CallSyntax):
    """A body is objects with a name and arguments, alone or in a list."""

    arguments_key = "arguments"

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        text = markers.spell(body).strip()
        text += "}" if text.endswith("}") else ""  # in case the outer one is missing
        items = []
        position = 0
        while position < len(text):
            value, end = read_literal_at(text, position)
            items += value if isinstance(value, list) else [value]
            position = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        return list(map(_as_call, items))

    def head(self, name: str) -> str:
        return f'{{"name": {to_json(name)}'

    def is_inside_a_value(self, body: str) -> bool:
        try:
            DECODER.decode(body)
        except (ValueError, RecursionError) as error:
            return str(error).startswith("Unterminated string")
        return False

    def write_body(self, call: FunctionCall) -> str:
        return to_json({"name": call.name, self.arguments_key: call.arguments})

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        options = []
        for name, schema in functions.items():
            head = rules.literal(f'{{"name": {to_json(name)}, "{self.arguments_key}": ')
            options.append(f'{head} {rules.json(schema)} "}}"')
        return either(options)


class HermesCalls(JsonCalls):
    """Qwen2.5, Qwen3, Qwen3-VL, SmolLM3, Granite 4, and many fine-tunes."""

    opens = ("<tool_call>",)
    closes = "</tool_call>"
    separator = "\n"

    def write_body(self, call: FunctionCall) -> str:
        return f"\n{super().write_body(call)}\n"

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        return rf'"\n" {super().body_rule(rules, functions)} "\n"'


class LlamaCalls(JsonCalls):
    opens = ("<|python_tag|>",)
    bare_opens = ('{"name"', '{"type": "function"')
    arguments_key = "parameters"
    has_one_call_a_turn = True

    def write(self, calls: Sequence[FunctionCall]) -> str:
        return "; ".join(map(self.write_body, calls))


class _ListedCalls(JsonCalls):
    """One block holds them all."""

    def write(self, calls: Sequence[FunctionCall]) -> str:
        return f"{self.opens[0]}[{', '.join(map(self.write_body, calls))}]{self.closes}"

    def rule(self, rules: Rules, functions: Functions, *, may_repeat: bool) -> str:
        item = rules.named(self.body_rule(rules, functions))
        others = f'(", " {item})*' if may_repeat else ""
        return f'" "? "[" {item} {others} "]" {rules.tags(self.closes)}'


class GraniteCalls(_ListedCalls):
    opens = ("<|tool_call|>", "<tool_call>")
    bare_opens = ('[{"name"', '[{"arguments"')


class PhiCalls(_ListedCalls):
    opens = ("<|tool_call|>", "functools")
    closes = "<|/tool_call|>"
    bare_opens = ('[{"name"',)

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        """The template takes the tools as a text on the system message."""
        if not tools:
            return
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["tools"] = to_json([tool["function"] for tool in tools])


class ListedMistralCalls(_ListedCalls):
    opens = ("[TOOL_CALLS]",)

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        _shorten_ids(messages)


class NamedMistralCalls(CallSyntax):
    """Since Mistral Small 3.2."""

    opens = ("[TOOL_CALLS]",)
    inner_tags = ("[ARGS]", "[CALL_ID]")

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        head, _, arguments = markers.spell(body).partition("[ARGS]")
        name = head.partition("[CALL_ID]")[0]
        return [FunctionCall(name.strip(), read_literal(arguments))]

    def write_body(self, call: FunctionCall) -> str:
        return f"{call.name}[ARGS]{to_json(call.arguments)}"

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        between = f"({rules.tags('[CALL_ID]')} /{_MISTRAL_ID.pattern}/)? {rules.tags('[ARGS]')}"
        return either(f"{rules.literal(name)} {between} {rules.json(schema)}" for name, schema in functions.items())

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        _shorten_ids(messages)


def _as_call(item: Any) -> FunctionCall:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError("a call has no name")
    has_arguments = "arguments" in item or "parameters" in item
    if not has_arguments and item.keys() - {"name", "type", "id"}:
        raise ValueError("a call's arguments are out of place")
    arguments: Any = item.get("arguments", item.get("parameters", {}))
    return FunctionCall(item["name"], read_literal(arguments) if isinstance(arguments, str) else arguments)


def _shorten_ids(messages: list[Json]) -> None:
    """Mistral's templates refuse any id but nine letters and digits."""

    def shorten(call_id: str) -> str:
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = shorten(message.get("tool_call_id", ""))
        for call in message.get("tool_calls", ()):
            call["id"] = shorten(call["id"])
