"""What a family's way of writing tool calls has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.rules import Rules

Json = dict[str, Any]
Functions = Mapping[str, Json]  # the schema of each one's arguments, by its name


class FunctionCall(NamedTuple):
    name: str
    arguments: Json


class CallSyntax(ABC):
    """A reply's calls come in blocks: an opening tag, a body, and perhaps a closing tag."""

    opens: tuple[str, ...]  # the first is the usual one
    closes = ""  # without one, a block lasts until the next or the end of the turn
    bare_opens: tuple[str, ...] = ()  # how a body begins that may start a reply with no tag before it
    unwrapped: tuple[str, str] | None = None  # a body's own tags, which suffice. The name follows the first
    separator = ""  # between blocks
    inner_tags: tuple[str, ...] = ()
    has_one_call_a_turn = False

    @abstractmethod
    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        """Raises `ValueError` if it is malformed. The schemas in `functions` may serve to mend it."""

    @abstractmethod
    def write_body(self, call: FunctionCall) -> str: ...

    @abstractmethod
    def body_rule(self, rules: Rules, functions: Functions) -> str: ...

    def head(self, name: str) -> str | None:
        """How this tool's body begins, if a reply that begins so is a call whose opening tag the model forgot."""
        return None

    def is_inside_a_value(self, body: str) -> bool:
        """If so, a closing tag that follows is a part of that value."""
        return False

    def write(self, calls: Sequence[FunctionCall]) -> str:
        return self.separator.join(self.opens[0] + self.write_body(call) + self.closes for call in calls)

    def rule(self, rules: Rules, functions: Functions, *, may_repeat: bool) -> str:
        """For all that follows the first opening tag."""
        block = rules.named(f"{self.body_rule(rules, functions)} {rules.tags(self.closes)}")
        return f"{block} ({rules.tags(self.separator + self.opens[0])} {block})*" if may_repeat else block

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:  # noqa: B027
        """Changes a chat in place, into the form that the family's template takes."""
