"""JSON output. Each request's grammar runs in a sandbox of its own, so a step never waits long for one.

A sequence whose masks are late sits the round out. Requests share no sandbox, even for one grammar: llguidance's
copies of a matcher share a lexer, with its limits and its errors, so one request could make another fail.
"""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from weakref import WeakSet

import numpy as np

from specdec.config import Limits
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError
from specdec.protocol.requests import TokenizedRequest
from specdec.protocol.trees import DraftTree
from specdec.runtime.matchers import Constraint, Matchers, Query
from specdec.runtime.sequences import SequenceState
from specdec.sandbox import CrashError, ForkServer, MemoryLimitError, Sandbox

_PATIENCE_SECONDS = 0.03
_MEMORY = 160 << 20
_MEMORY_PER_CHOICE = 8 << 20
_SHARED_MEMORY = 128 << 20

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
        if released:
            self._sandbox.call(Matchers.release, released, seconds=seconds)
        answers: Answers = {}
        for query in queries:  # each has its own deadline, since the load decides how many choices are in a round
            try:
                answers[query.sequence_id] = self._sandbox.call(Matchers.constrain, query, seconds=seconds)
            except InvalidRequestError as error:
                answers[query.sequence_id] = error
        return answers


class Grammars:
    """A verifier's."""

    def __init__(self, model: str, vocab_size: int) -> None:
        self.server = ForkServer(Matchers, model, vocab_size, shared_memory=_SHARED_MEMORY)
        self.max_seconds = Limits().max_schema_seconds
        self._vocab_size = vocab_size
        self._grammars: dict[TokenizedRequest, _Grammar] = {}
        self._answers: dict[int, Constraint | SpecdecError] = {}
        self._on_second_try = WeakSet[TokenizedRequest]()

    def takes_a_draft(self, sequence: SequenceState) -> bool:
        """False while an earlier round's query is being answered, or its answer is unused."""
        grammar = self._grammars.get(sequence.request)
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
            draft = (DraftTree(), 0, 0) if sequence.request in self._on_second_try else (tree, max_nodes, max_depth)
            batches.setdefault(grammar, []).append(Query(sequence.id, new_token_ids, *draft))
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
        grammar = self._grammars.get(sequence.request)
        if not grammar or grammar.num_sent.pop(sequence.id, None) is None:
            return
        grammar.released.append(sequence.id)
        if sequence.id in grammar.awaited:
            grammar.awaited.remove(sequence.id)
        if not grammar.num_sent:
            self._grammars.pop(sequence.request).close()

    def close(self) -> None:
        while self._grammars:
            self._grammars.popitem()[1].close()
        self.server.close()

    def _grammar_of(self, sequence: SequenceState) -> _Grammar:
        request = sequence.request
        if request not in self._grammars:
            sandbox = self.server.fork(_MEMORY + _MEMORY_PER_CHOICE * request.num_choices)
            self._grammars[request] = _Grammar(sandbox, request.sampling.grammar or "")
        return self._grammars[request]

    def _collect(self) -> None:
        for request, grammar in list(self._grammars.items()):
            if not (grammar.answers and grammar.answers.done()):
                continue
            try:
                answers = grammar.answers.result()
                self._answers |= {sequence_id: answers[sequence_id] for sequence_id in grammar.awaited}
            except (TimeoutError, CrashError, UnavailableError) as error:
                # The drafts may be at fault, or something else may have ended the process. So the request gets a new
                # sandbox, which reads its tokens again and takes no drafts.
                if request in self._on_second_try:
                    self._answers |= dict.fromkeys(grammar.awaited, self._explain(error))
                self._on_second_try.add(request)
                self._grammars.pop(request).close()
            grammar.answers = None
            grammar.awaited = []

    def _explain(self, error: Exception) -> SpecdecError:
        if isinstance(error, SpecdecError):
            return error
        if isinstance(error, TimeoutError):
            problem = f"it took more than max_schema_seconds ({self.max_seconds:g})"
        else:
            problem = str(error) if isinstance(error, MemoryLimitError) else "it crashed the grammar engine"
        return InvalidRequestError(f"response_format: the schema cannot be used: {problem}")
