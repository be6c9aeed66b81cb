"""Triton chooses between its compiler and its interpreter on import, so interpreted tests get their own process."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from inspect import signature

import pytest

from specdec.kernels.selection import count_gpus
from tests.kernels.gpu.interpreter import choose_the_interpreter

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Triton is built for Linux alone


@pytest.fixture(scope="package")
def interpreter():
    """A test that uses this runs in that process, so its arguments must pickle."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), choose_the_interpreter) as process:
        yield process


@pytest.fixture
def gpu_or_interpreter(request):
    return None if count_gpus() else request.getfixturevalue("interpreter")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    process = pyfuncitem.funcargs.get("interpreter") or pyfuncitem.funcargs.get("gpu_or_interpreter")
    if not process:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in signature(pyfuncitem.obj).parameters}
    process.submit(pyfuncitem.obj, **arguments).result()
    return True
