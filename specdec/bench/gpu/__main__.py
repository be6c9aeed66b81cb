"""Runs the checks, then prints the benchmark's tables in Markdown. Exits with 1 if a check fails."""

import argparse
import sys
import time
import traceback
from collections.abc import Iterable, Sequence

import torch

from specdec.bench.gpu import checks, promise, timings
from specdec.bench.gpu.sizes import REAL, TINY
from specdec.errors import ConfigError
from specdec.kernels.selection import create_kernels

_CHECKS = {"kernels": checks.check_kernels, "logits": promise.check_logits, "replies": promise.check_replies}
_TABLES = {"products": timings.time_products, "steps": timings.time_steps, "sampling": timings.time_sampling}


def main(arguments: Sequence[str] | None = None) -> int:
    sections = [*_CHECKS, *_TABLES]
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
    failed = []
    for section in options.only:
        print(f"\n## {section}\n")
        started = time.monotonic()
        torch.manual_seed(0)
        torch.cuda.empty_cache()  # a capture cannot reclaim what the last section left cached
        try:
            if section in _TABLES:
                _print_table(_TABLES[section](kernels, sizes))
            elif not _print_checks(_CHECKS[section](kernels, sizes)):
                failed.append(section)
        except Exception:  # the other sections still have their say
            traceback.print_exc()
            failed.append(section)
        print(f"\n({time.monotonic() - started:.0f} s)")
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")
    return 1 if failed else 0


def _print_checks(results: Iterable[checks.Check]) -> bool:
    all_passed = True
    for name, passed, evidence in results:
        print(f"- {'ok' if passed else 'FAILED'}: {name} ({evidence})", flush=True)
        if not passed:
            all_passed = False
    return all_passed


def _print_table(rows: Iterable[timings.Row]) -> None:
    for index, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if index == 0:
            print("| --- " * len(row) + "|")


if __name__ == "__main__":
    sys.exit(main())
