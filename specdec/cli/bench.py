"""`specdec bench`."""

import json
import signal
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from specdec.cli.models import check_default_config
from specdec.cli.options import DEFAULT_CONFIG
from specdec.errors import InvalidRequestError


def bench(
    url: Annotated[list[str] | None, Option(help="An OpenAI-compatible server, as URL or 'URL?field=value'.")] = None,
    config: Annotated[list[str] | None, Option(help="Run in process, as FILE or 'FILE?field=value'.")] = None,
    server: Annotated[
        list[str] | None,
        Option(help="A server to start and stop, as 'URL COMMAND...'. With its URL alone, another side on it."),
    ] = None,
    pause: Annotated[
        bool, Option(help="Start every --server at once, and pause each between its turns. This evens out drift.")
    ] = False,
    prompts: Annotated[Path | None, Option(help="A Spec-Bench file; by default a small built-in set.")] = None,
    category: Annotated[list[str] | None, Option(help="Only these categories.")] = None,
    per_category: Annotated[int | None, Option(min=1, help="How many prompts of each category.")] = None,
    concurrency: Annotated[list[int] | None, Option(min=1, help="Requests at once; by default 1.")] = None,
    max_tokens: Annotated[int, Option(min=2, help="The longest reply.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0,
    warm: Annotated[bool, Option(help="Cache the prompts first, to measure decoding alone.")] = False,
    api_key: Annotated[str | None, Option(help="Sent to every --url.")] = None,
    output: Annotated[Path | None, Option(help="Also write the results here, as JSON Lines.")] = None,
    plot: Annotated[Path | None, Option(help="Also draw the decode speeds, as an SVG file.")] = None,
    include: Annotated[
        list[Path] | None, Option(help="An earlier --output to draw too. With no side, nothing is run.", exists=True)
    ] = None,
) -> None:
    """Compare speeds. Repeat --server, --url or --config for each side; with none, speculation off against auto."""
    from specdec.bench import chart, report
    from specdec.bench.compare import compare
    from specdec.bench.prompts import BUILT_IN, by_category, read_prompts
    from specdec.bench.sides import open_sides

    wants_plot = plot or include
    is_svg = plot is not None and plot.suffix.lower() == ".svg"
    if wants_plot and not is_svg:
        raise InvalidRequestError("--plot: expected the name of an .svg file")
    runs = {path.stem: report.read_results(path) for path in include or ()}
    run_name = output.stem if output else "this run"
    groups = by_category(read_prompts(prompts or BUILT_IN), per_category, category)
    if not (server or url or config or include):
        check_default_config(str(DEFAULT_CONFIG), "give a side to measure, such as --url http://127.0.0.1:8000")
        config = [f"{DEFAULT_CONFIG}?speculation={mode}&name={mode}" for mode in ("off", "auto")]
    fields = {"max_tokens": max_tokens, "temperature": temperature, "seed": 0}

    with ExitStack() as resources:
        # Like Ctrl-C, so that no server is left running or paused.
        for kind in signal.SIGTERM, signal.SIGHUP:
            resources.callback(signal.signal, kind, signal.signal(kind, signal.default_int_handler))
        # A bad path must not cost a whole run, nor a failed run the results of an earlier one.
        for path in filter(None, (output, plot)):
            resources.enter_context(path.open("a"))
        results_file = None
        sides = open_sides(url or [], config or [], api_key, resources, server or [])
        if sides:
            for num_streams in concurrency or [1]:
                summaries = list(compare(sides, groups, num_streams, fields, warm=warm, pause=pause))
                report.print_table(summaries)
                runs.setdefault(run_name, []).extend(summaries)
                if output:
                    results_file = results_file or resources.enter_context(output.open("w", encoding="utf-8"))
                    results_file.writelines(f"{json.dumps(asdict(summary))}\n" for summary in summaries)
        if plot:
            plot.write_text(chart.draw(runs), encoding="utf-8")
