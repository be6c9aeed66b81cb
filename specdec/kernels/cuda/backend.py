"""Binds the Triton kernels to the current GPU, or under Triton's interpreter to CPU tensors."""

import gc
import hashlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import torch
import triton
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.activation import SILU, Activation
from specdec.kernels.coded import Coded
from specdec.kernels.cuda import decoding, elementwise, low_rank, packing, sampling, trials
from specdec.kernels.cuda.attention import attend
from specdec.kernels.cuda.delta_rule import run_delta_rule
from specdec.kernels.cuda.experts import run_experts
from specdec.kernels.cuda.graphs import GraphPool
from specdec.kernels.cuda.linear import COUNTERS, Epilogue, linear
from specdec.kernels.cuda.numerics import INTERPRETED
from specdec.kernels.cuda.nvrtc import SOURCES, RoundOperators
from specdec.kernels.cuda.rotation import SCALE_BYTES
from specdec.kernels.formats import FP8, FP8_BY_FP8, WeightFormat
from specdec.kernels.interface import AttentionBatch, DeltaRule, Experts, Heads, Kernels, Matrix, Norm, StateBatch
from specdec.kernels.low_rank import Adaptation
from specdec.kernels.waiting import Download, GpuDownload, GpuStopwatch, Stopwatch

_USABLE_SHARE = 0.9  # the rest is for graphs, remembered embeddings and the allocator's waste
_INTERPRETING = threading.Lock()

P = ParamSpec("P")
T = TypeVar("T")


def _in_turn(operator: Callable[P, T]) -> Callable[P, T]:
    """The interpreter keeps its state in globals, so there the threads of a process take turns."""

    @wraps(operator)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _INTERPRETING:
            return operator(*args, **kwargs)

    return locked if INTERPRETED else operator


