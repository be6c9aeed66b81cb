"""Tells a chat template the date, in place of the local clock that transformers would have it read."""

from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any

_CLOCK = "strftime_now"
_DIRECTIVES = "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ"
# transformers lets no function into a template, but a macro can hide its own.
_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, text in date_spellings %}{% set result.text = result.text.replace(directive, text) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}\n"
)


def utc_today() -> date:
    return datetime.now(UTC).date()


def reads_date(template: str | None) -> bool:
    return _CLOCK in (template or "")


def with_date(template: str, today: date) -> tuple[str, dict[str, Any]]:
    """The template to render, and the further variables that it needs."""
    return (_MACRO + template, {"date_spellings": spell_date(today)}) if reads_date(template) else (template, {})


@lru_cache(2)
def spell_date(today: date) -> tuple[tuple[str, str], ...]:
    """What to replace in a `strftime` format, in this order. The time of day is always midnight."""
    midnight = datetime.combine(today, time(), UTC)
    directives = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in _DIRECTIVES]
    return ("%%", "\0"), *((directive, midnight.strftime(directive)) for directive in directives), ("\0", "%")
