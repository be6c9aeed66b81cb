"""JSON output through llguidance. A row's mask follows from its path, as its penalties do."""

import json
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from specdec.errors import InvalidRequestError
from specdec.models.tokenizer import ModelTokenizer
from specdec.protocol.steps import SequenceState
from specdec.protocol.trees import ROOT, DraftTree

# With free white space, a small model can pad a reply until `max_tokens`.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_SCHEMA_CHARACTERS = 100_000
_FORCED_CHANCE = 0.98


def compile_schema(schema: dict[str, Any]) -> str:
    try:
        text = json.dumps(schema, allow_nan=False)
        if len(text) > _MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, past the limit of {_MAX_SCHEMA_CHARACTERS}")
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        if problem := LLMatcher.validate_grammar(grammar):
            raise ValueError(problem)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"response_format: the schema cannot be used: {_headline(str(error))}") from None
    return grammar


class Grammars:
    """A verifier's matchers."""

    def __init__(self, model: str, vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._matchers: dict[int, tuple[Any, int]] = {}  # each with the length of the sequence that it has seen

    def problem(self, sequence: SequenceState) -> str | None:
        """Why the grammar cannot go on: llguidance bounds its work for one token."""
        matcher = self._matcher(sequence)
        return f"response_format: {_headline(matcher.get_error())}" if matcher.is_error() else None

    def constrain(self, sequence: SequenceState, tree: DraftTree, max_nodes: int, max_depth: int) -> DraftTree:
        """The tree with the tokens that the grammar forces and without those that it bars, likeliest first."""
        matcher, parent = self._matcher(sequence).deep_copy(), ROOT
        chances = [p / (tree.probability(up) or 1) for p, up in zip(tree.probabilities, tree.parents, strict=True)]
        for token_id in matcher.compute_ff_tokens()[:max_depth]:
            twins = [node for node in tree.children(parent) if tree.token_ids[node] == token_id]
            if not twins:
                twins.append(tree.add(token_id, parent, "grammar"))
                chances.append(0)
            chances[parent := twins[0]] = _FORCED_CHANCE
        for node, chance in enumerate(chances):
            path = tree.path(node)
            is_allowed = path[-1] not in self._tokenizer.eos_tokens and matcher.validate_tokens(path) == len(path)
            tree.probabilities[node] = is_allowed * chance * tree.probability(tree.parents[node])
        return tree.subtree([node for node in tree.likeliest_first()[:max_nodes] if tree.probabilities[node]])

    def masks(self, sequence: SequenceState, paths: list[list[int]]) -> np.ndarray:
        """For each path, which tokens are barred next."""
        root, rows = self._matcher(sequence), []
        for path in paths:
            matcher = root.deep_copy() if path else root
            matcher.consume_tokens(path)
            rows.append(np.frombuffer(matcher.compute_bitmask(), np.uint8))
        return np.unpackbits(np.stack(rows), 1, self._vocab_size, "little") == 0

    def release(self, sequence_id: int) -> None:
        self._matchers.pop(sequence_id, None)

    def _matcher(self, sequence: SequenceState) -> Any:
        if sequence.id not in self._matchers:
            matcher = LLMatcher(self._tokenizer, sequence.sampling.grammar or "", log_level=0)
            self._matchers[sequence.id] = matcher, sequence.num_prompt_tokens
        matcher, num_seen = self._matchers[sequence.id]
        matcher.consume_tokens(sequence.token_ids[num_seen:])
        self._matchers[sequence.id] = matcher, len(sequence.token_ids)
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = ModelTokenizer(self._model)
        size = max(self._vocab_size, tokenizer.backend.get_vocab_size())
        return LLTokenizer(tokenizer.backend.to_str(), size, sorted(tokenizer.end_token_ids) or None)


def _headline(message: str) -> str:
    return message.strip().partition("\n")[0][:300]
