"""The forms that a request can demand of its reply."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from specdec.api.values import MAX_SCHEMA_CHARACTERS, SchemaBody, Text
from specdec.validation import Schema

_Source = Annotated[Text, Field(min_length=1, max_length=MAX_SCHEMA_CHARACTERS)]


class JsonSchema(Schema):
    body: SchemaBody = Field({}, alias="schema")
    name: Text = ""
    description: Text = ""
    strict: bool = True  # it always is


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and with no other")
        return self


class StructuredOutputs(Schema):
    """vLLM's field."""

    body: SchemaBody | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    choice: Annotated[list[_Source], Field(min_length=1, max_length=4096, fail_fast=True)] | None = None
    grammar: _Source | None = None  # in GBNF or Lark
    disable_any_whitespace: bool = True  # it always is

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [self.body, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self
