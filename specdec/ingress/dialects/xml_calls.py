"""The calls of Qwen3.5 and Qwen3-Coder. A value is bare text, so only its schema says whether it is a string."""

import re
from typing import Any

from specdec.errors import InvalidRequestError
from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.arguments import BareText
from specdec.ingress.dialects.json_calls import to_json
from specdec.ingress.dialects.literals import PYTHON_CONSTANTS
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.rules import Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions, Json

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)(</function>)?", re.DOTALL)
_NEXT_FUNCTION = re.compile(r"(?<=</function>)(?=\s*<function=)")
_KEY = re.compile(r"<parameter=([^>\n]+)>")
_END_OF_VALUE = re.compile(r"</parameter>\s*+(?=<parameter=|\Z)")
_CLOSING = "\n</parameter>\n"


class XmlCalls(CallSyntax):
    opens = ("<tool_call>",)
    closes = "</tool_call>"
    unwrapped = ("<function=", "</function>")
    separator = "\n"

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        text = markers.spell(body)
        return [_read_call(part.rstrip(), functions) for part in (_NEXT_FUNCTION.split(text) if functions else [text])]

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


def _read_call(text: str, functions: Functions) -> FunctionCall:
    """The function's closing tag may be missing, or the last parameter's, but not both."""
    function = _FUNCTION.fullmatch(text)
    if not function:
        raise ValueError("a call has no function")
    name, rest = function[1], function[2].strip()
    if function[3] and rest and not rest.endswith("</parameter>"):
        rest = function[2].lstrip() + "</parameter>"
    *entries, unclosed = _END_OF_VALUE.split(rest)
    keys = [key[1] for key in map(_KEY.match, entries) if key]
    if unclosed or len(keys) < len(entries) or not (entries or function[3]):
        raise ValueError("a parameter is malformed")

    arguments = {}
    root = functions.get(name, {})
    for entry in entries:
        # A tag in a value is text, unless it opens one of the tool's parameters that the call would otherwise lack.
        first, *inner = _KEY.finditer(entry)
        tags = [first]
        for tag in inner:
            if tag[1] not in keys and shapes.schemas_of(tag[1], root):
                tags.append(tag)
                keys.append(tag[1])
        for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(entry)], strict=True):
            arguments[tag[1]] = BareText(entry[tag.end() : end].removeprefix("\n").removesuffix("\n"))
    return FunctionCall(name, arguments)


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
    if shapes.takes_any_text(schema, root):
        return rules.text_through(_CLOSING)
    expressions = []
    for option in shapes.alternatives(schema, root):
        if values := shapes.listed_values(option):
            spellings = {_bare(value) for value in values}
            spellings |= {name for name, constant in PYTHON_CONSTANTS.items() if any(v is constant for v in values)}
            expressions += [rules.literal(spelling + _CLOSING) for spelling in sorted(spellings)]
        else:
            expressions.append(f"{rules.json(shapes.standalone(option, root))} {rules.literal(_CLOSING)}")
    return either(expressions)
