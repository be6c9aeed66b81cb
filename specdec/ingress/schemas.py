"""Turns a request's schema into a grammar, once, in a sandbox and under a deadline."""

import asyncio
import json
from typing import Any

from cachetools import LRUCache

from specdec.api.request import MAX_SCHEMA_CHARACTERS
from specdec.ingress.parser import Parser, unusable_schema
from specdec.sandbox import CrashError, SandboxPool

_CACHED_CHARACTERS = 16 << 20


class SchemaCompiler:
    def __init__(self, parsers: SandboxPool) -> None:
        self._parsers = parsers
        self._grammars = LRUCache[tuple[bytes, str], str](_CACHED_CHARACTERS, getsizeof=len)

    async def compile(self, schema: dict[str, Any], tenant: bytes, seconds: float) -> str:
        text = await asyncio.to_thread(_as_text, schema)
        if grammar := self._grammars.get((tenant, text)):
            return grammar
        try:
            grammar = await self._parsers.run(Parser.compile_schema, text, seconds=seconds)
        except TimeoutError:
            raise unusable_schema(f"compiling it took more than max_schema_seconds ({seconds:g})") from None
        except CrashError:
            raise unusable_schema("it crashed the compiler, most likely by nesting too deeply") from None
        self._grammars[tenant, text] = grammar
        return grammar


def _as_text(schema: dict[str, Any]) -> str:
    """Written bit by bit, so that a huge one is given up early."""
    parts = []
    length = 0
    try:
        for part in json.JSONEncoder(allow_nan=False).iterencode(schema):
            parts.append(part)
            length += len(part)
            if length > MAX_SCHEMA_CHARACTERS:
                raise ValueError(f"its length is past the limit of {MAX_SCHEMA_CHARACTERS} characters")
    except (ValueError, TypeError, RecursionError) as error:
        raise unusable_schema(str(error)) from None
    return "".join(parts)
