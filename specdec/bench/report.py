"""Prints a benchmark's results, and reads saved ones."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from specdec.bench.compare import Summary
from specdec.errors import InvalidRequestError
from specdec.jsonl import read_objects

_FIGURES = (
    "first\ntoken s",
    "decode\ntok/s",
    "decode\nratio",
    "total\ntok/s",
    "tokens\n/pass",
    "drafts\nright",
    "same\ntext",
)


def read_results(path: Path) -> list[Summary]:
    summaries = []
    for number, fields in read_objects(path.read_bytes().splitlines()):
        try:
            summaries.append(TypeAdapter(Summary).validate_python(fields))
        except ValidationError:
            cause = fields if isinstance(fields, InvalidRequestError) else "not a result of `specdec bench`"
            raise InvalidRequestError(f"{path}, line {number}: {cause}") from None
    return summaries


def print_table(summaries: list[Summary]) -> None:
    """Ratios and sameness are against the first side."""
    figures = [Column(header, justify="right") for header in _FIGURES]
    title = f"{summaries[0].concurrency} at once"
    table = Table(
        Column("category", no_wrap=True),
        Column("side", overflow="fold"),
        *figures,
        title=title,
        box=None,
        padding=(0, 1, 0, 0),
    )
    baselines: dict[str, float | None] = {}
    for row in summaries:
        speed = row.decode_tokens_per_second
        baseline = baselines.setdefault(row.category, speed)
        ratio = speed / baseline if speed and baseline else None
        numbers = (
            row.first_token_seconds,
            speed,
            ratio,
            row.total_tokens_per_second,
            row.tokens_per_pass,
            row.acceptance,
        )
        cells = ["-" if number is None else f"{number:.2f}" for number in numbers]
        table.add_row(Text(row.category), Text(row.side), *cells, f"{row.same_text}/{row.requests}")
    Console().print(table)
