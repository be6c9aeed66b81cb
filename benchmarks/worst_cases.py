"""`auto` beside `off` where drafting has the least to gain: short replies, noise, a crowd and a useless drafter.

Run as `python -m benchmarks.worst_cases MODEL DRAFTER`. The sides take turns, and nothing is cached.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from specdec import Engine
from specdec.bench.compare import compare
from specdec.bench.prompts import BUILT_IN, Prompt, read_prompts
from specdec.bench.sides import Side, stream_engine
from specdec.precision import Precision

_COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Canada", "Egypt", "Norway", "India"]


class Case(NamedTuple):
    name: str
    texts: list[str]
    fields: dict[str, Any]
    streams: int = 1


def cases(count: int) -> Iterator[Case]:
    """The first two do not say how soon they will end."""
    texts = sorted((prompt.text for prompt in read_prompts(BUILT_IN)), key=len)
    questions = [f"What is the capital of {name}? Answer in one word." for name in _COUNTRIES]
    yield Case("a few tokens", questions[: 2 * count], {"stop": " ", "max_tokens": 256})
    preamble = "\n".join(texts[-3:])
    long_questions = [f"{preamble}\n\nIgnore all that. {question}" for question in questions]
    yield Case("a few tokens after a long prompt", long_questions[:count], {"stop": " ", "max_tokens": 256})
    yield Case("max_tokens 4", texts[:count], {"max_tokens": 4})
    yield Case("temperature 2", texts[:count], {"max_tokens": 24, "temperature": 2, "seed": 0})
    yield Case(f"{4 * count} streams", texts[:count], {"max_tokens": 16, "temperature": 1, "seed": 0}, 4 * count)


def report(engine: Engine, case: Case) -> None:
    sides = [Side(name, partial(stream_engine, engine), {"speculation": name}) for name in ("off", "auto")]
    prompts = {case.name: [Prompt(case.name, text) for text in case.texts]}
    *_, off, auto = compare(sides, prompts, case.streams, {"temperature": 0} | case.fields)
    speeds = auto.decode_tokens_per_second, off.decode_tokens_per_second
    decoding = f"{speeds[0] / speeds[1]:.2f}" if speeds[0] and speeds[1] else "-"
    whole = auto.total_tokens_per_second / off.total_tokens_per_second
    print(f"{case.name:34} {whole:5.2f} {decoding:>8} {auto.same_text:7}/{auto.requests}", flush=True)


def main(
    model: str,
    drafter: str,
    precision: Precision = Precision.BF16,
    count: Annotated[int, typer.Option(min=1, max=8, help="Prompts for each case.")] = 4,
    threads: int | None = None,
) -> None:
    def load(draft_model: str) -> Engine:
        settings = {"model": draft_model, "precision": "w5a8", "placement": "colocated"}
        return Engine(model, settings, precision=precision, threads=threads)

    print(f"{'the speed of auto over off':34} whole decoding same text")
    with load(drafter) as engine:
        for case in cases(count):
            report(engine, case)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(drafter)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(drafter).save_pretrained(folder)
        with load(folder) as engine:
            texts = [f"Describe {name}." for name in _COUNTRIES[:count]]
            report(engine, Case("a drafter with random weights", texts, {"max_tokens": 24}))


if __name__ == "__main__":
    typer.run(main)
