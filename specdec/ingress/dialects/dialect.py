"""A model's way of thinking aloud and of calling tools."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.reader import Expectation, Reader, Start, Thought
from specdec.ingress.dialects.rules import GAP, TEXT, Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, Functions
from specdec.text.chat import Chat


@dataclass(frozen=True)
class Demand:
    """What a grammar is to enforce, after any thinking."""

    start: Start
    answer: str | None  # an expression, if the answer is not free text
    functions: Functions
    must_call: bool
    may_repeat: bool


@dataclass(frozen=True, eq=False)
class Dialect:
    markers: Markers
    thought: Thought | None
    syntax: CallSyntax | None
    efforts: ClassVar[tuple[str, ...]] = ()  # that the model knows, if its template would take any

    def start_after(self, prompt_ending: str, continued: str | None) -> Start:
        """`continued` is the final message, if the prompt ends inside it."""
        if self.thought and continued is not None:
            is_open = self.thought.opens in continued and self.thought.closes not in continued
            return Start.THINKING if is_open else Start.MID_ANSWER
        if not self.thought or prompt_ending.rstrip().endswith(self.thought.closes):
            return Start.MID_ANSWER if continued else Start.ANSWERING
        return Start.THINKING if prompt_ending.rstrip().endswith(self.thought.opens) else Start.MAY_THINK

    def without_thinking(self, chat: Chat) -> Chat:
        """For a template that opens a thought whatever it is told."""
        if not self.thought:
            return chat
        return replace(chat, endings={f"{self.thought.opens}\n": f"\n{self.thought.closes}\n\n"})

    def reader(self, expected: Expectation) -> Reader | None:
        """None if a reply can only be content."""
        is_plain = not (self.thought or expected.functions)
        return None if is_plain else Reader(self.markers, self.thought, self.syntax, expected)

    def rule(self, rules: Rules, demand: Demand) -> str:
        options = [] if demand.must_call else [demand.answer or self._free_text(demand)]
        if self.syntax and demand.functions:
            options.append(self._calls_rule(rules, self.syntax, demand))
        return f"{self._thought_rule(rules, demand.start)} {either(options)}"

    def _thought_rule(self, rules: Rules, start: Start) -> str:
        if not self.thought or start not in (Start.MAY_THINK, Start.THINKING):
            return ""
        rest = f"{rules.text_through(self.thought.closes)} {GAP}"
        return rest if start is Start.THINKING else f"({rules.tags(self.thought.opens)} {rest})?"

    def _free_text(self, demand: Demand) -> str:
        if not (self.syntax and self.syntax.bare_opens and demand.functions):
            return TEXT
        # A reply that begins like a call has to be one.
        first_character = re.escape(self.syntax.bare_opens[0][0])
        return rf"/[^\s{first_character}](?s:.*)/?"

    def _calls_rule(self, rules: Rules, syntax: CallSyntax, demand: Demand) -> str:
        if demand.must_call or demand.answer:
            openings = [rules.tags(syntax.opens[0])]
        elif syntax.bare_opens:
            openings = [f"{self._free_text(demand)} {rules.tags(syntax.opens[0])}", *map(rules.tags, syntax.opens[1:])]
        else:
            openings = list(map(rules.text_through, syntax.opens))
        calls = syntax.rule(rules, demand.functions, may_repeat=demand.may_repeat and not syntax.has_one_call_a_turn)
        optional = "?" if syntax.bare_opens else ""
        return f"{either(openings)}{optional} {calls}"
