"""Rewrites what zod and pydantic emit into what llguidance takes, and finds the keyword that it does not take.

A rewritten schema allows nothing that the original forbids.
"""

from collections.abc import Callable, Iterator
from typing import Any

from specdec.ingress.dialects import shapes
from specdec.ingress.dialects.syntax import Json
from specdec.validation import quote

_HOLD_ONE = {"items", "additionalProperties", "propertyNames", "not", "if", "then", "else", "contains"}
_HOLD_A_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_HOLD_A_MAPPING = {"properties", "patternProperties", "$defs", "definitions"}
_UUID_VERSIONS = {f"uuid{version}": version for version in range(1, 9)}
_FORMATS_OF_ANY_STRING = {"binary", "password", "path", "file-path", "directory-path"}


def rewrite(root: Json) -> None:
    for _, schema in list(_walk(root)):
        _rewrite_format(schema)
        _rewrite_property_names(schema, root)
        _rewrite_tagged_union(schema, root)


def find_culprit(root: Json, problem_of: Callable[[Json], str]) -> str | None:
    """Names the innermost keyword that fails when it stands alone."""
    for place, schema in _walk(root):
        basis = {"type": schema["type"]} if "type" in schema else {}
        for keyword, value in schema.items():
            if keyword in ("$ref", "$defs", "definitions") or (_has_references(value) and keyword != "oneOf"):
                continue
            if problem := problem_of(shapes.standalone(basis | {keyword: value}, root)):
                return f"{quote(keyword)} at {quote(place)}: {problem}"
    return None


def _walk(schema: Any, place: str = "#") -> Iterator[tuple[str, Json]]:
    """Inner schemas first."""
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in _HOLD_ONE:
            yield from _walk(value, f"{place}/{keyword}")
        elif keyword in _HOLD_A_LIST and isinstance(value, list):
            for index, item in enumerate(value):
                yield from _walk(item, f"{place}/{keyword}/{index}")
        elif keyword in _HOLD_A_MAPPING and isinstance(value, dict):
            for key, item in value.items():
                yield from _walk(item, f"{place}/{keyword}/{key}")
    yield place, schema


def _has_references(value: Any) -> bool:
    return "'$ref'" in repr(value)


def _rewrite_format(schema: Json) -> None:
    name = str(schema.get("format"))
    if name in _FORMATS_OF_ANY_STRING:
        del schema["format"]
    elif name in _UUID_VERSIONS and "pattern" not in schema:
        del schema["format"]
        digits = "[0-9a-f]"
        version = _UUID_VERSIONS[name]
        schema["pattern"] = f"^{digits}{{8}}-{digits}{{4}}-{version}{digits}{{3}}-[89ab]{digits}{{3}}-{digits}{{12}}$"


def _rewrite_property_names(schema: Json, root: Json) -> None:
    if "propertyNames" not in schema:
        return
    names = shapes.resolve(schema["propertyNames"], root)
    demands = names.keys() - {"type"}
    if names.get("type", "string") != "string" or (demands and schema.keys() & {"properties", "patternProperties"}):
        return
    values = schema.get("additionalProperties", True)
    if demands == {"pattern"} and isinstance(names["pattern"], str):
        schema |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    elif listed := shapes.listed_values(names):
        schema |= {"properties": {key: values for key in listed if isinstance(key, str)}, "additionalProperties": False}
    elif demands:
        return
    del schema["propertyNames"]


def _rewrite_tagged_union(schema: Json, root: Json) -> None:
    """A tag with a default may be left out, so the options overlap. Demanding it tells them apart."""
    match schema:
        case {"oneOf": [*options], "discriminator": {"propertyName": str(tag)}}:
            schema["oneOf"] = [{"allOf": [option, {"required": [tag]}]} for option in options]
