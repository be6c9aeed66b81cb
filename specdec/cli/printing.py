"""Prints a reply as it streams, and then its figures."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from specdec.api.reply import Reply, join

_SOURCE_COLORS = {
    "drafter": "green",
    "retrieval": "cyan",
    "alignment": "magenta",
    "history": "blue",
    "grammar": "yellow",
}


def print_stream(stream: Iterable[Reply]) -> None:
    """The text goes to stdout, and the reasoning and the figures to stderr."""
    chunks: list[Reply] = []
    arrival_times = []
    for chunk in stream:
        colored = "".join(_in_color(origin.text, origin.source) for origin in chunk.token_origins)
        is_first_text = bool(chunk.text) and not any(earlier.text for earlier in chunks)
        if not colored:
            typer.secho(chunk.reasoning_content, nl=False, dim=True, err=True)
        if is_first_text and any(each.reasoning_content for each in (*chunks, chunk)):
            typer.echo("\n", err=True)
        print(colored or chunk.text, end="", flush=True)
        chunks.append(chunk)
        arrival_times.append(time.perf_counter())
    print(flush=True)

    reply = join(chunks)
    sources = Counter(origin.source for origin in reply.token_origins)
    if sources:
        legend = [_in_color(f"{count} {source}", source) for source, count in sources.most_common()]
        typer.echo(", ".join(legend), err=True)
    if reply.specdec and len(chunks) > 1:
        num_tokens = len(reply.token_ids)
        num_decoded = num_tokens - len(chunks[0].token_ids)
        speed = num_decoded / (arrival_times[-1] - arrival_times[0])
        per_pass = num_tokens / reply.specdec.verifier_passes
        typer.secho(f"{num_tokens} tokens, {speed:.1f} a second, {per_pass:.2f} a verifier pass", dim=True, err=True)


def with_a_clock(stream: Iterator[Reply], description: str) -> Iterator[Reply]:
    """On a terminal, shows how long the first chunk has taken so far."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), description, TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(description, total=None)
        first = list(islice(stream, 1))
    yield from first
    yield from stream


def _in_color(text: str, source: str) -> str:
    return typer.style(text, _SOURCE_COLORS.get(source))
