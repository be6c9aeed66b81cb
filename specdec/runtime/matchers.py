"""llguidance's matchers for the choices of one request. This is what its sandbox runs.

A row's mask follows from its path, as its penalties do. Each node's matcher is a copy of its parent's, and that of
the last accepted node goes on, so it has had just the calls that plain decoding makes, and fails just where that does.
"""

from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from specdec.errors import InvalidRequestError
from specdec.runtime.trees import ROOT, DraftTree
from specdec.text.description import describe_model

_FORCED_CHANCE = 0.98


@dataclass(frozen=True)
class Query:
    sequence_id: int
    new_token_ids: list[int]  # since its last query
    tree: DraftTree
    max_nodes: int
    max_depth: int


@dataclass(frozen=True)
class Constraint:
    tree: DraftTree  # with the tokens that the grammar forces and without those that it bars, likeliest first
    bitmasks: list[bytes]  # of the tokens allowed after the root, then after each node


class Matchers:
    def __init__(self, model: str, vocab_size: int) -> None:
        tokenizer = describe_model(model).tokenizer
        size = max(vocab_size, Tokenizer.from_str(tokenizer.backend_json).get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.backend_json, size, sorted(tokenizer.end_token_ids) or None)
        self._by_path: dict[int, dict[tuple[int, ...], Any]] = {}  # of each sequence's last tree

    def compile(self, grammar: str) -> None:
        self._initial = LLMatcher(self._tokenizer, grammar, log_level=0)

    def release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            self._by_path.pop(sequence_id, None)

    def constrain(self, query: Query) -> Constraint:
        root = self._advance(query)
        bitmasks = {ROOT: root.compute_bitmask()}
        if root.is_error():
            raise InvalidRequestError(f"response_format: {_explain(root.get_error())}")

        tree = query.tree
        if query.max_nodes:
            _add_forced_tokens(tree, root.deep_copy().compute_ff_tokens()[: query.max_depth])
        matchers = {ROOT: root}
        for node in tree.likeliest_first():
            parent = tree.parents[node]
            token_id = tree.token_ids[node]
            has_room = len(matchers) <= query.max_nodes
            if not (has_room and parent in matchers and self._may_follow(token_id, bitmasks[parent])):
                continue
            matcher = matchers[parent].deep_copy()
            matcher.consume_token(token_id)
            bitmasks[node] = matcher.compute_bitmask()
            # Should the verifier choose this token, the next round's root meets the error.
            if not matcher.is_error():
                matchers[node] = matcher
        self._by_path[query.sequence_id] = {tuple(tree.path(node)): matcher for node, matcher in matchers.items()}
        kept = [node for node in matchers if node != ROOT]
        return Constraint(tree.subtree(kept), [bitmasks[node] for node in matchers])

    def _advance(self, query: Query) -> Any:
        """The matcher that has seen all the sequence's tokens."""
        by_path = self._by_path.pop(query.sequence_id, None)
        if by_path:
            matcher = by_path[tuple(query.new_token_ids[:-1])]
            matcher.consume_tokens(query.new_token_ids[-1:])
        else:
            matcher = self._initial.deep_copy()
            matcher.consume_tokens(query.new_token_ids)
        return matcher

    def _may_follow(self, token_id: int, bitmask: bytes) -> bool:
        byte, bit = divmod(token_id, 8)
        return bool(bitmask[byte] >> bit & 1) and token_id not in self._tokenizer.eos_tokens


def _add_forced_tokens(tree: DraftTree, token_ids: list[int]) -> None:
    chances = [tree.probabilities[node] / (tree.probability(parent) or 1) for node, parent in enumerate(tree.parents)]
    parent = ROOT
    for token_id in token_ids:
        drafted = [node for node in tree.children(parent) if tree.token_ids[node] == token_id]
        if drafted:
            parent = drafted[0]
            chances[parent] = _FORCED_CHANCE
        else:
            parent = tree.add(token_id, parent, "grammar")
            chances.append(_FORCED_CHANCE)
    for node, chance in enumerate(chances):
        tree.probabilities[node] = min(chance, 1) * tree.probability(tree.parents[node])


def _explain(error: str) -> str:
    headline = error.strip().partition("\n")[0][:300]
    return "the schema reached a dead end, where it allows no token" if "NoExtension" in headline else headline
