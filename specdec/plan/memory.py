"""Estimates a rank's memory from a model's config alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from specdec.config import ModelConfig, WorkerConfig
from specdec.models.architecture import Architecture
from specdec.models.description import describe_model
from specdec.models.families import read_architecture
from specdec.models.sharding import Shard, split, width
from specdec.precision import GROUP_SIZE, Precision

# Python, PyTorch and transformers, measured on a CPU. A GPU's context and workspace take about 2 GiB.
_RUNTIME_BYTES = 490 << 20


@dataclass(frozen=True)
class RankMemory:
    """In bytes, of the rank that needs the most."""

    weights: int
    cache_per_token: int
    cache_tokens: int  # as configured, or else one full context
    runtime: int = _RUNTIME_BYTES

    @property
    def total(self) -> int:
        return self.weights + self.cache_per_token * self.cache_tokens + self.runtime


def describe(config: ModelConfig) -> Iterator[str]:
    for role, settings in ("verifier", config.verifier), ("drafter", config.drafter):
        if settings:
            saved_as = settings.model != "self" and read_architecture(settings.model).quantization
            yield f"{role}: {settings.model} in {saved_as or settings.precision}"
    for role, settings in config.workers.items():
        memory, ranks = estimate(config, role), settings.tensor_parallel * settings.min_replicas
        parts = memory.total, memory.weights, memory.runtime, memory.cache_per_token * memory.cache_tokens
        total, weights, runtime, cache = (f"{part / 2**30:.2f}" for part in parts)
        yield (
            f"{ranks} {role} rank{'s' * (ranks > 1)} of {total} GiB: weights {weights}, runtime {runtime}, "
            f"KV cache {cache} for {memory.cache_tokens} tokens"
        )


def estimate(config: ModelConfig, role: str) -> RankMemory:
    """A verifier's includes its colocated drafter."""
    settings, drafter = config.workers[role], config.drafter_at("colocated") if role == "verifier" else None
    architecture = read_architecture(settings.model)
    weights, per_token = _model_bytes(settings)
    if drafter and not drafter.is_self:
        drafter_weights, drafter_per_token = _model_bytes(drafter)
        weights, per_token = weights + drafter_weights, per_token + drafter_per_token
    elif drafter and architecture.precision(settings.precision).weight_bits > 4:
        weights += max(
            _decoder_bytes(architecture, s, drafter.precision) for s in split(architecture, settings.tensor_parallel)
        )
    return RankMemory(weights, per_token, settings.cache_tokens or config.context_length or architecture.context_length)


def _model_bytes(settings: WorkerConfig) -> tuple[int, int]:
    architecture = read_architecture(settings.model)
    precision, shards = architecture.precision(settings.precision), split(architecture, settings.tensor_parallel)
    weights = max(_decoder_bytes(architecture, shard, precision) for shard in shards)
    if architecture.vision_family:
        weights += _bytes(describe_model(settings.model).num_tower_weights, precision.for_vocabulary)
    element_bytes = 4 if precision is Precision.FP32 else 2
    return weights, architecture.num_layers * 2 * max(width(shard.keys) for shard in shards) * element_bytes


def _decoder_bytes(architecture: Architecture, shard: Shard, precision: Precision) -> int:
    layer = architecture.hidden_size * (2 * width(shard.queries) + 2 * width(shard.keys) + 3 * width(shard.mlp))
    vocabulary = architecture.hidden_size * width(shard.vocabulary) * (1 if architecture.ties_embeddings else 2)
    return _bytes(architecture.num_layers * layer, precision) + _bytes(vocabulary, precision.for_vocabulary)


def _bytes(num_weights: int, precision: Precision) -> int:
    return num_weights * precision.weight_bits // 8 + precision.is_quantized * 2 * num_weights // GROUP_SIZE
