"""Gemma 4's calls: like JSON, with bare keys in alphabetical order, and a token for a quotation mark.

JSON itself is read too, and stands in wherever a schema demands more than these rules can say.
"""

import json
import re
from typing import Any

from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.json_calls import to_json
from specdec.ingress.dialects.literals import read_literal
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.rules import Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions, Json

_QUOTE = '<|"|>'
_HEAD = re.compile(r"\s*call:([^{]+)(?=\{)")
_MAX_DEPTH = 4


class GemmaCalls(CallSyntax):
    opens = ("<|tool_call>",)
    closes = "<tool_call|>"
    inner_tags = (_QUOTE,)

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        head = _HEAD.match(body)
        if not head:
            raise ValueError("a call has no name")
        quote = markers.to_symbols(_QUOTE)
        text = quote.join(map(markers.spell, body[head.end() :].split(quote)))
        return [FunctionCall(head[1].strip(), read_literal(text, quote))]

    def head(self, name: str) -> str:
        return f"call:{name}{{"

    def write_body(self, call: FunctionCall) -> str:
        return f"call:{call.name}{_write(call.arguments)}"

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        return either(
            f"{rules.literal(f'call:{name}')} {_value_rule(rules, schema, schema, 0)}"
            for name, schema in functions.items()
        )


def _write(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    return json.dumps(value)


def _value_rule(rules: Rules, schema: Any, root: Json, depth: int) -> str:
    return either(_option_rule(rules, option, root, depth) for option in shapes.alternatives(schema, root))


def _option_rule(rules: Rules, schema: Json, root: Json, depth: int) -> str:
    quote = rules.tags(_QUOTE)
    if shapes.is_any_string(schema):
        return f"{quote} {rules.text_through(_QUOTE)}"
    if values := shapes.listed_values(schema):
        return either(
            f"{quote} {rules.literal(value)} {quote}" if isinstance(value, str) else rules.literal(to_json(value))
            for value in values
        )
    if depth < _MAX_DEPTH and schema.get("type") == "array" and schema.keys() == {"type", "items"}:
        item = rules.named(_value_rule(rules, schema["items"], root, depth + 1))
        return f'"[" ({item} ("," {item})*)? "]"'
    known = shapes.properties(schema)
    if depth < _MAX_DEPTH and known and all(re.fullmatch(r"[\w.-]+", key) for key in known):
        return _object_rule(rules, schema, root, depth)
    return rules.json(shapes.standalone(schema, root))


def _object_rule(rules: Rules, schema: Json, root: Json, depth: int) -> str:
    """Built from the last key backwards. Whichever entry comes first has no comma before it."""
    first_entries: list[str] = []
    later_entries = ""
    required = schema.get("required", ())
    for key in sorted(schema["properties"], key=str.lower, reverse=True):
        value = _value_rule(rules, schema["properties"][key], root, depth + 1)
        entry = rules.named(f"{rules.literal(f'{key}:')} {value}")
        if key in required:
            first_entries.clear()
        first_entries.append(f"{entry} {later_entries}")
        optional = "" if key in required else "?"
        later_entries = rules.named(f'("," {entry}){optional} {later_entries}')
    may_be_empty = "" if required else "?"
    return f'"{{" {either(first_entries)}{may_be_empty} "}}"'
