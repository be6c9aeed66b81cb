"""JSON schemas that are hard on a grammar engine."""

_NAMED_TWICE = {"required": ["a"], "patternProperties": {"^a$": {"type": "boolean"}}, "additionalProperties": False}
_TRAP = {"type": "object", **_NAMED_TWICE}
_COMMA_ONLY = {"type": "object", "properties": {"n": {"const": 1}, "trap": _TRAP}, "required": ["n", "trap"]}

# After its one property such an object allows a comma, and then no name.
DEAD_ENDS = [
    {"type": "array", "items": _TRAP, "minItems": 20},
    {"type": "array", "items": _COMMA_ONLY | {"additionalProperties": False}, "minItems": 20},
]
