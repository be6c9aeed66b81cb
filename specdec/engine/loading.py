"""Builds workers from a model's config."""

import hashlib
import logging
from dataclasses import dataclass

from specdec import __version__
from specdec.config import ModelConfig, WorkerConfig
from specdec.engine.drafter import Drafter
from specdec.engine.messages import PAGE_SIZE, pages_for
from specdec.engine.pages import PageAllocator
from specdec.engine.runner import ModelRunner
from specdec.engine.transfers import Transfers
from specdec.engine.verifier import Verifier
from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels
from specdec.kernels.selection import create_kernels
from specdec.models.architecture import Architecture, read_architecture
from specdec.models.checkpoint import Checkpoint, TensorSource
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache, bytes_per_slot
from specdec.models.weights import Weights, load_weights
from specdec.plan import precision_of
from specdec.precision import Precision

logger = logging.getLogger("specdec")


@dataclass(frozen=True)
class ModelSource:
    architecture: Architecture
    tensors: TensorSource
    settings: WorkerConfig

    @classmethod
    def open(cls, settings: WorkerConfig) -> "ModelSource":
        return cls(read_architecture(settings.model), Checkpoint(settings.model), settings)

    @property
    def precision(self) -> Precision:
        return precision_of(self.settings, self.architecture)


def load_verifier(config: ModelConfig, memory_share: float = 1) -> Verifier:
    """`memory_share` is this worker's part of the device's default budget for KV caches."""
    sources = [ModelSource.open(config.verifier)]
    if (drafter := config.drafter_at("colocated")) and not drafter.is_self:
        sources.append(ModelSource.open(drafter))
    return build_verifier(config, sources, _kernels(config.verifier), memory_share)


def build_verifier(
    config: ModelConfig, sources: list[ModelSource], kernels: Kernels, memory_share: float = 1
) -> Verifier:
    """`sources` holds the verifier's, then a colocated drafter's if that is another model."""
    verifier, weights = sources[0], [_load_weights(source, source.precision, kernels) for source in sources]
    own_drafter = None
    if config.drafter and config.drafter.is_self:
        precision, shares_weights = config.drafter.precision, verifier.precision.weight_bits == 4
        own_drafter = (
            weights[0].with_activations(precision) if shares_weights else _load_weights(verifier, precision, kernels)
        )
    runner, *drafters = _runners(config, sources, weights, verifier.architecture, kernels, memory_share)
    if own_drafter:
        decoder = runner.decoder.with_weights(own_drafter)
        drafters = [ModelRunner(decoder, runner.pages, runner.transfers, verifier.architecture.vocab_size)]

    identity = (verifier.tensors.digest(), verifier.architecture, verifier.precision.value)
    digest = hashlib.sha256(repr((*identity, kernels.name, kernels.build, __version__)).encode()).hexdigest()
    return Verifier(
        runner,
        fingerprint=f"fp_{digest[:16]}",
        max_sequences=config.max_sequences,
        colocated_drafter=drafters[0] if drafters else None,
    )


def load_drafter(config: ModelConfig, memory_share: float = 1) -> Drafter:
    assert config.drafter
    source, kernels = ModelSource.open(config.drafter), _kernels(config.drafter)
    weights, verifier = _load_weights(source, source.precision, kernels), read_architecture(config.verifier.model)
    return Drafter(_runners(config, [source], [weights], verifier, kernels, memory_share)[0])


def _kernels(settings: WorkerConfig) -> Kernels:
    return create_kernels(settings.device, settings.threads, settings.instruction_set)


def _load_weights(source: ModelSource, precision: Precision, kernels: Kernels) -> Weights:
    logger.info("loading %s in %s on %s", source.tensors.name, precision, kernels.name)
    return load_weights(source.tensors, source.architecture, kernels, precision)


def _runners(
    config: ModelConfig,
    sources: list[ModelSource],
    all_weights: list[Weights],
    verifier: Architecture,
    kernels: Kernels,
    memory_share: float,
) -> list[ModelRunner]:
    """Models that share a device. Their caches are sized from what the weights have left."""
    slot_bytes = sum(bytes_per_slot(source.architecture, kernels, source.precision) for source in sources)
    affordable = int(kernels.cache_budget() * memory_share) // slot_bytes

    runners, transfers = [], Transfers(kernels)
    for source, weights in zip(sources, all_weights, strict=True):
        window = min(source.architecture.context_length, config.context_length or verifier.context_length)
        tokens = source.settings.cache_tokens or min(affordable, config.max_sequences * window)
        if tokens < 2:
            raise ConfigError(f"{source.tensors.name}: the weights leave no memory for a KV cache")
        slots = pages_for(tokens) * PAGE_SIZE
        decoder = Decoder(
            source.architecture,
            weights,
            kernels,
            KVCache(source.architecture, kernels, source.precision, slots),
            max_rows=config.max_rows or kernels.default_max_rows,
            max_sequences=config.max_sequences,
            context_length=min(window, slots),
        )
        runners.append(ModelRunner(decoder, PageAllocator(slots // PAGE_SIZE), transfers, verifier.vocab_size))
        logger.info(
            "loaded %s: a context of %d tokens, a cache of %d", source.tensors.name, decoder.context_length, slots
        )
    return runners
