"""Builds workers from a model's config."""

import hashlib
import logging
import time
from dataclasses import dataclass

from specdec import __version__
from specdec.config import ModelConfig, WorkerConfig
from specdec.engine.drafter import Drafter
from specdec.engine.messages import PAGE_SIZE, pages_for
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
from specdec.models.weights import load_weights

logger = logging.getLogger("specdec")


@dataclass(frozen=True)
class ModelSource:
    architecture: Architecture
    tensors: TensorSource
    settings: WorkerConfig

    @classmethod
    def open(cls, settings: WorkerConfig) -> "ModelSource":
        return cls(read_architecture(settings.model), Checkpoint(settings.model), settings)


def load_verifier(config: ModelConfig, memory_share: float = 1) -> Verifier:
    """`memory_share` is this worker's part of the device's default budget for KV caches."""
    drafter = config.drafter_at("colocated")
    sources = [ModelSource.open(settings) for settings in (config.verifier, drafter) if settings]
    return build_verifier(config, sources, _kernels(config.verifier), memory_share)


def build_verifier(
    config: ModelConfig, sources: list[ModelSource], kernels: Kernels, memory_share: float = 1
) -> Verifier:
    """`sources` holds the verifier's, then a colocated drafter's if there is one."""
    verifier = sources[0]
    runner, *drafters = _load_runners(config, sources, verifier.architecture, kernels, memory_share)
    identity = (verifier.tensors.digest(), verifier.architecture, verifier.settings.precision.value)
    digest = hashlib.sha256(repr((*identity, kernels.name, kernels.build, __version__)).encode()).hexdigest()
    return Verifier(
        runner,
        fingerprint=f"fp_{digest[:16]}",
        max_sequences=config.max_sequences,
        speculates=config.drafter is not None,
        colocated_drafter=drafters[0] if drafters else None,
    )


def load_drafter(config: ModelConfig, memory_share: float = 1) -> Drafter:
    assert config.drafter
    source, verifier = ModelSource.open(config.drafter), read_architecture(config.verifier.model)
    return Drafter(_load_runners(config, [source], verifier, _kernels(config.drafter), memory_share)[0])


def _kernels(settings: WorkerConfig) -> Kernels:
    return create_kernels(settings.device, settings.threads, settings.instruction_set)


def _load_runners(
    config: ModelConfig, sources: list[ModelSource], verifier: Architecture, kernels: Kernels, memory_share: float
) -> list[ModelRunner]:
    """Models that share a device. Their caches are sized once all the weights are in."""
    started = time.monotonic()
    all_weights = []
    for source in sources:
        logger.info("loading %s in %s on %s", source.tensors.name, source.settings.precision, kernels.name)
        all_weights.append(load_weights(source.tensors, source.architecture, kernels, source.settings.precision))
    slot_bytes = sum(bytes_per_slot(source.architecture, kernels, source.settings.precision) for source in sources)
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
            KVCache(source.architecture, kernels, source.settings.precision, slots),
            max_rows=config.max_rows or kernels.default_max_rows,
            max_sequences=config.max_sequences,
            context_length=min(window, slots),
        )
        runners.append(ModelRunner(decoder, transfers, verifier.vocab_size))
        logger.info(
            "loaded %s in %.0f s: a context of %d tokens, a cache of %d",
            *(source.tensors.name, time.monotonic() - started, decoder.context_length, slots),
        )
    return runners
