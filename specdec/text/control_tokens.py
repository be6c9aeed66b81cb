"""Only a chat template can produce control tokens: their spellings in a message stay text.

A message's spellings are escaped before the template sees them, so those left in the rendered prompt are its own.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer


class ControlTokens:
    def __init__(self, backend: Tokenizer, spellings: Iterable[str], tags: Iterable[str] = ()) -> None:
        """`spellings` are left to the template, whether they are special tokens, other added tokens or mere text.

        `tags`, such as `<think>`, may also come from the operator and the model.
        """
        self._spelling_without_tags = _any_of(set(spellings))
        reserved = {*spellings, *tags}
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._tokens = {token_id: token for token_id, token in added.items() if token.content in reserved}
        self._spelling = _any_of(reserved)
        self._initial = _any_of({spelling[0] for spelling in reserved})
        self._longest = max(map(len, reserved), default=0)
        self._beginnings = {spelling[:length] for spelling in reserved for length in range(1, len(spelling))}

    def escape(self, value: Any, mark: str, *, keeps_tags: bool = False) -> Any:
        """Messages, or any part of them, without reserved spellings. No client may be able to guess `mark`."""

        def hide(found: re.Match[str]) -> str:
            return f"{mark}{found[0].encode().hex()}."

        if isinstance(value, str):
            return (self._spelling_without_tags if keeps_tags else self._spelling).sub(hide, value)
        if isinstance(value, list):
            return [self.escape(item, mark, keeps_tags=keeps_tags) for item in value]
        if not isinstance(value, dict):
            return value
        escaped = {
            self.escape(key, mark): self.escape(item, mark, keeps_tags=keeps_tags) for key, item in value.items()
        }
        if value.get("type") == "text" and isinstance(value.get("text"), str):
            # A spelling may be split over parts that the template joins.
            text = escaped["text"]
            start = self._start_of_unfinished(text)
            escaped["text"] = text[:start] + self._initial.sub(hide, text[start:])
        return escaped

    def encode(self, prompt: str, mark: str, *, add_special_tokens: bool = False) -> list[int]:
        """The tokens of a prompt that was rendered from escaped messages."""
        if mark not in prompt:
            return encode_text(self._backend, prompt, add_special_tokens=add_special_tokens)
        # In one go: a tokenizer may treat the start of its input specially, so parts would come out differently.
        tokenizer, original_ids = self._aliasing_tokenizer
        token_ids = encode_text(tokenizer, self._with_aliases(prompt, mark), add_special_tokens=add_special_tokens)
        return [original_ids.get(token_id, token_id) for token_id in token_ids]

    def _start_of_unfinished(self, text: str) -> int:
        end = len(text.rstrip())
        starts = range(max(0, end - self._longest), end)
        return next((start for start in starts if text[start:end] in self._beginnings), len(text))

    def _with_aliases(self, prompt: str, mark: str) -> str:
        """The prompt unescaped, with an alias for each of the template's own control tokens."""
        parts = [unescape(part, mark) for part in self._spelling.split(prompt)]
        text = "".join(parts)
        token_starts = self._token_starts(text)
        start = 0
        for index, part in enumerate(parts):
            is_from_template = index % 2 == 1  # `split` puts the matches at odd places
            if is_from_template and start in token_starts:
                parts[index] = self._aliases[token_starts[start]]
            start += len(part)
        return "".join(parts)

    def _token_starts(self, text: str) -> dict[int, int]:
        """Control tokens' ids by their places. Some tokenizers recognise a spelling only after a space."""
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        return {
            text.find(self._tokens[token_id].content, start, stop): token_id
            for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
            if token_id in self._tokens
        }

    @cached_property
    def _aliases(self) -> dict[int, str]:
        secret = secrets.token_hex(16)
        return {token_id: f"{secret}{token_id}x" for token_id in self._tokens}

    @cached_property
    def _aliasing_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that knows control tokens by their aliases alone, and the id that each alias's id stands for."""
        tokenizer = Tokenizer.from_str(self._backend.to_str())
        tokenizer.add_special_tokens([AddedToken(token.content, special=True) for token in self._tokens.values()])
        tokenizer.encode_special_tokens = True  # as plain text
        aliases = [
            AddedToken(self._aliases[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for token_id, token in self._tokens.items()
        ]
        tokenizer.add_tokens(aliases)
        token_map = tokenizer.get_vocab()
        return tokenizer, {token_map[alias]: token_id for token_id, alias in self._aliases.items()}


def new_mark() -> str:
    """Digits, so that a template may change the case of a text or sort by it, with the same result every time."""
    return f"0000{secrets.randbits(128):039}"


def unescape(text: str, mark: str) -> str:
    return re.sub(rf"{mark}([0-9a-fA-F]+)\.", lambda found: bytes.fromhex(found[1]).decode(), text)


def encode_text(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    # The batch form lets other threads run meanwhile.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _any_of(spellings: set[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # which never matches
    return re.compile(f"({alternatives})")
