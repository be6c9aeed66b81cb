"""Decides what to check on this machine."""

from functools import partial

import torch

from specdec.doctor.facts import list_facts
from specdec.doctor.interconnect import check_interconnect
from specdec.doctor.sections import CHECKS, TABLES, Section, checking, run_sections, section
from specdec.doctor.sizes import REAL, SMALL, Sizes
from specdec.doctor.video import check_video
from specdec.kernels.selection import count_gpus, create_kernels

_BYTES_FOR_REAL_SIZES = 70 << 30


def examine(*, with_timings: bool) -> int:
    """Prints the report, and returns the exit status."""
    sections: dict[str, Section] = {"machine": _print_facts}
    sections |= {f"CPU {name}": partial(_on_cpu, name) for name in CHECKS}
    sections["video"] = checking(check_video)
    num_gpus = count_gpus()
    for index in range(num_gpus):
        # Real sizes take minutes, and a machine's GPUs are nearly always alike.
        is_large = index == 0 and torch.cuda.mem_get_info(index)[0] >= _BYTES_FOR_REAL_SIZES
        names = [*CHECKS, *TABLES] if with_timings and index == 0 else CHECKS
        sections |= {
            f"GPU {index} {name}": partial(_on_gpu, index, name, REAL if is_large else SMALL) for name in names
        }
    sections["interconnect"] = checking(partial(check_interconnect, num_gpus))
    return run_sections(sections)


def _print_facts() -> bool:
    for name, value in list_facts():
        print(f"- {name}: {value}")
    return True


def _on_cpu(name: str) -> bool:
    return section(name, create_kernels("cpu"), SMALL)()


def _on_gpu(index: int, name: str, sizes: Sizes) -> bool:
    with torch.cuda.device(index):
        print(f"Shapes: {', '.join(sizes.shapes)}.\n")
        return section(name, create_kernels("cuda"), sizes)()
