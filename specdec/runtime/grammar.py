"""JSON output. Each request's grammar runs in a sandbox of its own, so a step never waits long for one.

A sequence whose masks are late sits the round out. Requests share no sandbox, even for one grammar: llguidance's
copies of a matcher share a lexer, with its limits and its errors, so one request could make another fail.
"""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from weakref import WeakSet

from specdec.config import Limits
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError
from specdec.protocol.requests import TokenizedRequest
from specdec.runtime.matchers import Constraint, Matchers, Query
from specdec.runtime.sequences import Sequence
from specdec.runtime.trees import DraftTree
from specdec.sandbox import CrashError, ForkServer, MemoryLimitError, Sandbox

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

    def ask(self, queries: list[Query], seconds: float) -> None:
        self.answers = self._thread.submit(self._call, self.released, queries, seconds)
        self.awaited = [query.sequence_id for query in queries]
        self.released = []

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
        self._grammars: dict[TokenizedRequest, _Grammar] = {}
        self._answers: dict[int, Constraint | SpecdecError] = {}
        self._on_second_try = WeakSet[TokenizedRequest]()
        self._late = WeakSet[Future[Answers]]()

    def takes_a_draft(self, sequence: Sequence) -> bool:
        """False while an earlier round's query is being answered, or its answer is unused."""
        grammar = self._grammars.get(sequence.request)
        return sequence.id not in self._answers and not (grammar and grammar.answers)

    def ask(self, questions: Iterable[tuple[Sequence, DraftTree, int, int]]) -> None:
        """Each sequence comes with its draft, and the most nodes and depth that this may have."""
        batches: dict[_Grammar, list[Query]] = {}
        for sequence, tree, max_nodes, max_depth in questions:
            if not self.takes_a_draft(sequence):
                continue
            grammar = self._grammar_of(sequence)
            new_token_ids = sequence.tokens(grammar.num_sent.get(sequence.id, len(sequence.prompt)), sequence.length)
            grammar.num_sent[sequence.id] = sequence.length
            draft = (DraftTree(), 0, 0) if sequence.request in self._on_second_try else (tree, max_nodes, max_depth)
            batches.setdefault(grammar, []).append(Query(sequence.id, new_token_ids, *draft))
        for grammar, queries in batches.items():
            grammar.ask(queries, self.max_seconds)

    def wait(self, seconds_for_one: float, seconds_for_all: float) -> None:
        """Takes in the answers that come by then."""
        pending = [grammar.answers for grammar in self._grammars.values() if grammar.answers]
        wait(pending, 0 if self._answers else seconds_for_one, FIRST_COMPLETED)
        wait([answers for answers in pending if answers not in self._late], seconds_for_all)
        self._late = WeakSet(pending)  # so that a slow one holds up only a single round
        self._collect()

    def answer(self, sequence: Sequence) -> Constraint | SpecdecError | None:
        """It stands until the sequence moves on."""
        return self._answers.get(sequence.id)

    def use_up(self, sequence: Sequence) -> None:
        del self._answers[sequence.id]

    def release(self, sequence: Sequence) -> None:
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

    def _grammar_of(self, sequence: Sequence) -> _Grammar:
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
