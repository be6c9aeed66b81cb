# mypy: allow-untyped-defs
"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it ends.

A kernel that is launched with `launch_options` calls `await_inputs` in every program, before it reads or writes
anything. Then all that came before it has ended, since its predecessor waited likewise.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import triton
import triton.language as tl

from specdec.kernels.cuda.numerics import EXACT, INTERPRETED

TRUSTED: dict[torch.device, bool] = {}  # whether it gave the plain launches' bits, for each GPU that has tried it
_FORCED: ContextVar[bool | None] = ContextVar("dependent launch", default=None)


def launch_options(device: torch.device) -> dict[str, bool]:
    """`EXACT`, and dependent launch where it is trusted."""
    forced = _FORCED.get()
    return EXACT | {"launch_pdl": TRUSTED.get(device, False) if forced is None else forced}


@contextmanager
def forced(is_used: bool) -> Iterator[None]:
    """For a trial, which must not reach a model that another thread is serving."""
    token = _FORCED.set(is_used)
    try:
        yield
    finally:
        _FORCED.reset(token)


@triton.jit
def await_inputs():
    """Waits for the kernel before, and lets the next one start. After a plain launch it does nothing."""
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
