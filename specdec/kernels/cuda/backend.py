"""Binds the Triton kernels to the current GPU, or under Triton's interpreter to CPU tensors."""

import gc
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import triton
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.cuda import packing, sampling
from specdec.kernels.cuda.attention import attend
from specdec.kernels.cuda.linear import linear
from specdec.kernels.cuda.numerics import INTERPRETED
from specdec.kernels.cuda.rotation import rotate_and_cache
from specdec.kernels.cuda.tiling import RESIDENT_PROGRAMS
from specdec.kernels.interface import AttentionBatch, Draw, Kernels, Matrix, Norm
from specdec.kernels.quantization import Coded
from specdec.precision import Precision

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_CACHE_SHARE = 0.9
_WORKSPACE_BYTES = 2 << 30  # for activations, logits, partial sums and graphs


class TritonKernels(Kernels):
    """Everything runs on the current stream, in order: calls must not overlap on several."""

    is_asynchronous = True
    default_max_rows = 2048

    def __init__(self, *, graphs: bool = True) -> None:
        if INTERPRETED:
            self.device, self.name, self._programs = torch.device("cpu"), "Triton interpreter", 2
        else:
            self.device = torch.device("cuda", torch.cuda.current_device())
            gpu = torch.cuda.get_device_properties(self.device)
            if gpu.major < 8:
                raise ConfigError(f"the {gpu.name} has no bf16 tensor cores; set the device to cpu")
            self.name, self._programs = gpu.name, 2 * gpu.multi_processor_count
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self.build = f"triton {triton.__version__} torch {torch.__version__} {hashlib.sha256(sources).hexdigest()}"
        self._uses_graphs = graphs
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._arrivals = torch.zeros(RESIDENT_PROGRAMS, dtype=torch.int32, device=self.device)

    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, precision: Precision) -> Matrix:
        return packing.pack(blocks, outputs, inputs, precision, self.device)

    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        packing.embed(token_ids, table, out)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        accumulate: bool = False,
    ) -> None:
        linear(x, weight, out, self._arrivals, norm=norm, bias=bias, gated=gated, accumulate=accumulate)

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: AttentionBatch,
        rotation: Tensor,
        out: Tensor,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        queries = rotate_and_cache(qkv, cache, batch, rotation, query_norm, key_norm)
        attend(queries, cache, batch, out, self._programs)

    def rank(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> tuple[Tensor, Tensor]:
        return sampling.rank(logits, self.upload(sampling.encode_draws(draws, logits.shape[1])), count)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return sampling.log_sum_exp(logits)

    def cache_width(self, head_dim: int) -> int:
        return max(triton.next_power_of_2(head_dim), 16)

    def cache_budget(self) -> int:
        if self.device.type != "cuda":
            return super().cache_budget()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return max(int(free * _CACHE_SHARE) - _WORKSPACE_BYTES, free // 4)

    def upload(self, array: np.ndarray) -> Tensor:
        host = torch.from_numpy(array)
        if self.device.type != "cuda":
            return host.to(self.device)
        # PyTorch hands the pinned block out again only once the copy has run.
        return host.pin_memory().to(self.device, non_blocking=True)

    def padded_rows(self, rows: int) -> int:
        return next((bucket for bucket in _ROW_BUCKETS if bucket >= rows), rows) if self._uses_graphs else rows

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        if not self._uses_graphs or self.device.type != "cuda":
            return run
        run()  # compiles and loads the kernels, which a capture forbids
        # No workspace outlives a pass, so graphs can share memory. A pool lasts as long as one of its graphs.
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        with _collector_paused(), torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            run()
        self._first_graph = self._first_graph or graph
        return graph.replay


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting a dropped model would destroy its graphs, which breaks a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
