"""Sorts a reply's text, as it grows, into reasoning, content and tool calls.

What comes out does not depend on where the text was cut. A call is held back until it is whole, so that a malformed
or cut-off one can come out as content instead. Where a model's slip has one sensible reading, that is taken.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from specdec.api.values import checked_json
from specdec.ingress.dialects.arguments import typed
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions

_NAME = re.compile(r"[\w./:-]{0,128}")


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
    is_constrained: bool = False  # by a grammar. It allows no slips, so what looks like one is text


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
        self._bare_opens = self._syntax.bare_opens if self._syntax else ()
        self._unwrapped: tuple[str, ...] = ()  # the opening tag, if any
        if self._syntax and not expected.is_constrained:
            self._bare_opens += tuple(filter(None, map(self._syntax.head, expected.functions)))
            self._unwrapped = (self._syntax.unwrapped or ())[:1]
        self._call_starts = (*self._opens, *self._unwrapped)
        # Within content, only a token of its own opens a thought.
        self._later_thought = (self._thought.opens,) if thought and self._thought.opens != thought.opens else ()
        self._may_think = bool(thought) and (expected.start is Start.MAY_THINK or not expected.is_constrained)
        self._state: State = self._first_state()
        self._buffer = ""
        self._delta = Delta()
        self._is_last = False
        self._is_cut_off = False
        self._skips_space = expected.start is Start.THINKING
        self._has_content = expected.start is Start.MID_ANSWER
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
        if self._may_think and text.startswith(self._thought.opens):
            return self._begin_thought(text)
        if text.startswith(self._bare_opens):
            return self._begin_block(len(self._buffer) - len(text))
        awaited = (*self._bare_opens, self._thought.opens) if self._may_think else self._bare_opens
        is_undecided = not self._is_last and any(tag.startswith(text) for tag in awaited)
        return None if is_undecided else self._in_content

    def _begin_thought(self, text: str) -> "State":
        self._buffer = text.removeprefix(self._thought.opens)
        self._may_think = not self._expected.is_constrained
        self._skips_space = True
        return self._in_thought

    def _in_thought(self) -> "State | None":
        """From a call on, the text is held back: the call counts if the turn ends and the thought never did."""
        closes = self._thought.closes
        is_unclosed = closes not in self._buffer
        holds_calls = is_unclosed and not self._is_cut_off
        self._delta.reasoning += self._shown(self._take_until([closes, *(self._call_starts if holds_calls else ())]))
        if not is_unclosed:
            self._buffer = self._buffer.partition(closes)[2]
            self._skips_space = not self._has_content
            return self._in_content if self._has_content else self._at_start
        if self._is_last and self._buffer:
            reader = Reader(self._markers, None, self._syntax, replace(self._expected, start=Start.MID_ANSWER))
            held = reader.finish(self._buffer, is_cut_off=False)
            self._delta.reasoning += held.content if held.calls else self._shown(self._buffer)
            self._delta.calls += held.calls
            self._buffer = ""
        return None

    def _in_content(self) -> "State | None":
        self._add_content(self._take_until(self._call_starts, self._later_thought))
        if self._buffer.startswith(self._later_thought):
            return self._at_later_thought
        rest = self._buffer.lstrip()
        for tag in self._opens:
            if rest.startswith(tag):
                return self._begin_block(len(self._buffer) - len(rest) + len(tag))
        self._searched = 0
        return self._at_unwrapped if rest.startswith(self._unwrapped) else None

    def _at_later_thought(self) -> "State | None":
        """An answer may also speak of a tag such as `<think>`. It then does not close it."""
        opens, closes = self._thought
        is_control_token = not self._markers.spell(opens[0], skip_control_tokens=True)
        if is_control_token or closes in self._buffer or self._is_cut_off or not self._has_content:
            return self._begin_thought(self._buffer)
        return self._pass_as_content(len(opens)) if self._is_last else None

    def _at_unwrapped(self) -> "State | None":
        assert self._syntax and self._syntax.unwrapped
        opens, closes = self._syntax.unwrapped
        start = self._buffer.index(opens) + len(opens)
        name = _NAME.match(self._buffer, start)
        assert name
        if name.end() == len(self._buffer) and not self._is_last:
            return None
        if name[0] not in self._expected.functions:
            return self._pass_as_content(start)
        while (end := self._buffer.find(closes, self._searched)) >= 0:
            self._searched = end + len(closes)
            if self._buffer[end - 1] == "\n" or not self._syntax.is_inside_a_value(self._buffer[:end]):
                calls = self._parse(self._buffer[: self._searched])
                if not calls:
                    return self._pass_as_content(start)
                self._add_block(calls, self._searched)
                return self._after_unwrapped
        return self._pass_as_content(start) if self._is_last else None

    def _after_unwrapped(self) -> "State | None":
        """A model that forgot a block's opening tag often still closes it."""
        assert self._syntax
        closes = self._markers.to_symbols(self._syntax.closes)
        rest = self._buffer.lstrip()
        if rest.startswith(closes):
            self._buffer = rest.removeprefix(closes)
        elif closes.startswith(rest) and not self._is_last:
            return None
        return self._in_content

    def _pass_as_content(self, length: int) -> "State":
        self._add_content(self._buffer[:length])
        self._buffer = self._buffer[length:]
        self._skips_space = False
        return self._in_content

    def _add_content(self, text: str) -> None:
        self._delta.content += self._shown(text)
        self._has_content = self._has_content or bool(text)

    def _begin_block(self, body_start: int) -> "State":
        self._body_start = self._searched = body_start
        return self._in_block

    def _in_block(self) -> "State | None":
        assert self._syntax
        closes = self._markers.to_symbols(self._syntax.closes)
        ends = [tag for tag in (closes, self._opens[0]) if tag]  # the next block also ends one that was left open
        while found := [place for tag in ends if (place := self._buffer.find(tag, self._searched)) >= 0]:
            end = min(found)
            body = self._buffer[self._body_start : end]
            if not self._syntax.is_inside_a_value(body):
                return self._end_block(body, end + len(closes) * self._buffer.startswith(closes, end))
            self._searched = end + 1
        self._searched = max(self._searched, len(self._buffer) - max(map(len, ends)))
        if not self._is_last:
            return None
        return self._end_block(None if self._is_cut_off else self._buffer[self._body_start :], len(self._buffer))

    def _end_block(self, body: str | None, end: int) -> "State":
        self._add_block(self._parse(body) if body else [], end)
        return self._in_content

    def _add_block(self, calls: list[FunctionCall], end: int) -> None:
        self._delta.calls += calls
        if not calls:
            self._delta.content += self._markers.spell(self._buffer[:end])
        self._buffer = self._buffer[end:]
        self._has_calls = self._has_calls or bool(calls)
        self._has_content = self._has_content or not calls
        self._skips_space = not self._has_content

    def _parse(self, body: str) -> list[FunctionCall]:
        """Empty unless all of them are sound calls of the request's tools."""
        functions, is_constrained = self._expected.functions, self._expected.is_constrained
        try:
            calls = self._syntax.parse(body, {} if is_constrained else functions, self._markers) if self._syntax else []
            if not all(call.name in functions and isinstance(call.arguments, dict) for call in calls):
                return []
            return [
                FunctionCall(name, checked_json(typed(arguments, functions[name], is_constrained=is_constrained)))
                for name, arguments in calls
            ]
        except (ValueError, RecursionError):
            return []

    def _take_until(self, tags: Sequence[str], tight_tags: Sequence[str] = ()) -> str:
        """Leaves the first tag in the buffer, or what may become one. Unless it is tight, also the space before it."""
        if self._skips_space:
            self._buffer = self._buffer.lstrip()
        text = self._buffer
        all_tags = (*tags, *tight_tags)
        if starts := [text.index(tag) for tag in all_tags if tag in text]:
            text = text[: min(starts)]
            if not self._buffer.startswith(tuple(tight_tags), len(text)):
                text = text.rstrip()
        elif all_tags and not self._is_last:
            text = text[: min(_start_of_partial(text, tag) for tag in all_tags)]
            text = text.rstrip() if tags else text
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
