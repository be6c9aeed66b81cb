"""The ways in which a quantisation config names modules."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from specdec.errors import ConfigError

Names = Sequence[str]  # of one module


def listed(entries: Iterable[str] | None) -> Callable[[Names], bool]:
    """An entry is the end of a module's name or of one that holds it, or a regular expression for its start."""
    entries = [entry.rstrip(".") for entry in entries or ()]
    endings = tuple(entry for entry in entries if re.fullmatch(r"[\w.]+", entry))
    patterns = [re.sub(r"^\*", ".*", entry) for entry in set(entries).difference(endings)]
    matches = matching(rf"(?:{pattern})(?:\.|$)" for pattern in patterns)

    @cache
    def has_ending(name: str) -> bool:
        return bool(name) and (has_ending(name.rpartition(".")[0]) or name.endswith(endings))

    return lambda names: any(map(has_ending, names)) or matches(names)


def matching(patterns: Iterable[str]) -> Callable[[Names], bool]:
    """Regular expressions for the start of a name."""
    try:
        compiled = list(map(re.compile, patterns))
    except re.error as error:
        raise ConfigError(f"its quantization_config has the faulty pattern {error.pattern!r}: {error}") from None
    return lambda names: any(pattern.match(name) for pattern in compiled for name in names)
