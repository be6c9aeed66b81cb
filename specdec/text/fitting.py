"""Fits a conversation to its chat template, so that the model sees every message, in its place.

Templates refuse some orders of messages, and drop others in silence. Which ones is learnt once, by rendering probes.
A conversation that the template shows as it is stays as it is, and a new message never changes the turns before it.
"""

from collections.abc import Callable, Sequence
from itertools import chain, groupby, takewhile
from typing import Any

Message = dict[str, Any]
Render = Callable[..., str]  # takes messages and variables. It gives no text if the template refuses them

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probes.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}},
    },
}
_CALL_ID = "probecall"  # nine letters, as Mistral's templates demand
_SEPARATOR = "\n\n"


class TemplateFit:
    """A probe is its roles, where a `call` is an assistant message with no text, and `empty` one with nothing."""

    def __init__(self, render: Render, *, in_parts: bool) -> None:
        self._render = render
        self._in_parts = in_parts
        self._is_understood = self._shows("user assistant user")
        self.shows_calls = self._shows("user call")
        self._shows_system = self._shows("system user")
        self._shows_two_systems = self._shows("system system user")
        self._shows_later_system = self._shows("user assistant system user") and self._shows("system user system")
        self._shows_neighbours = {
            "user": self._shows("user user"),
            "assistant": self._shows("user assistant assistant user"),
        }
        starts = "assistant ", "system assistant " * self._shows_system, "call tool " * self.shows_calls
        self._shows_assistant_first = all(self._shows(f"{start}user") for start in starts)
        self._shows_system_alone = self._shows("system")
        self._shows_empty_reply = self._shows("user empty user")
        self._shows_lone_result = self._shows("user assistant tool") and self._shows("user tool")
        self._shows_text_of_call = not self.shows_calls or _text(1) in self._prompt("user call tool", says=_text(1))
        with_result, with_user = self._prompt("user call tool"), self._prompt("user call tool user")
        self._shows_user_after_result = _text(3) in with_user or not with_result
        self._user_keeps_calls = with_result.partition(_text(2))[0] == with_user.partition(_text(2))[0]
        question = self._messages("user")
        self.efforts = [each for each in EFFORTS if render(question, enable_thinking=True, reasoning_effort=each)]

    def fit(self, messages: list[Message]) -> list[Message]:
        if not self._is_understood:
            return messages
        turns = list(takewhile(lambda message: message["role"] == "system", messages))
        rest = messages[len(turns) :]
        if turns and not (self._shows_system and self._shows_two_systems):
            turns = [_joined(turns) | {"role": "system" if self._shows_system else "user"}]
        start = len(turns) if self._shows_system else 0

        runs = [[turn] for turn in turns]  # each becomes one message
        awaits_results = False
        for message in rest:
            previous = runs[-1][0]["role"] if runs else ""
            role = self._role_of(message, previous, awaits_results=awaits_results)
            if role == "assistant" and _is_empty(message) and not self._shows_empty_reply:
                continue
            is_added_to_result = role == "tool" and message["role"] != "tool"
            if is_added_to_result or (role == previous and not self._shows_neighbours.get(role, True)):
                runs[-1].append(message)
            elif role == "user" and isinstance(message["content"], str):  # a result is plain text in any template
                runs.append([message | {"role": role, "content": self._content(message["content"])}])
            else:
                runs.append([message | {"role": role}])
            awaits_results = role == "tool" or bool(message.get("tool_calls"))
        turns = [turn for run in runs for turn in self._with_text_shown(_joined(run))]

        roles = [turn["role"] for turn in turns[start:]]
        lacks_user = "user" not in roles and not (turns and self._shows_system_alone)
        if lacks_user or (roles and roles[0] != "user" and not self._shows_assistant_first):
            turns.insert(start, {"role": "user", "content": self._content("")})
        return turns

    def _role_of(self, message: Message, previous: str, *, awaits_results: bool) -> str:
        """Where another message gets the role of a tool, it is added to the result before it."""
        match message["role"]:
            case "tool" if not (awaits_results or self._shows_lone_result):
                return "user"
            case "system" if not self._shows_later_system:
                # Some templates drop earlier reasoning at each user turn, and with it would go the cached prefix.
                return "tool" if previous == "tool" and not self._user_keeps_calls else "user"
            case "user" if previous == "tool" and not self._shows_user_after_result:
                return "tool"
        return message["role"]

    def _with_text_shown(self, message: Message) -> list[Message]:
        if self._shows_text_of_call or not (message.get("tool_calls") and _parts(message)):
            return [message]
        return [{"role": "assistant", "content": message["content"]}, message | {"content": self._content("")}]

    def _shows(self, probe: str) -> bool:
        prompt = self._prompt(probe)
        places = [prompt.find(_text(place)) for place, role in enumerate(probe.split()) if role != "empty"]
        return -1 not in places and places == sorted(places)

    def _prompt(self, probe: str, says: str = "") -> str:
        messages = self._messages(probe)
        if says:  # in place of the call's argument
            messages[1] = _call("") | {"content": self._content(says)}
        return self._render(messages)

    def _messages(self, probe: str) -> list[Message]:
        messages: list[Message] = []
        for place, role in enumerate(probe.split()):
            if role in ("call", "empty"):
                message = _call(_text(place)) if role == "call" else {"role": "assistant"}
                messages.append(message | {"content": self._content("")})
            elif role == "tool":
                messages.append({"role": role, "content": _text(place), "tool_call_id": _CALL_ID})
            else:
                messages.append({"role": role, "content": self._content(_text(place))})
        return messages

    def _content(self, text: str) -> str | list[dict[str, str]]:
        return [{"type": "text", "text": text}] if self._in_parts else text


def nearest_effort(effort: Any, known: Sequence[str]) -> Any:
    """Of two that are as near, the higher."""
    if effort not in EFFORTS or not known:
        return effort
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


def _text(place: int) -> str:
    return f"Probe{place}text"


def _call(argument: str) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {"text": argument}}}
    return {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}


def _parts(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [part for part in parts if part.get("text") != ""]


def _is_empty(message: Message) -> bool:
    return not (_parts(message) or message.get("tool_calls") or message.get("reasoning_content"))


def _joined(messages: list[Message]) -> Message:
    """As one message, in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    parts: list[dict[str, str]] = []
    for is_text, group in groupby(chain(*map(_parts, messages)), key=lambda part: "text" in part):
        run = list(group)
        parts += [{"type": "text", "text": _SEPARATOR.join(part["text"] for part in run)}] if is_text else run
    parts = parts or [{"type": "text", "text": ""}]
    is_plain = isinstance(messages[0]["content"], str) and len(parts) == 1 and "text" in parts[0]
    others = {
        "reasoning_content": _SEPARATOR.join(filter(None, (each.get("reasoning_content") for each in messages))),
        "tool_calls": [call for each in messages for call in each.get("tool_calls", ())],
    }
    content = parts[0]["text"] if is_plain else parts
    return messages[0] | {"content": content} | {key: value for key, value in others.items() if value}
