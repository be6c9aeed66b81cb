"""Sorts a reply's text, as it grows, into reasoning, content and tool calls.

What comes out does not depend on where the text was cut. A call is held back until it is whole, so that a malformed
or cut-off one can come out as content instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from specdec.api.values import checked_json
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()
    MID_ANSWER = auto()


class Thought(NamedTuple):
    opens: str
    closes: str


@dataclass(frozen=True)
class Expectation:
    """What one request's replies may hold."""

    start: Start
    functions: Functions
    skip_control_tokens: bool = True


@dataclass
class Delta:
    """What some more text has added to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


class Reader:
    """A state is a method that takes what it can from the buffer, and returns the next state, or None to wait."""

    def __init__(self, markers: Markers, thought: Thought | None, syntax: CallSyntax | None, expected: Expectation):
        self._markers = markers
        self._syntax = syntax if expected.functions else None
        self._expected = expected
        self._thought = Thought(*map(markers.to_symbols, thought or ("", "")))
        self._opens = [markers.to_symbols(tag) for tag in self._syntax.opens] if self._syntax else []
        self._may_think = bool(thought) and expected.start is Start.MAY_THINK
        self._state: State = self._first_state()
        self._buffer = ""
        self._delta = Delta()
        self._is_last = False
        self._is_cut_off = False
        self._skips_space = expected.start is Start.THINKING
        self._has_content = False
        self._has_calls = False
        self._body_start = 0  # in the buffer, of the block of calls that is being read
        self._searched = 0

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought

    def add(self, text: str) -> Delta:
        self._buffer += text
        while state := self._state():
            self._state = state
        delta = self._delta
        self._delta = Delta()
        return delta

    def finish(self, text: str, *, is_cut_off: bool) -> Delta:
        self._is_last = True
        self._is_cut_off = is_cut_off
        return self.add(text)

    def _first_state(self) -> "State":
        states = {Start.THINKING: self._in_thought, Start.MID_ANSWER: self._in_content}
        return states.get(self._expected.start, self._at_start)

    def _at_start(self) -> "State | None":
        text = self._buffer.lstrip()
        bare_opens = self._syntax.bare_opens if self._syntax else ()
        if self._may_think and text.startswith(self._thought.opens):
            self._buffer = text.removeprefix(self._thought.opens)
            self._may_think = False
            self._skips_space = True
            return self._in_thought
        if text.startswith(bare_opens):
            return self._begin_block(len(self._buffer) - len(text))
        awaited = (*bare_opens, self._thought.opens) if self._may_think else bare_opens
        is_undecided = not self._is_last and any(tag.startswith(text) for tag in awaited)
        return None if is_undecided else self._in_content

    def _in_thought(self) -> "State | None":
        self._delta.reasoning += self._shown(self._take_until([self._thought.closes]))
        rest = self._buffer.lstrip()
        if not rest.startswith(self._thought.closes):
            return None
        self._buffer = rest.removeprefix(self._thought.closes)
        self._skips_space = True
        return self._at_start

    def _in_content(self) -> "State | None":
        text = self._take_until(self._opens)
        self._delta.content += self._shown(text)
        self._has_content = self._has_content or bool(text)
        rest = self._buffer.lstrip()
        for tag in self._opens:
            if rest.startswith(tag):
                return self._begin_block(len(self._buffer) - len(rest) + len(tag))
        return None

    def _begin_block(self, body_start: int) -> "State":
        self._body_start = self._searched = body_start
        return self._in_block

    def _in_block(self) -> "State | None":
        assert self._syntax
        closes = self._markers.to_symbols(self._syntax.closes)
        ends_at = closes or self._opens[0]
        while (end := self._buffer.find(ends_at, self._searched)) >= 0:
            body = self._buffer[self._body_start : end]
            if not self._syntax.is_inside_a_value(body):
                return self._end_block(body, end + len(closes))
            self._searched = end + 1
        self._searched = max(self._searched, len(self._buffer) - len(ends_at))
        if not self._is_last:
            return None
        return self._end_block(None if self._is_cut_off else self._buffer[self._body_start :], len(self._buffer))

    def _end_block(self, body: str | None, end: int) -> "State":
        calls = self._parse(body) if body else []
        self._delta.calls += calls
        if not calls:
            self._delta.content += self._markers.spell(self._buffer[:end])
        self._buffer = self._buffer[end:]
        self._has_calls = self._has_calls or bool(calls)
        self._has_content = self._has_content or not calls
        self._skips_space = not self._has_content
        return self._in_content

    def _parse(self, body: str) -> list[FunctionCall]:
        """Empty unless all of them are sound calls of the request's tools."""
        functions = self._expected.functions
        try:
            calls = self._syntax.parse(body, functions, self._markers) if self._syntax else []
            checked_json([call.arguments for call in calls])
        except (ValueError, RecursionError):
            return []
        is_sound = all(call.name in functions and isinstance(call.arguments, dict) for call in calls)
        return calls if is_sound else []

    def _take_until(self, tags: Sequence[str]) -> str:
        """Leaves the first tag in the buffer, or what may become one, with the white space before it."""
        if self._skips_space:
            self._buffer = self._buffer.lstrip()
        text = self._buffer
        starts = [text.index(tag) for tag in tags if tag in text]
        if starts:
            text = text[: min(starts)].rstrip()
        elif tags and not self._is_last:
            text = text[: min(_start_of_partial(text, tag) for tag in tags)].rstrip()
        elif self._has_calls:
            text = text.rstrip()
        self._buffer = self._buffer[len(text) :]
        self._skips_space = self._skips_space and not text
        return text

    def _shown(self, text: str) -> str:
        return self._markers.spell(text, skip_control_tokens=self._expected.skip_control_tokens)


State = Callable[[], "State | None"]


def _start_of_partial(text: str, tag: str) -> int:
    candidates = range(max(0, len(text) - len(tag) + 1), len(text) + 1)
    return next(start for start in candidates if tag.startswith(text[start:]))
