"""Prompts in Spec-Bench's format: JSON Lines with `category` and `turns`."""

from dataclasses import dataclass
from pathlib import Path

from specdec.errors import InvalidRequestError
from specdec.jsonl import read_objects

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# Spec-Bench reports these as one of its six tasks.
_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True)
class Prompt:
    category: str
    text: str


def read_prompts(path: Path) -> list[Prompt]:
    """The first turn of each question. HumanEval's problems may be mixed in."""
    prompts = []
    with path.open("rb") as file:
        for number, question in read_objects(file):
            match question:
                case {"category": str(category), "turns": [str(text), *_]}:
                    prompts.append(Prompt("conversation" if category in _CONVERSATION else category, text))
                case {"entry_point": _, "prompt": str(code)}:
                    prompts.append(Prompt("code", f"Complete this function:\n```python\n{code}```"))
                case InvalidRequestError():
                    raise InvalidRequestError(f"{path}, line {number}: {question}")
                case _:
                    raise InvalidRequestError(f"{path}, line {number}: expected a `category` and a list of `turns`")
    if not prompts:
        raise InvalidRequestError(f"{path} has no prompts")
    return prompts


def by_category(
    prompts: list[Prompt], count: int | None, categories: list[str] | None = None
) -> dict[str, list[Prompt]]:
    """Up to `count` prompts of each category, evenly spread over it."""
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.category, []).append(prompt)
    unknown = set(categories or ()) - groups.keys()
    if unknown:
        raise InvalidRequestError(f"the prompts have no category {min(unknown)!r}, only {', '.join(groups)}")
    return {name: _spread(groups[name], count) for name in categories or groups}


def _spread(group: list[Prompt], limit: int | None) -> list[Prompt]:
    """The middle prompt of each of `limit` equal parts."""
    count = min(limit or len(group), len(group))
    return [group[(2 * index + 1) * len(group) // (2 * count)] for index in range(count)]
