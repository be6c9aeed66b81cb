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
from specdec.kernels.interface import Kernels
from specdec.kernels.machine import default_threads
from specdec.kernels.selection import create_kernels
from specdec.models.architecture import Architecture
from specdec.models.checkpoint import Checkpoint, TensorSource
from specdec.models.decoder import Decoder
from specdec.models.description import describe_model
from specdec.models.gang import Gang
from specdec.models.kv_cache import KVCache, bytes_per_slot
from specdec.models.sharded_decoder import ShardedDecoder
from specdec.models.sharding import split, width
from specdec.models.vision.tensors import text_tensors
from specdec.models.weights import Weights, load_weights
from specdec.precision import Precision
from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.runtime.pages import PageAllocator
from specdec.runtime.runner import ModelRunner
from specdec.runtime.transfers import Transfers
from specdec.worker.drafter import Drafter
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
    model = _Model.load(config.verifier, architectures, kernels, gang)
    drafter = config.drafter_at("colocated")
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
        model=config.verifier.model,
        fingerprint=_fingerprint(model),
        max_sequences=config.max_sequences,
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
    [runner] = _runners(config, [model], architectures[config.verifier.model], memory_share)
    return Drafter(runner)


@dataclass
class _Model:
    """One rank's part of a checkpoint."""

    settings: WorkerConfig
    architecture: Architecture
    tensors: TensorSource
    kernels: Kernels
    gang: Gang | None

    @classmethod
    def load(
        cls, settings: WorkerConfig, architectures: Architectures, kernels: Kernels, gang: Gang | None
    ) -> "_Model":
        return cls(settings, architectures[settings.model], Checkpoint(settings.model), kernels, gang)

    def __post_init__(self) -> None:
        self.precision = self.architecture.precision(self.settings.precision)
        self.shards = split(self.architecture, self.gang.size if self.gang else 1)
        self.shard = self.shards[self.gang.rank if self.gang else 0]
        self.cached_shape = replace(
            self.architecture, num_kv_heads=width(self.shard.keys) // self.architecture.head_dim
        )
        self.weights = self.read(self.precision)
        self.vision = self._load_vision() if self.architecture.vision_family else None

    def read(self, precision: Precision) -> Weights:
        logger.info("loading %s in %s on %s", self.settings.model, precision, self.kernels.name)
        tensors = text_tensors(self.tensors, self.architecture)
        return load_weights(tensors, self.architecture, self.kernels, precision, self.shard)

    def decoder(self, config: ModelConfig, weights: Weights, cache: KVCache, context_length: int) -> Decoder:
        build = partial(ShardedDecoder, self.gang, self.shards) if self.gang else Decoder
        sizes = {"max_rows": config.max_rows or self.kernels.default_max_rows, "max_sequences": config.max_sequences}
        return build(self.architecture, weights, self.kernels, cache, context_length=context_length, **sizes)

    def _load_vision(self) -> "Vision":
        # Imported here: transformers' vision code takes seconds, which a text model need not wait.
        from specdec.models.vision.tower import load_tower
        from specdec.runtime.vision import Vision

        with _ONE_TOWER_AT_A_TIME:
            tower = load_tower(self.settings.model, self.tensors, self.kernels, self.precision.for_vocabulary)
        return Vision(tower, self.kernels, self.architecture.hidden_size, self.gang)


def _fingerprint(model: _Model) -> str:
    """Names all that decides a reply's bits, besides the request."""
    description = describe_model(model.settings.model)
    identity = (
        model.tensors.digest(),
        model.architecture,
        description.digest,
        description.input_shape,
        model.precision.value,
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
    shares_weights = model.precision.weight_bits == 4
    weights = model.weights.with_activations(precision) if shares_weights else model.read(precision)
    [runner] = _runners(config, [model], model.architecture, memory_share)
    decoder = model.decoder(config, weights, runner.decoder.cache, runner.context_length)
    return runner, ModelRunner(decoder, runner.pages, runner.transfers, model.architecture.vocab_size)


def _runners(
    config: ModelConfig, models: list[_Model], verifier: Architecture, memory_share: float
) -> list[ModelRunner]:
    """Models that share a device. Their caches are sized from what the weights have left."""
    kernels = models[0].kernels
    gang = models[0].gang
    slot_bytes = sum(bytes_per_slot(model.cached_shape, kernels, model.precision) for model in models)
    affordable = int(kernels.cache_budget() * memory_share) // slot_bytes
    affordable = gang.least(affordable) if gang else affordable

    runners = []
    transfers = Transfers(kernels)
    for model in models:
        window = min(model.architecture.context_length, config.context_length or verifier.context_length)
        tokens = model.settings.cache_tokens or min(affordable, config.max_sequences * window)
        if tokens < 2:
            raise ConfigError(f"{model.settings.model}: the weights leave no memory for a KV cache")
        slots = pages_for(tokens) * PAGE_SIZE
        cache = KVCache(model.cached_shape, kernels, model.precision, slots)
        decoder = model.decoder(config, model.weights, cache, min(window, slots))
        pages = PageAllocator(slots // PAGE_SIZE)
        runners.append(ModelRunner(decoder, pages, transfers, verifier.vocab_size, model.vision))
        logger.info(
            "loaded %s: a context of %d tokens, a cache of %d", model.settings.model, decoder.context_length, slots
        )
    return runners
