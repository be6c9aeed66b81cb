"""Prompts of a given length, for timing prefill and long contexts.

Run as `python -m benchmarks.long_prompts MODEL PROMPTS --tokens N > long.jsonl`.
"""

import json
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoTokenizer

from specdec.bench.prompts import read_prompts
from specdec.errors import InvalidRequestError

_QUESTION = "\n\nSummarise the text above, and say what you make of it."


def main(
    model: Annotated[str, typer.Argument(help="Whose tokens to count.")],
    prompts: Annotated[Path, typer.Argument(help="A Spec-Bench file, whose articles are joined and cut.")],
    tokens: Annotated[int, typer.Option(min=32, help="Of each prompt, without the chat template's.")] = 512,
    count: Annotated[int, typer.Option(min=1, help="How many prompts. They share no text.")] = 1,
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    articles = [prompt.text for prompt in read_prompts(prompts) if prompt.category == "summarization"]
    token_ids = tokenizer.encode("\n\n".join(articles), add_special_tokens=False, verbose=False)
    length = tokens - len(tokenizer.encode(_QUESTION, add_special_tokens=False))
    if count * length > len(token_ids):
        raise InvalidRequestError(f"the articles in {prompts} have only {len(token_ids)} tokens")
    for start in range(0, count * length, length):
        text = tokenizer.decode(token_ids[start : start + length])
        print(json.dumps({"category": f"{tokens} tokens", "turns": [f"{text}{_QUESTION}"]}))


if __name__ == "__main__":
    typer.run(main)
