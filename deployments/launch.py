"""`serve run` with a beginning and an end: it checks the config, exits if that cannot deploy or Ray is lost, and
drains on a signal.

`specdec serve` runs it as `python -m deployments.launch CONFIG`.
"""

import logging
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import typer
import yaml

from deployments.quiet import only_our_lines
from deployments.ray_setup import check_ports, set_variables
from specdec.errors import ConfigError
from specdec.plan.config_file import check_config_file
from specdec.progress import show_log

logger = logging.getLogger("specdec")

_EXCEPTION_NAME = re.compile(r"^[\w.]+(Error|Exception)(\(\w+\))?: ")


def main(config: Path, address: str = os.environ.get("RAY_ADDRESS", "local"), quiet: bool = False) -> None:
    """Serve CONFIG. --address is that of `serve run`. --quiet hides Ray's log and web pages."""
    show_log()
    try:
        check_config_file(config)
        document = yaml.safe_load(config.read_bytes())
        if address == "local":
            check_ports(document)
    except ConfigError as error:
        sys.exit(f"specdec: {error}")
    set_variables(address)
    with only_our_lines() if quiet else nullcontext():
        failure = _serve(config, document, address, quiet)
    if failure:
        print(f"specdec: {_last_line(failure) if quiet else failure}", file=sys.stderr, flush=True)
    os._exit(0 if failure is None else 1)  # Ray's own farewells wait for processes that may be gone


def _serve(config: Path, document: dict[str, Any], address: str, quiet: bool) -> str | None:
    """Returns why it failed, or an empty text if that has been said."""
    # The models are checked while Ray starts.
    plan = subprocess.Popen([sys.executable, "-m", "specdec.cli", "plan", config])
    logger.info("starting Ray")
    from deployments.lifetime import Lifetime

    return Lifetime(document, address, plan, has_pages=not quiet).run()


def _last_line(failure: str) -> str:
    """Serve's account of a failure ends with a traceback, and that with the reason."""
    return _EXCEPTION_NAME.sub("", failure.strip().splitlines()[-1])


if __name__ == "__main__":
    typer.run(main)
