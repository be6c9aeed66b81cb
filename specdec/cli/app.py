"""The `specdec` command. Each subcommand imports only what it needs, since torch takes seconds."""

import sys
from typing import Annotated

import typer

import specdec
from specdec.cli.bench import bench
from specdec.cli.chat import chat
from specdec.cli.doctor import doctor
from specdec.cli.foreign_flags import AdvisingCommand
from specdec.cli.generate import generate
from specdec.cli.plan import plan
from specdec.cli.prune import prune
from specdec.cli.quantize import quantize
from specdec.cli.serve import serve
from specdec.errors import SpecdecError
from specdec.progress import show_log

app = typer.Typer(help=specdec.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, chat, generate, plan, quantize, prune, bench, doctor):
    app.command(cls=AdvisingCommand if command in (serve, plan) else None)(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"specdec {specdec.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    show_log()
    try:
        app()
    except (SpecdecError, OSError) as error:
        sys.exit(f"specdec: {error}")
