"""Quantises a model a layer at a time. Memory holds one layer, its Hessians and the samples' hidden states."""

import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec, ExpertsSpec, LayerInputSpec
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.files import model_folder
from specdec.checkpoints.matrices import dense
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.towers import canonical_name, text_tensors
from specdec.errors import ConfigError
from specdec.kernels.selection import create_kernels
from specdec.progress import LoggedProgress
from specdec.quantize.calibration import SAMPLE_LENGTH, read_samples, write_samples
from specdec.quantize.grids import Grid, Scheme, by_channel, find_grid
from specdec.quantize.layers import LayerRunner, Product
from specdec.quantize.salience import Hessian, order_by_salience, round_in_turn
from specdec.quantize.steps import Step
from specdec.quantize.widths import Losses, choose_schemes, even_schemes, measure_losses
from specdec.quantize.writer import Writer
from specdec.text.tokenizer import ModelTokenizer

_PROBED_SAMPLES = 2
_CHECKED_ROWS = 128


class Outcome(NamedTuple):
    """Of one product."""

    layer: int
    product: Product
    scheme: Scheme
    error: float  # of its outputs on the calibration text, over their own size


@dataclass(frozen=True)
class Job:
    model: str
    bits: float
    output: Path
    calibration: Path | None
    num_tokens: int
    steps: Collection[Step] = tuple(Step)


def quantize(job: Job, report: Callable[[Outcome], None]) -> None:
    """The output appears only once it is whole."""
    if job.output.exists() and (not job.output.is_dir() or any(job.output.iterdir())):
        raise ConfigError(f"{job.output} exists and is not an empty folder")
    architecture = read_architecture(job.model)
    _check_supported(job.model, architecture)
    output = job.output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
        draft = Path(scratch) / output.name
        draft.mkdir()
        _Quantizer(job, architecture, draft).run(report)
        output.mkdir(exist_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(output / path.name)


def _check_supported(model: str, architecture: Architecture) -> None:
    if architecture.quantization and architecture.is_quantized:
        raise ConfigError(f"{model} is quantised as {architecture.quantization.name} already; start from the original")
    if architecture.blocks(ExpertsSpec):
        raise ConfigError(f"{model} has experts, which cannot be calibrated; `--precision w4a8` rounds them on load")
    shares_keys = any(spec.kv_layer is not None for spec in architecture.blocks(AttentionSpec))
    if shares_keys or architecture.blocks(LayerInputSpec):
        raise ConfigError(f"{model} has shared keys or per-layer embeddings, so its layers cannot run one at a time")


class _Quantizer:
    def __init__(self, job: Job, architecture: Architecture, folder: Path) -> None:
        self._job = job
        self._architecture = architecture
        self._samples = self._find_samples()
        self._checkpoint = open_tensors(job.model, architecture)
        self._source = text_tensors(self._checkpoint, architecture)
        self._stored_names = {canonical_name(name): name for name in self._checkpoint.names()}
        self._kernels = create_kernels()
        self._runner = LayerRunner(self._source, architecture, self._kernels, self._samples.shape[1])
        is_fp16 = dense(self._source.read("model.norm.weight", architecture.hidden_size)).dtype == torch.float16
        self._dtype = torch.float16 if is_fp16 else torch.bfloat16  # of the scales
        self._writer = Writer(folder, self._dtype)

    def run(self, report: Callable[[Outcome], None]) -> None:
        schemes = self._choose_schemes()
        hidden = self._runner.embed(self._samples)
        for index in self._layers("quantising"):
            hessians, hidden = self._observe(index, hidden)
            for product, hessian in hessians.items():
                error = self._quantize(product, schemes[product], hessian.total())
                report(Outcome(index, product, schemes[product], error))

        quantized = {self._stored_names[f"{module}.weight"] for product in schemes for module in product.modules}
        for name in sorted(self._checkpoint.names() - quantized):
            self._writer.add(name, dense(self._checkpoint.read(name, *self._checkpoint.shape(name))))
        self._writer.finish(model_folder(self._job.model), has_tower=self._architecture.vision_family is not None)

    def _find_samples(self) -> Tensor:
        job = self._job
        tokenizer = ModelTokenizer(job.model)
        length = min(SAMPLE_LENGTH, self._architecture.context_length, job.num_tokens)
        if job.calibration:
            return read_samples(job.calibration, tokenizer, job.num_tokens, length)
        return write_samples(job.model, tokenizer, job.num_tokens, length)

    def _layers(self, activity: str) -> LoggedProgress:
        return LoggedProgress(range(len(self._architecture.layers)), desc=activity, unit="layers")

    def _choose_schemes(self) -> dict[Product, Scheme]:
        hidden = self._runner.embed(self._samples[:_PROBED_SAMPLES])
        losses: dict[Product, Losses] = {}
        for index in self._layers("choosing widths"):
            own_losses, hidden = measure_losses(self._runner, self._source, index, hidden)
            losses |= own_losses
        if Step.WIDTHS not in self._job.steps:
            return even_schemes(list(losses), self._job.bits)
        return choose_schemes(losses, self._job.bits)

    def _observe(self, index: int, hidden: Tensor) -> tuple[dict[Product, Hessian], Tensor]:
        hessians: dict[Product, Hessian] = {}

        def watch(product: Product, rows: Tensor) -> None:
            if product not in hessians:
                hessians[product] = Hessian(product.inputs, self._kernels)
            hessians[product].add(rows)

        return hessians, self._runner.run(index, hidden, watch)

    def _quantize(self, product: Product, scheme: Scheme, hessian: Tensor) -> float:
        """Writes its modules, and returns its error."""
        steps = self._job.steps
        weight = product.read(self._source).to(hessian.device)
        if not (weight.isfinite().all() and hessian.isfinite().all()):
            raise ConfigError(f"{self._job.model}: {product.modules[0]} has weights or inputs that are not finite")
        ordering = order_by_salience(weight, hessian) if Step.SALIENCE in steps else None
        importance = ordering.importance if ordering else hessian.diagonal().contiguous()
        grid = find_grid(weight, scheme, self._dtype, importance if Step.CLIPPING in steps else None)
        if ordering:
            codes = round_in_turn(weight, grid, ordering)
        else:
            codes = by_channel(grid, product.inputs).codes(weight).to(torch.int8)

        start = 0
        for module, outputs, _ in product.shapes:
            own = slice(start, start + outputs)
            stored_module = self._stored_names[f"{module}.weight"].removesuffix(".weight")
            self._writer.add_quantized(stored_module, scheme, codes[own], _rows_of(grid, own))
            start = own.stop

        checked = slice(None, None, max(1, len(weight) // _CHECKED_ROWS))
        misses = by_channel(_rows_of(grid, checked), product.inputs).values(codes[checked]) - weight[checked]
        return float((_output_size(misses, hessian) / _output_size(weight[checked], hessian)).nan_to_num())


def _rows_of(grid: Grid, rows: slice) -> Grid:
    return Grid(grid.bits, grid.scales[rows], grid.zero_points[rows])


def _output_size(weight: Tensor, hessian: Tensor) -> Tensor:
    return (weight @ hessian * weight).sum().sqrt()
