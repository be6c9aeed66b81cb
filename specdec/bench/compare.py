"""Runs the sides in turn on the same prompts, so that a machine's drift hits them all alike."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from specdec.bench.prompts import Prompt
from specdec.bench.sides import Measurement, Side
from specdec.progress import LoggedProgress


@dataclass(frozen=True)
class Wave:
    """One side's answers to prompts that were sent at once."""

    category: str
    seconds: float
    measurements: list[Measurement]


@dataclass(frozen=True)
class Summary:
    concurrency: int
    category: str
    side: str
    requests: int
    first_token_seconds: float
    decode_tokens_per_second: float | None  # of one stream, after its first token
    total_tokens_per_second: float  # of all streams, prefill included
    tokens_per_pass: float | None
    acceptance: float | None  # of the drafted tokens
    same_text: int  # replies equal to the first side's


def compare(
    sides: list[Side], groups: dict[str, list[Prompt]], concurrency: int, fields: dict[str, Any], *, warm: bool = False
) -> Iterator[Summary]:
    """With `warm`, every side finds its prompts in the prefix cache, so that decoding is measured alone."""
    fields = fields | {"prompt_cache_key": "warm"} if warm else fields
    for side in sides:
        side.measure("Say hello.", fields | {"max_tokens": 8})
    batches = [(category, batch) for category, prompts in groups.items() for batch in _batches(prompts, concurrency)]
    waves: list[list[Wave]] = [[] for _ in sides]
    with ThreadPoolExecutor(concurrency) as pool:
        for turn, (category, texts) in enumerate(LoggedProgress(batches, desc=f"{concurrency} at once", unit="waves")):
            for side in sides if warm else ():
                list(pool.map(partial(side.measure, fields=fields | {"max_tokens": 1}), texts))
            for index in ((turn + offset) % len(sides) for offset in range(len(sides))):
                started = time.perf_counter()
                measurements = list(pool.map(partial(sides[index].measure, fields=fields), texts))
                waves[index].append(Wave(category, time.perf_counter() - started, measurements))
    for label, categories in [*((category, {category}) for category in groups), ("all", set(groups))]:
        chosen = [[wave for wave in of_side if wave.category in categories] for of_side in waves]
        for side, of_side in zip(sides, chosen, strict=True):
            yield summarize(concurrency, label, side.name, of_side, chosen[0])


def summarize(concurrency: int, category: str, side: str, waves: list[Wave], baseline: list[Wave]) -> Summary:
    replies, expected = ([reply for wave in run for reply in wave.measurements] for run in (waves, baseline))
    tokens, decode_seconds = sum(r.num_tokens for r in replies), sum(r.decode_seconds for r in replies)
    passes, drafted, accepted = (
        sum(reply.statistics.get(name, 0) for reply in replies)
        for name in ("verifier_passes", "drafted_tokens", "accepted_tokens")
    )
    return Summary(
        concurrency=concurrency,
        category=category,
        side=side,
        requests=len(replies),
        first_token_seconds=sum(reply.first_token_seconds for reply in replies) / len(replies),
        decode_tokens_per_second=(tokens - len(replies)) / decode_seconds if decode_seconds else None,
        total_tokens_per_second=tokens / sum(wave.seconds for wave in waves),
        tokens_per_pass=tokens / passes if passes else None,
        acceptance=accepted / drafted if drafted else None,
        same_text=sum(reply.text == other.text for reply, other in zip(replies, expected, strict=True)),
    )


def _batches(prompts: list[Prompt], size: int) -> Iterator[list[str]]:
    """Full batches that cover the prompts; the last is filled from the start."""
    texts = itertools.cycle(prompt.text for prompt in prompts)
    for _ in range(0, len(prompts), size):
        yield list(itertools.islice(texts, size))
