"""gpt-oss. Its reply is a series of messages, each with a header that names a channel and perhaps a recipient."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from specdec.ingress.dialects.dialect import Demand, Dialect
from specdec.ingress.dialects.json_calls import to_json
from specdec.ingress.dialects.literals import read_literal
from specdec.ingress.dialects.markers import Markers
from specdec.ingress.dialects.reader import Expectation, Reader, Start, State
from specdec.ingress.dialects.rules import TEXT, Rules, either
from specdec.ingress.dialects.syntax import CallSyntax, FunctionCall, Functions, Json
from specdec.text.chat import Chat

_TURN = "<|start|>assistant"
_ANALYSIS = "<|channel|>analysis<|message|>"
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")


class HarmonyCalls(CallSyntax):
    """A body is a whole message, with its header."""

    opens = ("<|channel|>",)
    inner_tags = ("<|start|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>")
    has_one_call_a_turn = True

    def parse(self, body: str, functions: Functions, markers: Markers) -> list[FunctionCall]:
        header, _, arguments = markers.spell(body).partition("<|message|>")
        recipient = _RECIPIENT.search(header)
        return [FunctionCall(recipient[2], read_literal(arguments))] if recipient else []

    def write_body(self, call: FunctionCall) -> str:
        return f"commentary to=functions.{call.name} <|constrain|>json<|message|>{to_json(call.arguments)}"

    def body_rule(self, rules: Rules, functions: Functions) -> str:
        """The model names the recipient after the channel, and the template before it."""
        kind = rules.named(f'" " ({rules.tags("<|constrain|>")})? {rules.tags("json<|message|>")}')
        channel = rules.tags("<|channel|>commentary")
        options = []
        for name, schema in functions.items():
            recipient = rules.literal(f" to=functions.{name}")
            options.append(f"({channel} {recipient} | {recipient} {channel}) {kind} {rules.json(schema)}")
        return either(options)

    def adapt(self, messages: list[Json], tools: list[Json]) -> None:
        """The template takes a description and a choice's default only as texts, and no call with two thoughts."""
        for tool in tools:
            tool["function"].setdefault("description", "")
            known = tool["function"].get("parameters", {}).get("properties")
            for schema in known.values() if isinstance(known, dict) else ():
                is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
                if is_choice and not isinstance(schema.get("default", ""), str):
                    schema["default"] = to_json(schema["default"])
        for message in messages:
            if message.get("tool_calls") and message["content"] and message.get("reasoning_content"):
                message["content"] = f"{message.pop('reasoning_content')}\n{message['content']}"


class HarmonyDialect(Dialect):
    efforts = ("low", "medium", "high")

    def start_after(self, prompt_ending: str, continued: str | None) -> Start:
        if continued is not None:
            return Start.MID_ANSWER
        return Start.ANSWERING if prompt_ending.endswith(f"{_ANALYSIS}<|end|>{_TURN}") else Start.MAY_THINK

    def without_thinking(self, chat: Chat) -> Chat:
        variables = chat.variables | {"reasoning_effort": "low"}
        return replace(chat, variables=variables, endings={_TURN: f"{_ANALYSIS}<|end|>{_TURN}"})

    def reader(self, expected: Expectation) -> Reader:
        return _HarmonyReader(self.markers, None, self.syntax, expected)

    def rule(self, rules: Rules, demand: Demand) -> str:
        answer = demand.answer or TEXT
        if demand.start is Start.MID_ANSWER and not demand.must_call:
            return answer
        options = [] if demand.must_call else [f"{rules.tags('<|channel|>final<|message|>')} {answer}"]
        if self.syntax and demand.functions:
            options.append(self.syntax.body_rule(rules, demand.functions))
        before = {
            Start.MAY_THINK: f"({rules.tags(_ANALYSIS)} {rules.text_through(f'<|end|>{_TURN}')})?",
            Start.MID_ANSWER: rules.tags(f"<|end|>{_TURN}"),
        }
        return f"{before.get(demand.start, '')} {either(options)}"


class _HarmonyReader(Reader):
    def _first_state(self) -> State:
        return self._in_content if self._expected.start is Start.MID_ANSWER else self._in_header

    def _in_header(self) -> State | None:
        text = self._buffer.lstrip()
        starts = map(self._markers.to_symbols, _HEADER_STARTS)
        if not any(text.startswith(start) or start.startswith(text) for start in starts):
            return self._in_content
        header, found, rest = text.partition(self._markers.to_symbols("<|message|>"))
        if not (found or self._is_last):
            return None
        header = self._markers.spell(header)
        channel = "".join(_CHANNEL.findall(header)[-1:])
        if self._is_call(header, channel):
            return self._in_block
        if not found:
            return None
        self._buffer = rest
        return self._in_thought if channel == "analysis" else self._in_content

    def _is_call(self, header: str, channel: str) -> bool:
        """A message to any other recipient goes where its channel says."""
        recipient = _RECIPIENT.search(header)
        if not recipient:
            return False
        is_for_a_tool = channel not in ("analysis", "final") and recipient[2] not in ("assistant", "user", "all")
        return is_for_a_tool or bool(recipient[1]) or recipient[2] in self._expected.functions

    def _in_thought(self) -> State | None:
        self._delta.reasoning += self._shown(self._take_until([*self._ends, *self._starts]))
        return self._after_message()

    def _in_content(self) -> State | None:
        self._delta.content += self._shown(self._take_until([*self._ends, *self._starts]))
        return self._after_message()

    def _in_block(self) -> State | None:
        ends = [self._buffer.index(tag) for tag in self._ends if tag in self._buffer]
        if ends:
            return self._end_block(self._buffer[: min(ends)], min(ends))
        if not self._is_last:
            return None
        return self._end_block(None if self._is_cut_off else self._buffer, len(self._buffer))

    def _after_message(self) -> State | None:
        rest = self._buffer.lstrip()
        for tag in self._ends:
            if rest.startswith(tag):
                self._buffer = rest.removeprefix(tag)
                self._skips_space = False
                return self._in_header
        return self._in_header if rest.startswith(self._starts) else None

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        """Of a header, which also ends a message that the model did not end."""
        return self._markers.to_symbols("<|start|>"), self._markers.to_symbols("<|channel|>")

    @cached_property
    def _ends(self) -> Sequence[str]:
        return [self._markers.to_symbols(tag) for tag in ("<|end|>", "<|call|>", "<|return|>")]
