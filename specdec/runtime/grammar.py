"""JSON output. Each grammar is compiled once and runs in a sandbox, so a step never waits long for one.

A sequence whose masks are late sits the round out. One whose sandbox crashes or overruns fails alone.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from specdec.config import Limits
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError
from specdec.protocol.trees import DraftTree
from specdec.runtime.matchers import Constraint, Matchers, Query
from specdec.runtime.sequences import SequenceState
from specdec.sandbox import CrashError, ForkServer, Sandbox

_PATIENCE_SECONDS = 0.03
_IDLE_GRAMMARS = 8  # that stay compiled

Key = tuple[bytes, str | None]  # the tenant, and the grammar
Answers = dict[int, Constraint | InvalidRequestError]


class _Grammar:
    """One sandbox, which answers one batch of queries at a time."""

    def __init__(self, sandbox: Sandbox, text: str) -> None:
        self.num_sent: dict[int, int] = {}  # tokens of each sequence that it has been asked about
        self.released: list[int] = []
        self.answers: Future[Answers] | None = None
        self.awaited: list[int] = []
        self._sandbox = sandbox
        self._uncompiled: str | None = text
        self._thread = ThreadPoolExecutor(1, "specdec-grammar")

    def ask(self, queries: list[Query], seconds: float) -> Future[Answers]:
        self.answers = self._thread.submit(self._call, self.released, queries, seconds)
        self.awaited = [query.sequence_id for query in queries]
        self.released = []
        return self.answers

    def close(self) -> None:
        self._sandbox.close()
        self._thread.shutdown(wait=False)

    def _call(self, released: list[int], queries: list[Query], seconds: float) -> Answers:
        if self._uncompiled:
            self._sandbox.call(Matchers.compile, self._uncompiled, seconds=seconds)
            self._uncompiled = None
        return self._sandbox.call(Matchers.constrain, released, queries, seconds=seconds)


class Grammars:
    """A verifier's."""

    def __init__(self, model: str, vocab_size: int) -> None:
        self.server = ForkServer(Matchers, model, vocab_size)
        self.max_seconds = Limits().max_schema_seconds
        self._vocab_size = vocab_size
        self._grammars: dict[Key, _Grammar] = {}  # least recently used first
        self._answers: dict[int, Constraint | SpecdecError] = {}
        self._has_crashed: set[int] = set()

    def takes_a_draft(self, sequence: SequenceState) -> bool:
        """False while an earlier round's query is being answered, or its answer is unused."""
        grammar = self._grammars.get(_key(sequence))
        return sequence.id not in self._answers and not (grammar and grammar.answers)

    def ask(self, questions: Iterable[tuple[SequenceState, DraftTree, int, int]]) -> None:
        """Each sequence comes with its draft, and the most nodes and depth that this may have."""
        batches: dict[_Grammar, list[Query]] = {}
        for sequence, tree, max_nodes, max_depth in questions:
            if not self.takes_a_draft(sequence):
                continue
            grammar = self._grammar_of(sequence)
            new_token_ids = sequence.token_ids[grammar.num_sent.get(sequence.id, sequence.num_prompt_tokens) :]
            grammar.num_sent[sequence.id] = len(sequence.token_ids)
            batches.setdefault(grammar, []).append(Query(sequence.id, new_token_ids, tree, max_nodes, max_depth))
        asked = [grammar.ask(queries, self.max_seconds) for grammar, queries in batches.items()]
        wait(asked, _PATIENCE_SECONDS)
        self._collect()

    def answer(self, sequence: SequenceState) -> Constraint | SpecdecError | None:
        """It stands until the sequence moves on."""
        return self._answers.get(sequence.id)

    def wait_for_any(self, seconds: float) -> None:
        pending = [grammar.answers for grammar in self._grammars.values() if grammar.answers]
        wait(pending, seconds, FIRST_COMPLETED)

    def take_barred(self, sequence: SequenceState, num_paths: int) -> np.ndarray:
        """Uses the answer up. For the root and the first nodes of its tree, which tokens are barred next."""
        constraint = self._answers.pop(sequence.id)
        assert isinstance(constraint, Constraint)
        bitmasks = np.frombuffer(b"".join(constraint.bitmasks[:num_paths]), np.uint8).reshape(num_paths, -1)
        return np.unpackbits(bitmasks, 1, self._vocab_size, "little") == 0

    def release(self, sequence: SequenceState) -> None:
        self._answers.pop(sequence.id, None)
        self._has_crashed.discard(sequence.id)
        grammar = self._grammars.get(_key(sequence))
        if not grammar or grammar.num_sent.pop(sequence.id, None) is None:
            return
        grammar.released.append(sequence.id)
        if sequence.id in grammar.awaited:
            grammar.awaited.remove(sequence.id)
        if grammar.answers and not grammar.num_sent:  # it is at work for nobody
            self._close([_key(sequence)])

    def close(self) -> None:
        self._close(list(self._grammars))
        self.server.close()

    def _grammar_of(self, sequence: SequenceState) -> _Grammar:
        grammar = self._grammars.pop(_key(sequence), None)
        if not grammar:
            idle = [key for key, other in self._grammars.items() if not other.num_sent]
            self._close(idle[:-_IDLE_GRAMMARS])
            grammar = _Grammar(self.server.fork(), sequence.sampling.grammar or "")
        self._grammars[_key(sequence)] = grammar
        return grammar

    def _collect(self) -> None:
        for key, grammar in list(self._grammars.items()):
            if not (grammar.answers and grammar.answers.done()):
                continue
            try:
                answers = grammar.answers.result()
                self._answers |= {sequence_id: answers[sequence_id] for sequence_id in grammar.awaited}
            except (TimeoutError, CrashError, UnavailableError) as error:
                self._blame(grammar.awaited, error)
                self._close([key])  # the sequences that go on get a new sandbox, which reads their tokens again
            grammar.answers = None
            grammar.awaited = []

    def _blame(self, sequence_ids: list[int], error: Exception) -> None:
        """A first crash is forgiven, since something else may have ended the process."""
        for sequence_id in sequence_ids:
            if isinstance(error, TimeoutError):
                self._answers[sequence_id] = _unusable(f"it took more than max_schema_seconds ({self.max_seconds:g})")
            elif sequence_id not in self._has_crashed:
                self._has_crashed.add(sequence_id)
            elif isinstance(error, SpecdecError):
                self._answers[sequence_id] = error
            else:
                self._answers[sequence_id] = _unusable("it crashed the grammar engine")

    def _close(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._grammars.pop(key).close()


def _unusable(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"response_format: the schema cannot be used: {problem}")


def _key(sequence: SequenceState) -> Key:
    return sequence.prompt.tenant, sequence.sampling.grammar
