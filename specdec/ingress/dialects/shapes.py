"""Questions about a part of a JSON schema, for the families that do not write their arguments as JSON."""

from typing import Any

from specdec.ingress.dialects.syntax import Json

_MAX_HOPS = 8
_NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions", "$schema", "$comment"}


def resolve(schema: Any, root: Json) -> Json:
    """Its demands alone, with a plain reference followed."""
    for _ in range(_MAX_HOPS):
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        schema = {key: value for key, value in schema.items() if key not in _NOTES and not key.startswith("x-")}
        if schema.keys() != {"$ref"} or not str(schema["$ref"]).startswith("#/"):
            break
        target: Any = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            break
        schema = target
    return schema


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The schemas of which a value has to fit one."""
    schema = resolve(schema, root)
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [resolve(option, root) for option in schema["anyOf"]]
    if isinstance(schema.get("type"), list) and not schema.keys() & {"enum", "const"}:
        return [schema | {"type": kind} for kind in schema["type"]]
    return [schema]


def is_any_string(schema: Json) -> bool:
    return schema == {"type": "string"}


def listed_values(schema: Json) -> list[Any] | None:
    """All that it allows, if it lists them."""
    if schema == {"type": "boolean"}:
        return [True, False]
    if schema == {"type": "null"}:
        return [None]
    if schema.keys() - {"type", "enum", "const"}:
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def properties(schema: Json) -> Json | None:
    """Of an object that is valid whenever its required keys are there and every value is."""
    known = schema.get("properties", {})
    if schema.keys() - {"type", "properties", "required", "additionalProperties"} or not isinstance(known, dict):
        return None
    is_object = schema.get("type", "object" if known else None) == "object"
    return known if is_object and known.keys() >= set(schema.get("required", ())) else None


def standalone(schema: Json, root: Json) -> Json:
    """With all that it refers to."""
    moved = _with_moved_references(schema)
    if moved == schema:
        return schema
    return moved | {"$defs": {"root": _with_moved_references(root)}}


def _with_moved_references(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_moved_references, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _with_moved_references(item) for key, item in value.items()}
    if isinstance(value.get("$ref"), str) and value["$ref"].startswith("#"):
        moved["$ref"] = "#/$defs/root" + value["$ref"][1:]
    return moved
