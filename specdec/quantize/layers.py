"""Runs a model one layer at a time on the serving kernels, and watches what enters each product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.matrices import Storage, dense
from specdec.checkpoints.reader import Channels, Linear, Projection, Reader
from specdec.checkpoints.tensors import TensorSource
from specdec.kernels.interface import Kernels, Norm
from specdec.models.cache_layout import CacheLayout
from specdec.models.kv_cache import KVCache
from specdec.models.layer import Layer
from specdec.models.program import Program
from specdec.models.segments import Segment, load_segments
from specdec.models.workspace import Workspace
from specdec.parallel.sharding import WHOLE
from specdec.precision import Precision


@dataclass(frozen=True)
class Product:
    """Matrices that take the same input. Servers fuse them, so they share one scheme."""

    shapes: tuple[tuple[str, int, int], ...]  # each one's module, outputs and inputs

    @property
    def modules(self) -> list[str]:
        return [module for module, _, _ in self.shapes]

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs, _ in self.shapes)

    @property
    def inputs(self) -> int:
        return self.shapes[0][2]

    def read(self, source: TensorSource) -> Tensor:
        """Stacked, in fp32."""
        return torch.cat([dense(source.read(f"{module}.weight", *shape)).float() for module, *shape in self.shapes])


Watcher = Callable[[Product, Tensor], None]  # gets the rows that enter a product, after its norm


class LayerRunner:
    def __init__(self, source: TensorSource, architecture: Architecture, kernels: Kernels, length: int) -> None:
        self._source = source
        self._architecture = architecture
        self._kernels = kernels
        layout = CacheLayout.of(architecture, WHOLE, Precision.BF16)
        cache = KVCache(layout, layout.sizes(length, 1, length), kernels)
        self._workspace = Workspace(architecture, kernels, cache, length, 1, length)
        load_segments(self._workspace, [Segment(np.arange(length, dtype=np.int32), range(length))], length)

    def embed(self, samples: Tensor) -> Tensor:
        """[samples, tokens, hidden]."""
        architecture = self._architecture
        table = dense(self._source.read("model.embed_tokens.weight", architecture.vocab_size, architecture.hidden_size))
        return table[samples].to(self._kernels.device, torch.float32) * architecture.embedding_scale

    def run(self, index: int, hidden: Tensor, watch: Watcher | None = None, rounded: Product | None = None) -> Tensor:
        """The layer's output. It runs in bf16, except that the `rounded` product has 4 bits."""
        model = self._source, self._architecture, self._kernels
        reader = _ProductReader(*model, Precision.BF16, Storage(), WHOLE, set(), {}, rounded=rounded)
        layer = Layer.load(self._architecture.layers[index], reader.for_layer(index))
        program = _WatchedProgram(self._workspace, hidden.shape[1], reader.products, watch)
        layer.record(program)
        program.compile(captures=False)
        outputs = torch.empty_like(hidden)
        for sample, output in zip(hidden, outputs, strict=True):
            program.hidden.copy_(sample)
            program.run()
            output.copy_(program.hidden)
        return outputs


@dataclass(frozen=True)
class _ProductReader(Reader):
    rounded: Product | None = None
    products: list[tuple[Product, Linear]] = field(default_factory=list)

    def linear(self, projections: Sequence[Projection], inputs: Channels, *, gated: bool = False) -> Linear:
        shapes = {self.prefix + module: (rows.total, inputs.total) for module, rows in projections}
        is_rounded = self.rounded and shapes.keys() & self.rounded.modules
        reader = replace(self, precision=Precision.W4A8) if is_rounded else self
        linear = Reader.linear(reader, projections, inputs, gated=gated)
        # Where two products take rows of one module, the first has all of it.
        if not any(shapes.keys() & product.modules for product, _ in self.products):
            self.products.append((Product(tuple((module, *shape) for module, shape in shapes.items())), linear))
        return linear


class _WatchedProgram(Program):
    def __init__(
        self, workspace: Workspace, rows: int, products: list[tuple[Product, Linear]], watch: Watcher | None
    ) -> None:
        super().__init__(workspace, rows)
        self._products = {id(linear): product for product, linear in products}
        self._watch = watch

    def multiply(self, x: Tensor, linear: Linear, out: Tensor, **options: Any) -> None:
        if self._watch and id(linear) in self._products:
            # No method of its own: that cycle would keep the layer in memory until a garbage collection.
            self.call(_show, self.kernels, partial(self._watch, self._products[id(linear)]), x, options.get("norm"))
        super().multiply(x, linear, out, **options)


def _show(kernels: Kernels, watch: Callable[[Tensor], None], x: Tensor, norm: Norm | None) -> None:
    normalized = torch.empty_like(x)
    kernels.rescale(x, normalized, norm=norm)
    watch(normalized)
