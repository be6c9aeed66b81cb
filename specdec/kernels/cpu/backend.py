"""Binds tensors to the native kernels."""

import hashlib
import math
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import _specdec_cpu as _native
import torch
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.activation import SILU, Activation
from specdec.kernels.coded import Coded, Factor, Factors, offset_factors, scale_factors
from specdec.kernels.cpu.graphs import POOL_BYTES, Graph, Recorder
from specdec.kernels.cpu.packing import (
    CompressedMatrix,
    HugePageArena,
    empty_matrix,
    on_huge_pages,
    with_escapes,
    write_by_channel,
    write_factors,
)
from specdec.kernels.cpu.placement import place
from specdec.kernels.formats import FACTOR_TYPES, Layout, WeightFormat
from specdec.kernels.fusion import fused_shape
from specdec.kernels.interface import AttentionBatch, DeltaRule, Experts, Heads, Kernels, Matrix, Norm, StateBatch
from specdec.kernels.low_rank import Adaptation
from specdec.kernels.machine import Core, has_several_nodes
from specdec.precision import GROUP_SIZE

_BY_CHANNEL = (Layout.FP16, Layout.FP8)


def instruction_sets() -> list[str]:
    """The kernel variants that this processor can run, best first."""
    return _native.instruction_sets()


class CpuKernels(Kernels):
    device = torch.device("cpu")

    def __init__(
        self,
        num_threads: int,
        instruction_set: str | None = None,
        *,
        one_stream: bool | None = None,
        compresses: bool | None = None,
        cores: Sequence[Core] = (),
    ) -> None:
        """With `cores`, each thread is pinned to one."""
        available = instruction_sets()
        self.name = instruction_set or available[0]
        if self.name not in available:
            raise ConfigError(f"this processor cannot run the {self.name} kernels, only {', '.join(available)}")
        self.build = hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest()
        self._processor = _native.Processor(self.name, num_threads, [core.processors for core in cores])
        self._nodes = [core.node for core in cores] if cores and has_several_nodes() else []
        one_stream = _native.prefers_one_stream() if one_stream is None else one_stream
        compresses = self.name != "portable" if compresses is None else compresses
        self._allocate = partial(empty_matrix, arena=HugePageArena(), one_stream=one_stream, compresses=compresses)
        self._captured: Any = None
        self._recorder: Recorder | None = None
        self._pool = torch.empty(POOL_BYTES, dtype=torch.uint8)

    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, weight_format: WeightFormat) -> Matrix:
        matrix = None
        first_row = 0
        escapes = []
        for block in blocks:
            rows, factors = (block.codes, block.factors) if isinstance(block, Coded) else (block, None)
            matrix = matrix or self._empty_matrix(outputs, inputs, weight_format, like=factors)
            if weight_format.layout in _BY_CHANNEL:
                write_by_channel(matrix, rows, first_row)
            else:
                rows = rows if factors or _is_packable(rows) else rows.float()
                rows = rows if rows.stride(1) == 1 else rows.contiguous()
                escapes.append(self._processor.pack([rows], False, _describe(matrix), first_row))
            write_factors(matrix, factors or {}, first_row)
            first_row += len(rows)
        assert matrix
        return with_escapes(matrix, b"".join(escapes))

    def pack_fused(self, parts: Sequence[Tensor], weight_format: WeightFormat, *, gated: bool) -> Matrix:
        """Reads the rows where they lie, which for a checkpoint's is in the page cache."""
        are_packable = all(_is_packable(part) and part.dtype == parts[0].dtype for part in parts)
        if not are_packable or weight_format.layout in _BY_CHANNEL:
            return super().pack_fused(parts, weight_format, gated=gated)
        matrix = self._empty_matrix(*fused_shape(parts), weight_format)
        return with_escapes(matrix, self._processor.pack(parts, gated, _describe(matrix), 0))

    def new_weights(self, count: int, dtype: torch.dtype) -> Tensor:
        return on_huge_pages(count * dtype.itemsize).view(dtype)

    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        with self._program() as program:
            program.embed(token_ids, _describe(table), out)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        addend: Tensor | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        activation: Activation = SILU,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        with self._program() as program:
            program.linear(x, _describe(weight), out, norm, addend, bias, gated, activation, scale, accumulate)

    def shrink(self, x: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        with self._program() as program:
            program.shrink(x, _describe_adaptation(adaptation), out)

    def expand(self, reduced: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        with self._program() as program:
            program.expand(reduced, _describe_adaptation(adaptation), out)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Experts,
        out: Tensor,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        routing = experts.count, experts.top_k, int(experts.weighting), experts.scales, experts.leaves
        gate_up = _describe(experts.gate_up), experts.gate_up_bias
        down = _describe(experts.down), experts.down_bias
        with self._program() as program:
            program.experts(x, router_logits, routing, gate_up, down, experts.activation, out, norm, scale, accumulate)

    def rescale(
        self, x: Tensor, out: Tensor, *, norm: Norm | None = None, scale: float = 1, accumulate: bool = False
    ) -> None:
        with self._program() as program:
            program.rescale(x, out, norm, scale, accumulate)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation | None) -> None:
        with self._program() as program:
            program.gate(gates, values, activation)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        with self._program() as program:
            program.soft_cap(x, cap)

    def attention(
        self, qkv: Tensor, cache: Tensor, batch: AttentionBatch, rotation: Tensor | None, out: Tensor, heads: Heads
    ) -> None:
        with self._program() as program:
            program.attention(qkv, cache, batch, rotation, out, heads)

    def delta_rule(
        self,
        x: Tensor,
        cache: Tensor,
        states: Tensor,
        batch: AttentionBatch,
        state_batch: StateBatch,
        rule: DeltaRule,
        out: Tensor,
    ) -> None:
        with self._program() as program:
            program.delta_rule(x, cache, states, batch, state_batch, rule, out)

    def top_tokens(self, logits: Tensor, draws: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        tokens = torch.empty(len(logits), count, dtype=torch.int32)
        scores = torch.empty(len(logits), count)
        with self._program() as program:
            program.top_tokens(logits, draws, tokens, scores)
        return tokens, scores

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        totals = torch.empty(len(logits))
        with self._program() as program:
            program.log_sum_exp(logits, totals)
        return totals

    def padded_size(self, head_dim: int) -> int:
        return math.ceil(head_dim / GROUP_SIZE) * GROUP_SIZE

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Records the calls, so that a whole pass is one native call with the threads kept awake."""
        program = _native.Program()
        self._captured = program
        try:
            run()
        finally:
            self._captured = None
        return partial(self._run, program)

    def graph(self, run: Callable[[], None]) -> Callable[[], None]:
        run()  # makes its buffers, which a graph must not repeat
        return Graph(run, self._record)

    def time_tasks(self, run: Callable[[], object], num_threads: int) -> tuple[float, list[int], list[float]]:
        """Runs it on one thread, cut up as for so many. Returns its seconds, each stage's tasks, and their seconds."""
        self._processor.record(num_threads)
        try:
            seconds = timeit.timeit(run, number=1)
        finally:
            counts, task_seconds = self._processor.take_recording()
        return seconds, counts, task_seconds

    def _empty_matrix(
        self, outputs: int, inputs: int, weight_format: WeightFormat, like: Factors | None = None
    ) -> Matrix:
        matrix = self._allocate(outputs, inputs, weight_format, like=like)
        if self._nodes:
            place(matrix, self._nodes)
        return matrix

    @contextmanager
    def _program(self) -> Iterator[Any]:
        """The program being captured, or else one that runs at once."""
        if self._captured is not None:
            yield self._captured
        else:
            program = _native.Program()
            yield program
            self._run(program)

    def _launch_on_host(self, name: str, items: int, lanes: int, arguments: Sequence[int]) -> None:
        _native.launch(name, items, lanes, arguments)
        if self._recorder:
            self._recorder.program.launch(name, items, lanes, arguments)

    def _run(self, program: Any) -> None:
        self._processor.run(program)
        if self._recorder:
            self._recorder.program.call(program)

    def _record(self, run: Callable[[], None]) -> Recorder:
        self._recorder = recorder = Recorder(self._pool, self._processor.run)
        try:
            with recorder:
                run()
        finally:
            self._recorder = None
        return recorder


def _is_packable(rows: Tensor) -> bool:
    """Whether the native code reads these rows as they are."""
    return rows.dtype in (torch.float32, torch.bfloat16) and rows.stride(1) == 1


def _describe_adaptation(adaptation: Adaptation) -> tuple[Any, ...]:
    table, *tensors = adaptation
    return table.addresses, table.dtype == torch.bfloat16, *tensors


def _describe(matrix: Matrix) -> tuple[Any, ...]:
    def describe_factors(factors: list[Factor]) -> list[tuple[Tensor, int, int]]:
        return [(values, FACTOR_TYPES.index(values.dtype), span) for values, span in factors]

    row = matrix.format
    return (
        (int(row.layout), row.bits, row.center, row.unit, row.codebook),
        matrix.activation_bits,
        matrix.outputs,
        matrix.inputs,
        matrix.codes,
        describe_factors(scale_factors(matrix.factors)),
        describe_factors(offset_factors(matrix.factors)),
        matrix.order,
        matrix.is_rotated,
        matrix.high_bytes if isinstance(matrix, CompressedMatrix) else None,
        [math.ceil(border / GROUP_SIZE) for border in matrix.leaves or (0, matrix.stored_channels)],
    )
