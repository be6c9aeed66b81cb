"""Recognises a model's dialect by its chat template, so that fine-tunes and a config's own template work too."""

from specdec.ingress.dialects import json_calls
from specdec.ingress.dialects.dialect import Dialect
from specdec.ingress.dialects.gemma_calls import GemmaCalls
from specdec.ingress.dialects.harmony import HarmonyCalls, HarmonyDialect
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.reader import Thought
from specdec.ingress.dialects.syntax import CallSyntax
from specdec.ingress.dialects.xml_calls import XmlCalls
from specdec.text.tokenizer import ModelTokenizer

# By a text that only such a template has. The first that matches counts.
_SYNTAXES: dict[str, type[CallSyntax]] = {
    "<|channel|>": HarmonyCalls,
    "<|tool_call>": GemmaCalls,
    "<parameter=": XmlCalls,
    "</tool_call>": json_calls.HermesCalls,
    "[ARGS]": json_calls.NamedMistralCalls,
    "[TOOL_CALLS]": json_calls.ListedMistralCalls,
    "<|/tool|>": json_calls.PhiCalls,
    "<|tool_call|>": json_calls.GraniteCalls,
    "<|start_header_id|>ipython": json_calls.LlamaCalls,
    "Environment: ipython": json_calls.LlamaCalls,
}
_THOUGHTS = [
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<|channel>thought", "<channel|>"),
]


def find_dialect(tokenizer: ModelTokenizer) -> Dialect:
    template = tokenizer.template or ""
    syntax = next((kind() for sign, kind in _SYNTAXES.items() if sign in template), None)
    thought = next((each for each in _THOUGHTS if each.opens in template or each.closes in template), None)
    tags = list(thought or ())
    if syntax:
        tags += [*syntax.opens, syntax.closes, *syntax.inner_tags]
    token_ids = {
        spelling: token_id
        for spelling, token_id in tokenizer.tag_token_ids.items()
        if any(tag.startswith(spelling) for tag in tags)
    }
    kind = HarmonyDialect if isinstance(syntax, HarmonyCalls) else Dialect
    return kind(Markers(token_ids, tokenizer.control_token_ids), thought, syntax)
