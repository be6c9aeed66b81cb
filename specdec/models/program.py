"""A pass as a list of calls on fixed buffers, which the blocks write down once for each row count."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from specdec.checkpoints.reader import Linear
from specdec.kernels.interface import Kernels, Norm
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
    def __init__(self, workspace: Workspace, rows: int, add_up: AddUp | None = None) -> None:
        self.workspace = workspace
        self.kernels = workspace.kernels
        self.rows = rows
        self.hidden = self.buffer("hidden", workspace.architecture.hidden_size)
        self._add_up = add_up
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
        own = replace(linear, bias=None) if self._add_up else linear
        with self.summed_over_ranks(target, linear.bias) as part:
            self.finish(x, own, part)

    @contextmanager
    def summed_over_ranks(self, target: Target, bias: Tensor | None = None) -> Iterator[Target]:
        """Gives the target for this rank's part. The bias and the scale follow the sum, as on a lone rank."""
        if not self._add_up:
            yield target
            return
        part = self.buffer("part", target.out.shape[1])
        yield Target(part)
        self._steps.append(_Step(_Kind.COLLECTIVE, partial(_write_sum, self.kernels, self._add_up, part, bias, target)))

    def multiply(self, x: Tensor, linear: Linear, out: Tensor, **options: Any) -> None:
        """Each of its matrices writes its own columns."""
        start = 0
        for part in linear.apart():
            own = out[:, start : start + part.outputs]
            self.call(self.kernels.linear, x, part.weights[0], own, bias=part.bias, **options)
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


def _write_sum(kernels: Kernels, add_up: AddUp, part: Tensor, bias: Tensor | None, target: Target) -> None:
    total = add_up(part) if bias is None else add_up(part) + bias
    kernels.rescale(total, target.out, scale=target.scale, accumulate=target.accumulate)


def _run_all(steps: list[_Step]) -> None:
    for step in steps:
        step.run()
