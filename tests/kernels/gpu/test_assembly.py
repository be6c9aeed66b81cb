"""The interpreter cannot run the PTX that unpacks nibbles, so a model of its few instructions does."""

import re

import numpy as np
import pytest
import torch

from specdec.kernels.cuda.nibbles import bf16_ptx, int8_ptx, lookup_table
from tests.kernels.problems import randn

WORDS = torch.randperm(2**16, generator=torch.Generator().manual_seed(0)).to(torch.int16)  # every one there is


def prmt(low, high, selector):
    pool, picks = low | high << 32, [selector >> 4 * place & 15 for place in range(4)]
    assert all(np.all(pick < 8) for pick in picks), "a selector's top bit would spread the byte's sign"
    return sum((pool >> 8 * pick & 255) << 8 * place for place, pick in enumerate(picks))


def lop3(a, b, c, table):
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return sum(term for row, term in enumerate(terms) if table >> row & 1)


def fma(*operands):
    a, b, c = (as_tensor(operand, torch.bfloat16).view(-1, 2).double() for operand in operands)
    return as_registers((a * b + c).bfloat16())[:, 0]


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.u32": lambda a, b: a >> b,
    "prmt.b32": prmt,
    "lop3.b32": lop3,
    "fma.rn.bf16x2": fma,
}


def as_registers(tensor):
    return tensor.view(torch.uint32).numpy().astype(np.int64)


def as_tensor(register, dtype):
    return torch.from_numpy(np.atleast_1d(register).astype(np.uint32)).view(dtype)


def execute(ptx, first, second):
    registers = {"$1": first, "$2": second}
    for name, operands in re.findall(r"^\s*([a-z]\S+) (.*);", ptx, re.MULTILINE):
        target, *sources = operands.split(", ")
        values = [np.int64(int(source, 0)) if source[0].isdigit() else registers[source] for source in sources]
        registers[target] = INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"]


def codes_of(group):
    return ((WORDS.int() >> 4 * group & 15) ^ 8) - 8


@pytest.mark.parametrize("group", range(4))
def test_nibbles_become_int8(group):
    result = execute(int8_ptx(group), *as_registers(WORDS).reshape(-1, 2).T)
    assert torch.equal(as_tensor(result, torch.int8).int(), 16 * codes_of(group))


@pytest.mark.parametrize("group", range(4))
@pytest.mark.parametrize("codebook", [None, tuple(randn(0, 16).tolist())])
def test_nibbles_become_scaled_bf16(group, codebook):
    scales, entries = randn(1, len(WORDS)).bfloat16(), torch.tensor(codebook or range(-8, 8)).bfloat16()
    result = execute(bf16_ptx(group, lookup_table(codebook)), as_registers(WORDS), as_registers(scales))
    assert torch.equal(as_tensor(result, torch.bfloat16), entries[codes_of(group) + 8] * scales)
