"""The calls of Qwen3.5 and Qwen3-Coder. A value is bare text, so only its schema says whether it is a string."""

import re
from contextlib import suppress
from typing import Any

from specdec.errors import InvalidRequestError
from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.json_calls import DECODER, to_json
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.rules import Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions, Json

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_KEY = re.compile(r"\s*<parameter=([^>\n]+)>")
_END_OF_VALUE = re.compile(r"</parameter>(?=\s*<parameter=|\s*\Z)")
_CLOSING = "\n</parameter>\n"
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as some of the templates print them


class XmlCalls(CallSyntax):
    opens = ("<tool_call>",)
    closes = "</tool_call>"
    separator = "\n"

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        function = _FUNCTION.fullmatch(markers.spell(body))
        if not function:
            raise ValueError("a call has no function")
        root = functions.get(function[1], {})
        known = shapes.resolve(root, root).get("properties")
        rest = function[2].rstrip()
        arguments = {}
        while rest:
            key = _KEY.match(rest)
            end = _END_OF_VALUE.search(rest)
            if not (key and end):
                raise ValueError("a parameter is malformed")
            text = rest[key.end() : end.start()].removeprefix("\n").removesuffix("\n")
            schema = known.get(key[1]) if isinstance(known, dict) else None
            arguments[key[1]] = _read_value(text, shapes.alternatives(schema, root))
            rest = rest[end.end() :]
        return [FunctionCall(function[1], arguments)]

    def is_inside_a_value(self, body: str) -> bool:
        return body.rfind("<parameter=") > max(body.rfind("</parameter>"), body.rfind("</function>"))

    def write_body(self, call: FunctionCall) -> str:
        parameters = [f"<parameter={key}>\n{_bare(value)}{_CLOSING}" for key, value in call.arguments.items()]
        return f"\n<function={call.name}>\n{''.join(parameters)}</function>\n"

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        closing = rules.literal("</function>\n")
        options = []
        for name, schema in functions.items():
            opening = rules.literal(f"\n<function={name}>\n")
            options.append(f"{opening} {_parameters_rule(rules, name, schema)} {closing}")
        return either(options)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _read_value(text: str, options: list[Json]) -> Any:
    listed = [value for option in options for value in shapes.listed_values(option) or ()]
    if text in listed:
        return text
    value: Any = _PYTHON_CONSTANTS.get(text.strip(), text)
    with suppress(ValueError):
        value = DECODER.decode(text)

    if isinstance(value, str):  # only a string with a pattern, a format or a length is written in quotes
        return text if any(map(shapes.is_any_string, options)) else value
    may_be_string = any(option.get("type") == "string" for option in options)
    fits_another = any(_may_fit(value, option) for option in options if option.get("type") != "string")
    return text if may_be_string and not fits_another else value


def _may_fit(value: Any, schema: Json) -> bool:
    kinds = {"null": type(None), "boolean": bool, "integer": int, "array": list, "object": dict}
    if schema.get("type") == "number":
        return type(value) in (int, float)
    return type(value) is kinds.get(str(schema.get("type")), type(value))


def _parameters_rule(rules: Rules, name: str, root: Json) -> str:
    schema = shapes.resolve(root, root)
    known = shapes.properties(schema)
    if known is None:
        raise InvalidRequestError(
            f"tools: the parameters of {name} cannot be enforced: this model writes them one by one, "
            "so their top level takes only type, properties, required and additionalProperties"
        )
    if not known and schema.get("additionalProperties", True) is not False:
        value = _value_rule(rules, schema.get("additionalProperties"), root)
        return rf'("<parameter=" /[^>\n]+/ ">\n" {value})*'
    parameters = []
    for key, value in known.items():
        opening = rules.literal(f"<parameter={key}>\n")
        optional = "" if key in schema.get("required", ()) else "?"
        parameters.append(f"({opening} {_value_rule(rules, value, root)}){optional}")
    return " ".join(parameters)


def _value_rule(rules: Rules, schema: Any, root: Json) -> str:
    options = shapes.alternatives(schema, root)
    if any(not option or shapes.is_any_string(option) for option in options):
        return rules.text_through(_CLOSING)
    expressions = []
    for option in options:
        if values := shapes.listed_values(option):
            spellings = {_bare(value) for value in values}
            spellings |= {name for name, constant in _PYTHON_CONSTANTS.items() if any(v is constant for v in values)}
            expressions += [rules.literal(spelling + _CLOSING) for spelling in sorted(spellings)]
        else:
            expressions.append(f"{rules.json(shapes.standalone(option, root))} {rules.literal(_CLOSING)}")
    return either(expressions)
