"""Runs the sides in turn on the same prompts, so that a machine's drift hits them all alike."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from specdec.bench.prompts import Prompt
from specdec.bench.servers import Server
from specdec.bench.sides import Measurement, Side
from specdec.errors import InvalidRequestError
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
    sides: list[Side],
    groups: dict[str, list[Prompt]],
    concurrency: int,
    fields: dict[str, Any],
    *,
    warm: bool = False,
    pause: bool = False,
) -> Iterator[Summary]:
    """With `warm`, every side finds its prompts in the prefix cache, so that decoding is measured alone.

    The sides' own servers run one after another. With `pause` they all start, and each runs only during its turns.
    """
    if warm:
        fields = fields | {"prompt_cache_key": "warm", "draft_from_history": False}  # or a side would copy another's
    batches = [(category, batch) for category, prompts in groups.items() for batch in _batches(prompts, concurrency)]
    running_together: dict[Server | None, list[Side]] = {}
    for side in sides:
        running_together.setdefault(None if pause else side.server, []).append(side)
    waves: dict[Side, list[Wave]] = {}
    for group in running_together.values():
        with _servers_of(group, pause):
            waves |= _take_turns(group, batches, concurrency, fields, warm, pause)

    for category in groups:
        of_category = {side: [wave for wave in waves[side] if wave.category == category] for side in sides}
        for side in sides:
            yield summarize(concurrency, category, side.name, of_category[side], baseline=of_category[sides[0]])
    for side in sides:
        yield summarize(concurrency, "all", side.name, waves[side], baseline=waves[sides[0]])


@contextmanager
def _servers_of(sides: list[Side], pause: bool) -> Iterator[None]:
    servers = dict.fromkeys(side.server for side in sides if side.server)
    if len({server.url for server in servers}) < len(servers):
        raise InvalidRequestError("--pause: each server needs a port of its own")
    with ExitStack() as running:
        for server in servers:
            running.enter_context(server.running())
            if pause:
                server.pause()
        yield


def _take_turns(
    sides: list[Side],
    batches: list[tuple[str, list[str]]],
    concurrency: int,
    fields: dict[str, Any],
    warm: bool,
    pause: bool,
) -> dict[Side, list[Wave]]:
    def turn_of(side: Side) -> AbstractContextManager[None]:
        return side.server.resumed() if pause and side.server else nullcontext()

    for side in sides:
        with turn_of(side):
            side.measure("Say hello.", fields | {"max_tokens": 8})
    waves: dict[Side, list[Wave]] = {side: [] for side in sides}
    unit = "prompts" if concurrency == 1 else "batches"
    progress = LoggedProgress(batches, desc=f"measuring, {concurrency} at once", unit=unit)
    with ThreadPoolExecutor(concurrency) as pool:
        for number, (category, texts) in enumerate(progress):
            first = number % len(sides)  # each side goes first in turn
            for side in sides[first:] + sides[:first]:
                with turn_of(side):
                    if warm:
                        _run_wave(pool, side, category, texts, fields | {"max_tokens": 1})
                    waves[side].append(_run_wave(pool, side, category, texts, fields))
    return waves


def _run_wave(pool: ThreadPoolExecutor, side: Side, category: str, texts: list[str], fields: dict[str, Any]) -> Wave:
    started = time.perf_counter()
    measurements = list(pool.map(partial(side.measure, fields=fields), texts))
    return Wave(category, time.perf_counter() - started, measurements)


def summarize(concurrency: int, category: str, side: str, waves: list[Wave], baseline: list[Wave]) -> Summary:
    replies = [reply for wave in waves for reply in wave.measurements]
    expected = [reply for wave in baseline for reply in wave.measurements]
    tokens = sum(reply.num_tokens for reply in replies)
    decode_seconds = sum(reply.decode_seconds for reply in replies)
    passes = sum(reply.statistics.get("verifier_passes", 0) for reply in replies)
    drafted = sum(reply.statistics.get("drafted_tokens", 0) for reply in replies)
    accepted = sum(reply.statistics.get("accepted_tokens", 0) for reply in replies)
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
