"""Builds workers from a model's config. Every rank of a gang builds the same one; rank 0 then drives it."""

import hashlib
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import torch

from specdec import __version__
from specdec.config import ModelConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels, Matrix
from specdec.kernels.machine import default_threads
from specdec.kernels.selection import create_kernels
from specdec.models.architecture import Architecture, Sharing
from specdec.models.cache_layout import CacheLayout
from specdec.models.checkpoint import TensorSource
from specdec.models.decoder import Decoder
from specdec.models.description import describe_model
from specdec.models.gang import Gang
from specdec.models.kv_cache import KVCache
from specdec.models.sharded_decoder import ShardedDecoder
from specdec.models.sharding import WHOLE, Shard
from specdec.models.sources import open_tensors
from specdec.models.vision.tensors import text_tensors
from specdec.models.weights import Weights, load_weights
from specdec.precision import Precision
from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.pages import PageAllocator
from specdec.runtime.runner import ModelRunner
from specdec.runtime.transfers import Transfers
from specdec.runtime.windows import WindowPages
from specdec.worker.cache_sizes import CacheDemand, affordable_sequences, affordable_tokens
from specdec.worker.drafter import Drafter
from specdec.worker.rehearsal import rehearse
from specdec.worker.verifier import Verifier

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

logger = logging.getLogger("specdec")

# By checkpoint. They are read once, since a text model's rank would spend longer importing transformers than loading.
Architectures = Mapping[str, Architecture]

# Ranks may be threads, and transformers changes global settings while it builds a model.
_ONE_TOWER_AT_A_TIME = threading.Lock()


def worker_kernels(settings: WorkerConfig) -> Kernels:
    """Unless they span nodes, a gang's ranks divide the cores."""
    sharing = 1 if settings.spans_nodes else settings.tensor_parallel
    threads = settings.threads or max(1, default_threads() // sharing)
    return create_kernels(settings.device, threads, settings.instruction_set)


def load_verifier(
    config: ModelConfig,
    architectures: Architectures,
    memory_share: float = 1,
    kernels: Kernels | None = None,
    gang: Gang | None = None,
) -> Verifier:
    """`memory_share` is this rank's part of the device's default budget for KV caches."""
    kernels = kernels or worker_kernels(config.verifier)
    drafter = config.drafter_at("colocated")
    self_precision = drafter.precision if drafter and drafter.is_self else None
    model = _Model.load(config.verifier, architectures, kernels, gang, self_precision)
    is_leader = not gang or gang.rank == 0
    if drafter and drafter.is_self:
        runner, draft_runner = _self_drafting_runners(config, model, drafter.precision, memory_share)
    elif drafter and (drafter.tensor_parallel > 1 or is_leader):
        draft_model = _Model.load(drafter, architectures, kernels, gang if drafter.tensor_parallel > 1 else None)
        runner, draft_runner = _runners(config, [model, draft_model], model.architecture, memory_share)
    else:
        [runner] = _runners(config, [model], model.architecture, memory_share)
        draft_runner = None
    return Verifier(
        runner,
        model=config.verifier.checkpoint,
        fingerprint=_fingerprint(model, config),
        colocated_drafter=draft_runner,
    )


def load_drafter(
    config: ModelConfig,
    architectures: Architectures,
    memory_share: float = 1,
    kernels: Kernels | None = None,
    gang: Gang | None = None,
) -> Drafter:
    assert config.drafter
    model = _Model.load(config.drafter, architectures, kernels or worker_kernels(config.drafter), gang)
    [runner] = _runners(config, [model], architectures[config.verifier.checkpoint], memory_share)
    return Drafter(runner)


@dataclass
class _Model:
    """One rank's part of a checkpoint."""

    settings: WorkerConfig
    architecture: Architecture
    tensors: TensorSource
    kernels: Kernels
    gang: Gang | None
    sharing: Sharing | None  # with its self-drafter

    @classmethod
    def load(
        cls,
        settings: WorkerConfig,
        architectures: Architectures,
        kernels: Kernels,
        gang: Gang | None,
        self_drafter: Precision | None = None,
    ) -> "_Model":
        architecture = architectures[settings.checkpoint]
        sharing = architecture.sharing(settings.precision, self_drafter) if self_drafter else None
        tensors = open_tensors(settings.checkpoint, architecture, settings.adapter)
        return cls(settings, architecture, tensors, kernels, gang, sharing)

    def __post_init__(self) -> None:
        self.precision = self.architecture.precision(self.settings.precision)
        self.tower_precision = self.settings.precision_of_tower(self.precision)
        self.shard = Shard(self.gang.rank, self.gang.size) if self.gang else WHOLE
        self._fixed_matrices: dict[str, Matrix] = {}
        self.weights = self._read(self.architecture, self.precision)
        self.vision = self._load_vision() if self.architecture.vision_family else None

    def drafting_weights(self, precision: Precision) -> Weights:
        if self.sharing is not Sharing.OWN_COPY:
            return self.weights.for_drafting(precision)
        # As if the checkpoint were dense, so that quantised matrices are rounded anew too.
        return self._read(replace(self.architecture, quantization=None), precision)

    def max_rows(self, config: ModelConfig) -> int:
        return config.max_rows or self.kernels.default_max_rows

    def cache_demand(self, config: ModelConfig, verifier: Architecture) -> CacheDemand:
        layout = CacheLayout.of(self.architecture, self.shard, self.precision)
        context_length = min(self.architecture.context_length, config.context_length or verifier.context_length)
        max_rows = self.max_rows(config) + self.architecture.max_image_tokens
        return CacheDemand(layout, max_rows, context_length, self.kernels.cache_width)

    def decoder(
        self, config: ModelConfig, weights: Weights, cache: KVCache, context_length: int, max_sequences: int
    ) -> Decoder:
        build = partial(ShardedDecoder, self.gang) if self.gang else Decoder
        sizes = {"max_rows": self.max_rows(config), "max_sequences": max_sequences}
        return build(self.architecture, weights, self.kernels, cache, context_length=context_length, **sizes)

    def _read(self, architecture: Architecture, precision: Precision) -> Weights:
        logger.info(
            "loading %s in %s on %s", self.settings.checkpoint, architecture.label(precision), self.kernels.name
        )
        return load_weights(
            text_tensors(self.tensors, architecture),
            architecture,
            self.kernels,
            precision,
            self.shard,
            self._fixed_matrices,
            splits_bytes=self.sharing is Sharing.HIGH_NIBBLES,
        )

    def _load_vision(self) -> "Vision":
        # Imported here: transformers' vision code takes seconds, which a text model need not wait.
        from specdec.models.vision.tower import load_tower
        from specdec.runtime.vision import Vision

        with _ONE_TOWER_AT_A_TIME:
            tower = load_tower(self.settings.checkpoint, self.tensors, self.kernels, self.tower_precision)
        return Vision(tower, self.kernels, self.architecture.visual_width, self.gang)


def _fingerprint(model: _Model, config: ModelConfig) -> str:
    """Names all that decides a reply's bits, besides the request."""
    description = describe_model(model.settings.checkpoint)
    identity = (
        model.tensors.digest(),
        model.architecture,
        description.digest,
        description.input_shape,
        config.template_date,
        config.chat_template,
        sorted(config.chat_template_kwargs.items()),
        model.precision.value,
        model.tower_precision.value,
        model.settings.tensor_parallel,
        model.kernels.name,
        model.kernels.build,
        # Their code runs the penalties, the quantiser, much of a vision tower, and the grammars.
        str(torch.__version__),
        version("transformers"),
        version("llguidance"),
        __version__,
    )
    return f"fp_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def _self_drafting_runners(
    config: ModelConfig, model: _Model, precision: Precision, memory_share: float
) -> tuple[ModelRunner, ModelRunner | None]:
    """The verifier's, and a drafter's on the same cache."""
    weights = model.drafting_weights(precision)
    [runner] = _runners(config, [model], model.architecture, memory_share)
    decoder = model.decoder(config, weights, runner.decoder.cache, runner.context_length, runner.decoder.max_sequences)
    return runner, ModelRunner(decoder, runner.pages, runner.transfers, model.architecture.vocab_size)


