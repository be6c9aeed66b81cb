"""Builds the grammar of a reply. This runs in a sandbox, since a schema can crash or stall llguidance."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llguidance import LLMatcher, grammar_from

from specdec.errors import InvalidRequestError
from specdec.ingress.dialects.dialect import Demand, Dialect
from specdec.ingress.dialects.reader import Start
from specdec.ingress.dialects.rules import Rules, json_grammar
from specdec.ingress.dialects.syntax import Json
from specdec.ingress.schema_rewriting import find_culprit, rewrite

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Form(NamedTuple):
    """Of an answer."""

    field: str  # of the request, for errors
    kind: Literal["json_schema", "regex", "choice", "gbnf"]
    source: str


class ToolForm(NamedTuple):
    name: str
    schema: str
    is_strict: bool


@dataclass(frozen=True)
class GrammarRequest:
    dialect: Dialect | None  # None without a chat
    start: Start
    answer: Form | None
    tools: tuple[ToolForm, ...] = ()
    must_call: bool = False
    may_repeat: bool = True

    @property
    def field(self) -> str:
        return self.answer.field if self.answer else "tools"


def unusable(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: the schema cannot be used: {problem}")


def build_grammar(request: GrammarRequest) -> str:
    answer = _answer_grammar(request.answer) if request.answer else None
    if not request.dialect:
        return json.dumps({"grammars": [answer]})
    rules = Rules(request.dialect.markers)
    functions = {tool.name: _arguments_schema(tool, request) for tool in request.tools}
    expression = rules.embed(answer) if answer else None
    demand = Demand(request.start, expression, functions, request.must_call, request.may_repeat)
    grammar = rules.finish(request.dialect.rule(rules, demand))
    if problem := _problem(grammar):
        raise unusable(request.field, problem)
    return grammar


def _answer_grammar(form: Form) -> Json:
    if form.kind == "json_schema":
        return json_grammar(_usable_schema(form.source, form.field))
    try:
        source = grammar_from(form.kind, form.source)
    except MemoryError:
        raise
    except Exception as error:  # its GBNF reader raises a bare one
        raise unusable(form.field, _headline(str(error))) from None
    grammar = json.loads(source)["grammars"][0] if form.kind == "regex" else {"lark_grammar": source}
    if problem := _problem(json.dumps({"grammars": [grammar]})):
        raise unusable(form.field, problem)
    return grammar


def _arguments_schema(tool: ToolForm, request: GrammarRequest) -> Json:
    """A tool that is not strict keeps as much of its schema as can be enforced."""
    if tool.schema == "{}":
        return _NO_ARGUMENTS
    try:
        schema = _ANY_OBJECT | _usable_schema(tool.schema, f"tools: {tool.name}")
        assert request.dialect and request.dialect.syntax
        request.dialect.syntax.body_rule(Rules(request.dialect.markers), {tool.name: schema})
    except InvalidRequestError:
        if tool.is_strict:
            raise
        return _ANY_OBJECT
    return schema


def _usable_schema(text: str, field: str) -> Json:
    schema = json.loads(text)
    rewrite(schema)
    if problem := _schema_problem(schema):
        raise unusable(field, find_culprit(schema, _schema_problem) or problem)
    return schema


def _schema_problem(schema: Json) -> str:
    return _problem(json.dumps({"grammars": [json_grammar(schema)]}))


def _problem(grammar: str) -> str:
    try:
        return _headline(LLMatcher.validate_grammar(grammar))
    except ValueError as error:
        return _headline(str(error))


def _headline(problem: str) -> str:
    """The error of a regular expression gives its reason last."""
    lines = problem.strip().splitlines() or [""]
    reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (reasons or lines)[0][:300]
