"""The tags that structure a reply. Where a tag has a token of its own, only that token counts, and not its spelling.

A reader sees such a token as a symbol: a lone surrogate, which no decoded text can hold.
"""

import re
from collections.abc import Mapping

_FIRST_SYMBOL = 0xD800


class Markers:
    def __init__(self, token_ids: Mapping[str, int], control_token_ids: frozenset[int]) -> None:
        """`token_ids` are those of the tags that have one, by their spellings."""
        self.token_ids = dict(token_ids)
        self._symbols = {spelling: chr(_FIRST_SYMBOL + place) for place, spelling in enumerate(token_ids)}
        self._by_id = {token_ids[spelling]: (spelling, symbol) for spelling, symbol in self._symbols.items()}
        self._spellings = {ord(symbol): spelling for spelling, symbol in self._symbols.items()}
        self._visible = {
            code: "" if token_ids[spelling] in control_token_ids else spelling
            for code, spelling in self._spellings.items()
        }
        alternatives = "|".join(map(re.escape, token_ids)) or "(?!)"  # which never matches
        self._pattern = re.compile(f"({alternatives})")

    def mark(self, token_id: int, text: str) -> str:
        """The text that a token added, as a reader is to see it."""
        if token_id not in self._by_id:
            return text
        spelling, symbol = self._by_id[token_id]
        return text.removesuffix(spelling) + symbol

    def split(self, spelled: str) -> list[str]:
        """Into the tags that have tokens, and the text between them."""
        return [part for part in self._pattern.split(spelled) if part]

    def to_symbols(self, spelled: str) -> str:
        return "".join(self._symbols.get(part, part) for part in self.split(spelled))

    def spell(self, text: str, *, skip_control_tokens: bool = False) -> str:
        return text.translate(self._visible if skip_control_tokens else self._spellings)
