"""Puts weights on the NUMA node of the threads that read them.

A product deals its panels out to the threads in order, in equal runs, and a matrix's tensors list their panels in
order too. So a node's share of each is one stretch of memory.
"""

from collections.abc import Sequence
from itertools import groupby

import _specdec_cpu as _native

from specdec.kernels.interface import Matrix

_LEAST_BYTES = 64 << 10  # each stretch takes one of the 65,530 mappings that Linux allows a process


def place(matrix: Matrix, nodes: Sequence[int]) -> None:
    """Call it before the weights are written. `nodes` has each thread's. Where the system refuses, nothing happens."""
    planes = [plane for codes in matrix.codes for plane in codes]
    for tensor in *planes, *(factor.values for factor in matrix.factors.values()):
        size = len(tensor) * tensor.stride(0) * tensor.itemsize
        for node, run in groupby(range(len(nodes)), nodes.__getitem__):
            threads = list(run)
            begin, end = (tensor.data_ptr() + size * thread // len(nodes) for thread in (threads[0], threads[-1] + 1))
            if end - begin >= _LEAST_BYTES:
                _native.prefer_node(begin, end, node)
