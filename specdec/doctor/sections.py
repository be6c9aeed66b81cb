"""Runs checks and benchmarks, and prints them in Markdown."""

import re
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from specdec.doctor import checks, layer_timings, promise, round_timings, timings
from specdec.doctor.limits import Row
from specdec.doctor.sizes import Sizes
from specdec.kernels.interface import Kernels

CHECKS = {"kernels": checks.check_kernels, "logits": promise.check_logits, "replies": promise.check_replies}
TABLES = {
    "products": timings.time_products,
    "attention": layer_timings.time_attention,
    "layers": layer_timings.time_layers,
    "steps": timings.time_steps,
    "rounds": round_timings.time_rounds,
    "tower": layer_timings.time_tower,
    "sampling": timings.time_sampling,
}

Section = Callable[[], bool]  # prints, and says whether all went well


def section(name: str, kernels: Kernels, sizes: Sizes) -> Section:
    if name in TABLES:
        return lambda: _print_table(TABLES[name](kernels, sizes))
    return checking(partial(CHECKS[name], kernels, sizes))


def checking(check: Callable[[], Iterable[checks.Check]]) -> Section:
    return lambda: _print_checks(check())


def run_sections(sections: Mapping[str, Section]) -> int:
    """Returns the exit status."""
    failed = []
    for name, run in sections.items():
        print(f"\n## {name}\n")
        started = time.monotonic()
        torch.manual_seed(0)
        torch.cuda.empty_cache()  # a capture cannot reclaim what the last section left cached
        try:
            if not run():
                failed.append(name)
        except Exception:  # the other sections still have their say
            # The report is for sharing, and folders name users and projects.
            without_folders = re.sub(r"""(?<![\w.])/(?:[^\s/"'][^\n/"']*/)+""", "", traceback.format_exc())
            print(f"```\n{without_folders}```")
            failed.append(name)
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


def _print_table(rows: Iterable[Row]) -> bool:
    for index, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if index == 0:
            print("| --- " * len(row) + "|")
    return True