def _runners(
    config: ModelConfig, models: list[_Model], verifier: Architecture, memory_share: float
) -> list[ModelRunner]:
    """Models that share a device. Their caches are sized from what the weights have left."""
    kernels = models[0].kernels
    gang = models[0].gang
    demands = [model.cache_demand(config, verifier) for model in models]

    def rehearse_all() -> None:
        decoders = []  # whose buffers add up
        for model, demand in zip(models, demands, strict=True):
            run = partial(rehearse, model.architecture, model.weights, kernels, demand.layout, model.max_rows(config))
            if not model.settings.cache_tokens:
                decoders.append(run(model.vision))
            if not model.settings.cache_tokens and model.sharing:
                decoders.append(run(None))  # its self-drafter's

    budget = int(kernels.cache_budget(rehearse_all) * memory_share)
    num_sequences = affordable_sequences(demands, budget, config.max_sequences)
    num_sequences = gang.least(num_sequences) if gang else num_sequences
    affordable = affordable_tokens(demands, budget, num_sequences)
    affordable = gang.least(affordable) if gang else affordable

    runners = []
    transfers = Transfers(kernels)
    for model, demand in zip(models, demands, strict=True):
        name = model.settings.checkpoint
        tokens = model.settings.cache_tokens or min(affordable, num_sequences * demand.context_length)
        if tokens < 2:
            raise ConfigError(f"{name}: the weights leave no memory for a KV cache")
        sizes = demand.layout.sizes(tokens, num_sequences, demand.max_rows)
        cache = KVCache(demand.layout, sizes, kernels)
        decoder = model.decoder(config, model.weights, cache, min(demand.context_length, sizes.slots), num_sequences)
        window = demand.layout.window
        windows = WindowPages(sizes.window_slots // PAGE_SIZE, window) if window else None
        pages = PageAllocator(sizes.slots // PAGE_SIZE, windows, sizes.states)
        runners.append(ModelRunner(decoder, pages, transfers, verifier.vocab_size, model.vision))
        summary = "loaded %s: a context of %d tokens, a cache of %d, %d sequences at once"
        logger.info(summary, name, decoder.context_length, sizes.slots, num_sequences)
    return runners
