"""A pass as a list of calls on fixed buffers, which the blocks write down once for each row count."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from specdec.checkpoints.reader import Linear
from specdec.kernels.interface import Kernels, Norm
from specdec.kernels.leaves import add_in_pairs
from specdec.kernels.low_rank import MAX_RANK, Adaptation
from specdec.models.adapters import Adapters
from specdec.models.workspace import Workspace

Call = Callable[[], object]


class Target(NamedTuple):
    """Where a block's result goes."""

    out: Tensor
    scale: float = 1
    accumulate: bool = False


AddUp = Callable[[Tensor], Tensor]  # from this rank's part to the sum of all


class Block(Protocol):
    def record(self, program: "Program", norm: Norm | None, target: Target) -> None:
        """Writes down the calls that take `norm(program.hidden)` to the target."""


class _Kind(Enum):
    KERNEL = auto()
    COLLECTIVE = auto()
    SCORING = auto()  # runs only in a pass that measures attention


@dataclass(frozen=True)
class _Step:
    kind: _Kind
    run: Call


class Program:
    def __init__(
        self, workspace: Workspace, rows: int, add_up: AddUp | None = None, adapters: Adapters | None = None
    ) -> None:
        """With `adapters`, each row gets the one that the workspace names. A row with none keeps its bits."""
        self.workspace = workspace
        self.kernels = workspace.kernels
        self.rows = rows
        self.hidden = self.buffer("hidden", workspace.architecture.hidden_size)
        self._add_up = add_up
        self._adapters = adapters
        self._steps: list[_Step] = []
        self._stages: list[Call] = []

    def buffer(self, name: str, width: int) -> Tensor:
        """fp32 [rows, width]. All who ask for one name and width share it."""
        return self.workspace.buffer(name, width)[: self.rows]

    def call(self, operator: Callable[..., None], *arguments: Any, **options: Any) -> None:
        self._steps.append(_Step(_Kind.KERNEL, partial(operator, *arguments, **options)))

    def call_when_scoring(self, measure: Call) -> None:
        self._steps.append(_Step(_Kind.SCORING, measure))

    def project(self, linear: Linear, norm: Norm | None, name: str) -> Tensor:
        """From the hidden state into the buffer of this name."""
        out = self.buffer(name, linear.outputs)
        self.multiply(self.hidden, linear, out, norm=norm)
        return out

    def finish(self, x: Tensor, linear: Linear, target: Target) -> None:
        """A block's last product."""
        self.multiply(x, linear, target.out, scale=target.scale, accumulate=target.accumulate)

    def finish_shared(self, x: Tensor, linear: Linear, target: Target) -> None:
        """The same, where each rank has a share of the inputs."""
        if not self._add_up:
            self.finish(x, linear, target)
            return
        add_up = self._add_up
        if adaptation := self._adaptation(linear):
            addend = self.buffer("addend", linear.outputs)
            add_up = partial(_add_up_adapted, self.kernels, add_up, adaptation, self._shrink(x, adaptation), addend)
        with self._summed(add_up, target, linear.bias) as part:
            self.finish(x, Linear(linear.weights, None), part)

    def summed_over_ranks(self, target: Target) -> AbstractContextManager[Target]:
        """Gives the target for this rank's part."""
        return self._summed(self._add_up, target, None) if self._add_up else nullcontext(target)

    def multiply(self, x: Tensor, linear: Linear, out: Tensor, **options: Any) -> None:
        """Each of its matrices writes its own columns."""
        start = 0
        for part in linear.apart():
            addend = None
            if adaptation := self._adaptation(part, gated=options.get("gated", False)):
                addend = self.buffer("addend", part.outputs)
                self.call(self.kernels.expand, self._shrink(x, adaptation, options.get("norm")), adaptation, addend)
            own = out[:, start : start + part.outputs]
            self.call(self.kernels.linear, x, part.weights[0], own, addend=addend, bias=part.bias, **options)
            start += part.outputs

    def rescale(self, x: Tensor, target: Target, norm: Norm | None = None) -> None:
        self.call(self.kernels.rescale, x, target.out, norm=norm, scale=target.scale, accumulate=target.accumulate)

    def compile(self, *, captures: bool, with_collectives: bool = False) -> None:
        """Capturing may run the kernels, so the buffers must hold a valid batch."""
        usual_steps = [step for step in self._steps if step.kind is not _Kind.SCORING]
        for is_capturable, steps in groupby(
            usual_steps, key=lambda step: with_collectives or step.kind is _Kind.KERNEL
        ):
            stage = partial(_run_all, list(steps))
            self._stages.append(self.kernels.capture(stage) if captures and is_capturable else stage)

    def run(self) -> None:
        for stage in self._stages:
            stage()

    def run_and_score(self) -> None:
        """Runs uncaptured, since each layer's queries must be read before the next layer overwrites them."""
        _run_all(self._steps)

    @contextmanager
    def _summed(self, add_up: AddUp, target: Target, bias: Tensor | None) -> Iterator[Target]:
        """The bias and the scale follow the sum, as on a lone rank."""
        part = self.buffer("part", target.out.shape[1])
        yield Target(part)
        self._steps.append(_Step(_Kind.COLLECTIVE, partial(_write_sum, self.kernels, add_up, part, bias, target)))

    def _adaptation(self, linear: Linear, *, gated: bool = False) -> Adaptation | None:
        if self._adapters is None or not linear.pieces[0]:
            return None
        return self._adapters.adaptation(linear, self.workspace.adapter_slots[: self.rows], gated=gated)

    def _shrink(self, x: Tensor, adaptation: Adaptation, norm: Norm | None = None) -> Tensor:
        normalized = self.buffer("normalized", x.shape[1]) if norm else x
        if norm:
            self.rescale(x, Target(normalized), norm)
        shape = len(adaptation.leaves) - 1, len(adaptation.projections), MAX_RANK
        reduced = self.buffer("reduced", math.prod(shape)).unflatten(1, shape)
        self.call(self.kernels.shrink, normalized, adaptation, reduced)
        return reduced


def _add_up_adapted(
    kernels: Kernels, add_up: AddUp, adaptation: Adaptation, reduced: Tensor, addend: Tensor, part: Tensor
) -> Tensor:
    """The adapters' sums are shared too. They travel with the product's, and then every rank expands them."""
    joined = add_up(torch.cat([part, add_in_pairs(reduced.unbind(1)).flatten(1)], 1))
    total, reduced = joined.tensor_split([part.shape[1]], 1)
    kernels.expand(reduced[:, None, None].contiguous(), adaptation, addend)
    return total + addend


def _write_sum(kernels: Kernels, add_up: AddUp, part: Tensor, bias: Tensor | None, target: Target) -> None:
    total = add_up(part) if bias is None else add_up(part) + bias
    kernels.rescale(total, target.out, scale=target.scale, accumulate=target.accumulate)


def _run_all(steps: list[_Step]) -> None:
    for step in steps:
        step.run()
