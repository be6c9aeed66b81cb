"""`specdec plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from specdec.cli.options import DEFAULT_CONFIG


def plan(config: Annotated[Path, Argument(help="A Serve config.")] = DEFAULT_CONFIG) -> None:
    """Check a config and estimate its memory, without loading any weights."""
    from specdec.plan.checks import check_model
    from specdec.plan.config_file import check_config_file
    from specdec.plan.memory import describe

    for model in check_config_file(config).models:
        check_model(model)
        print(model.name, *describe(model), sep="\n  ")
    print(f"{config} is valid")
