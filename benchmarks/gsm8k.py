"""What conditional verification does to a task's score.

Run as `python -m benchmarks.gsm8k CONFIG PROBLEMS`, with GSM8K's JSON Lines.
"""

import re
from pathlib import Path

import typer

from specdec.api.reply import Reply
from specdec.engine.engine import Engine
from specdec.jsonl import read_objects


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def main(config: Path, problems: Path, count: int = 64, max_tokens: int = 256) -> None:
    """A reply is right if its last number is the answer."""
    with problems.open("rb") as file:
        chosen = [problem for _, problem in read_objects(file) if isinstance(problem, dict)][:count]
    questions = [{"messages": [{"role": "user", "content": problem["question"]}]} for problem in chosen]
    with Engine.from_config(config) as engine:
        for verification in "exact", "conditional":
            fields = {"temperature": 0, "max_tokens": max_tokens, "verification": verification}
            replies = engine.generate_many(question | fields for question in questions)
            right = sum(
                isinstance(reply, Reply) and last_number(reply.text) == last_number(problem["answer"])
                for reply, problem in zip(replies, chosen, strict=True)
            )
            print(f"{verification:12} {right} of {len(chosen)} right", flush=True)


if __name__ == "__main__":
    typer.run(main)
