"""Questions about a part of a JSON schema."""

from collections.abc import Iterator
from typing import Any

from specdec.ingress.dialects.syntax import Json

_MAX_HOPS = 8
_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions", "$schema", "$comment"}


def resolve(schema: Any, root: Json) -> Json:
    """Its demands alone, with a plain reference followed."""
    for _ in range(_MAX_HOPS):
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        schema = {key: value for key, value in schema.items() if key not in _NOTES and not key.startswith("x-")}
        target = _target(schema, root) if schema.keys() == {"$ref"} else None
        if target is None:
            break
        schema = target
    return schema


def schemas_of(key: str, root: Json) -> list[Any]:
    """Those that any part of an object's schema gives this key."""
    parts = list(_parts(root, root, set()))
    named = [part["properties"][key] for part in parts if key in _mapping(part, "properties")]
    further = [schema for part in parts for schema in _mapping(part, "patternProperties").values()]
    further += filter(None, (_mapping(part, "additionalProperties") for part in parts))
    return [schema for schema in named if resolve(schema, root)] or named or further


def allows(schema: Any, root: Json, value: Any, *, is_exact: bool) -> bool:
    """Judges by the value's type alone. With `is_exact`, it also has to be among any values that are listed."""
    answers: dict[int, bool] = {}  # references may meet again, or go in a circle
    kinds = _types_of(value)

    def judge(part: Any) -> bool:
        if not isinstance(part, dict):
            return part is not False
        if id(part) not in answers:
            answers[id(part)] = True
            answers[id(part)] = (value is None and part.get("nullable") is True) or (
                fits(part)
                and all(map(judge, [_target(part, root), *_list(part, "allOf")]))
                and all(any(map(judge, _list(part, word) or [True])) for word in ("anyOf", "oneOf"))
                and not (_mapping(part, "not").keys() == {"type"} and fits(part["not"]))
            )
        return answers[id(part)]

    def fits(part: Json) -> bool:
        types = _list(part, "type") or [part.get("type", kinds[0])]
        listed = [part["const"]] if "const" in part else _list(part, "enum") or [value]
        is_listed = any(kinds[-1] in _types_of(each) and (each == value or not is_exact) for each in listed)
        return is_listed and any(kind in types for kind in kinds)

    return judge(schema)


def takes_any_text(schema: Any, root: Json) -> bool:
    return any(not option or is_any_string(option) for option in alternatives(schema, root))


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


def _target(schema: Json, root: Json) -> Any:
    """Of its reference, if it has one that leads somewhere."""
    start, *keys = str(schema.get("$ref")).split("/")
    target: Any = root if start == "#" and keys else None
    for key in keys:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _parts(schema: Any, root: Json, seen: set[int]) -> Iterator[Json]:
    """It, and all the schemas of the same value that it is made of."""
    if isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        listed = (part for word in ("allOf", "anyOf", "oneOf") for part in _list(schema, word))
        for part in _target(schema, root), schema.get("then"), schema.get("else"), *listed:
            yield from _parts(part, root, seen)


def _list(schema: Json, keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _mapping(schema: Json, keyword: str) -> Json:
    return schema[keyword] if isinstance(schema.get(keyword), dict) else {}


def _types_of(value: Any) -> list[str]:
    """The widest last."""
    kind = _TYPES.get(type(value), "number")
    is_whole = kind == "integer" or (kind == "number" and value.is_integer())
    return ["integer", "number"] if is_whole else [kind]


def _with_moved_references(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_moved_references, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _with_moved_references(item) for key, item in value.items()}
    if isinstance(value.get("$ref"), str) and value["$ref"].startswith("#"):
        moved["$ref"] = "#/$defs/root" + value["$ref"][1:]
    return moved
