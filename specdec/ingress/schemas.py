"""Turns what a request demands of its reply into a grammar, once, in a sandbox and under a deadline."""

import asyncio
import json
from typing import Any

from cachetools import LRUCache

from specdec.api.request import Request
from specdec.api.tools import Function
from specdec.api.values import MAX_SCHEMA_CHARACTERS
from specdec.ingress.dialects.dialect import Dialect
from specdec.ingress.dialects.reader import Start
from specdec.ingress.grammars import Form, GrammarRequest, ToolForm, unusable
from specdec.ingress.parser import Parser
from specdec.sandbox import CrashError, MemoryLimitError, SandboxPool

_CACHED_CHARACTERS = 16 << 20


class SchemaCompiler:
    def __init__(self, parsers: SandboxPool) -> None:
        self._parsers = parsers
        self._grammars = LRUCache[tuple[bytes, GrammarRequest], str](_CACHED_CHARACTERS, getsizeof=len)

    async def compile(
        self, request: Request, dialect: Dialect | None, start: Start, tenant: bytes, seconds: float
    ) -> str:
        wanted = await asyncio.to_thread(describe_demands, request, dialect, start)
        if grammar := self._grammars.get((tenant, wanted)):
            return grammar
        try:
            grammar = await self._parsers.run(Parser.build_grammar, wanted, seconds=seconds)
        except TimeoutError:
            raise unusable(wanted.field, f"compiling it took more than max_schema_seconds ({seconds:g})") from None
        except MemoryLimitError as error:
            raise unusable(wanted.field, str(error)) from None
        except CrashError:
            raise unusable(wanted.field, "it crashed the compiler, most likely by nesting too deeply") from None
        if len(grammar) <= _CACHED_CHARACTERS:
            self._grammars[tenant, wanted] = grammar
        return grammar


def describe_demands(request: Request, dialect: Dialect | None, start: Start) -> GrammarRequest:
    tools = tuple(_tool_form(tool.function) for tool in request.callable_tools)
    return GrammarRequest(dialect, start, _answer_form(request), tools, request.must_call, request.may_call_twice)


def _tool_form(function: Function) -> ToolForm:
    schema = _as_text(function.parameters or {}, f"tools: {function.name}")
    return ToolForm(function.name, schema, is_strict=bool(function.strict))


def _answer_form(request: Request) -> Form | None:
    if not request.has_format:
        return None
    outputs = request.structured_outputs
    field = "structured_outputs" if outputs else "response_format"
    if outputs and outputs.regex:
        return Form(field, "regex", outputs.regex)
    if outputs and outputs.grammar:
        return Form(field, "gbnf", outputs.grammar)
    if outputs and outputs.choice:
        return Form(field, "choice", _as_text(outputs.choice, field))
    given = outputs or request.response_format.json_schema
    schema = given.body if given and given.body is not None else {"type": "object"}
    return Form(field, "json_schema", _as_text(schema, field))


def _as_text(schema: Any, field: str) -> str:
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
        raise unusable(field, str(error)) from None
    return "".join(parts)
