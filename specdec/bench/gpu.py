"""Runs the checks, then prints the benchmark's tables in Markdown. Exits with 1 if a check fails."""

import argparse
import sys
from collections.abc import Sequence

from specdec.doctor.sections import CHECKS, TABLES, run_sections, section
from specdec.doctor.sizes import REAL, TINY
from specdec.errors import ConfigError
from specdec.kernels.selection import create_kernels


def main(arguments: Sequence[str] | None = None) -> int:
    sections = [*CHECKS, *TABLES]
    parser = argparse.ArgumentParser("python -m specdec.bench.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections, help="the sections to run")
    parser.add_argument("--tiny", action="store_true", help="sizes for Triton's interpreter, whose times mean nothing")
    options = parser.parse_args(arguments)
    try:
        kernels = create_kernels("cuda")
    except ConfigError as error:
        parser.error(str(error))
    if kernels.device.type != "cuda" and not options.tiny:
        parser.error("Triton's interpreter would take days at real sizes; add --tiny")

    print(f"{kernels.name}, {kernels.build}")
    sizes = TINY if options.tiny else REAL
    return run_sections({name: section(name, kernels, sizes) for name in options.only})


if __name__ == "__main__":
    sys.exit(main())