class TritonKernels(Kernels):
    """Call it with the GPU current that was when it was made, and on one stream at a time."""

    is_asynchronous = True
    default_max_rows = 2048
    scale_bytes = SCALE_BYTES.value
    _capability = (9, 0)  # which the interpreter stands in for

    def __init__(self, *, graphs: bool = True) -> None:
        if INTERPRETED:
            self.device, self.name, self._programs = torch.device("cpu"), "Triton interpreter", 2
        else:
            self.device = torch.device("cuda", torch.cuda.current_device())
            gpu = torch.cuda.get_device_properties(self.device)
            if gpu.major < 8:
                raise ConfigError(f"the {gpu.name} has no bf16 tensor cores; set the device to cpu")
            self.name, self._programs = gpu.name, 2 * gpu.multi_processor_count
            self._capability = gpu.major, gpu.minor
        sources = b"".join(path.read_bytes() for path in [*sorted(Path(__file__).parent.glob("*.py")), *SOURCES])
        self.build = f"triton {triton.__version__} torch {torch.__version__} {hashlib.sha256(sources).hexdigest()}"
        self._pads_rows = graphs
        self._operators = None if INTERPRETED else RoundOperators(self.device)
        self._graphs = GraphPool() if graphs and not INTERPRETED else None
        self.captures_at_start = self._graphs is not None
        self._counters = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)

    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, weight_format: WeightFormat) -> Matrix:
        matrix = packing.pack(blocks, outputs, inputs, weight_format, self.device)
        return replace(matrix, format=FP8_BY_FP8) if weight_format == FP8 and self._capability >= (8, 9) else matrix

    def tune(self, matrices: Iterable[Matrix]) -> None:
        if self._graphs:  # without them, the host's time would hide the GPU's
            if self._capability >= (9, 0):
                trials.try_dependent_launch(self)
            trials.tune_tiles(self, matrices, has_tma=self._capability >= (9, 0))

    @_in_turn
    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        decoding.embed(token_ids, table, out)

    @_in_turn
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
        linear(x, weight, out, self._counters, norm, Epilogue(bias, gated, activation, scale, accumulate, addend))

    @_in_turn
    def shrink(self, x: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        low_rank.shrink(x, adaptation, out)

    @_in_turn
    def expand(self, reduced: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        low_rank.expand(reduced, adaptation, out)

    @_in_turn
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
        run_experts(x, router_logits, experts, out, norm, scale, accumulate)

    @_in_turn
    def rescale(
        self, x: Tensor, out: Tensor, *, norm: Norm | None = None, scale: float = 1, accumulate: bool = False
    ) -> None:
        elementwise.rescale(x, out, norm, scale, accumulate)

    @_in_turn
    def gate(self, gates: Tensor, values: Tensor, activation: Activation | None) -> None:
        elementwise.gate(gates, values, activation)

    @_in_turn
    def soft_cap(self, x: Tensor, cap: float) -> None:
        elementwise.soft_cap(x, cap)

    @_in_turn
    def attention(
        self, qkv: Tensor, cache: Tensor, batch: AttentionBatch, rotation: Tensor | None, out: Tensor, heads: Heads
    ) -> None:
        may_be_high = trials.HIGH_TILES.get((self.device, cache.dtype, heads.size), True)
        attend(qkv, cache, batch, rotation, out, heads, self._programs, may_be_high)

    @_in_turn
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
        run_delta_rule(x, cache, states, batch, state_batch, rule, out)

    @_in_turn
    def top_tokens(self, logits: Tensor, draws: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        return sampling.top_tokens(logits, draws.view(torch.int32), count)

    @_in_turn
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return sampling.log_sum_exp(logits)

    def padded_size(self, head_dim: int) -> int:
        return max(triton.next_power_of_2(head_dim), 16)

    def new_cache(self, layers: int, kv_heads: int, slots: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cuda" and dtype != torch.float32:
            trials.try_high_tile(self, head_dim, dtype)
        return super().new_cache(layers, kv_heads, slots, head_dim, dtype)

    def leaf_unit(self, weight_format: WeightFormat) -> int:
        return packing.step_channels(weight_format)

    def cache_budget(self, warm_up: Callable[[], None]) -> int:
        if self.device.type != "cuda":
            return super().cache_budget(warm_up)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            warm_up()
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                "the weights leave too little of the GPU for the largest pass and picture; "
                "lower max_rows or the precision, or raise tensor_parallel"
            ) from error
        gc.collect()
        torch.cuda.empty_cache()
        working_bytes = torch.cuda.max_memory_reserved(self.device) - torch.cuda.memory_reserved(self.device)
        free, _ = torch.cuda.mem_get_info(self.device)
        return max(0, int(_USABLE_SHARE * (free - working_bytes)))

    def upload(self, array: np.ndarray) -> Tensor:
        host = torch.from_numpy(array)
        if self.device.type != "cuda":
            return host.to(self.device)
        # PyTorch hands the pinned block out again only once the copy has run.
        return host.pin_memory().to(self.device, non_blocking=True)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        host = torch.from_numpy(array)
        target.copy_(host.pin_memory() if self.device.type == "cuda" else host, non_blocking=True)

    def download(self, tensor: Tensor) -> Download:
        return GpuDownload(tensor) if self.device.type == "cuda" else super().download(tensor)

    def launch(self, name: str, items: int, *arguments: int, lanes: int = 1) -> None:
        if self._operators:
            self._operators.launch(name, items, lanes, arguments)
        else:
            super().launch(name, items, *arguments, lanes=lanes)

    def start_stopwatch(self) -> Stopwatch:
        return GpuStopwatch() if self.device.type == "cuda" else Stopwatch()

    def padded_rows(self, rows: int) -> int:
        """Powers of two up to 32. Each doubling then has two sizes, and from 256 on four."""
        step = 1 << max(0, (rows - 1).bit_length() - (1 if rows <= 32 else 2 if rows <= 256 else 3))
        return -(-rows // step) * step if self._pads_rows else rows

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.capture(run) if self._graphs else run

    def graph(self, run: Callable[[], None]) -> Callable[[], None] | None:
        return self._graphs.capture(run) if self._graphs else super().graph(run)
