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
_SCALE_BYTES = 2  # of each group of quantised weights


@dataclass(frozen=True)
class RankMemory:
    """In bytes, of the rank that needs the most."""

    weights: int
    cache_per_token: int
    cache_tokens: int  # as configured, or else one full context
    runtime: int = _RUNTIME_BYTES

    @property
    def cache(self) -> int:
        return self.cache_per_token * self.cache_tokens

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.runtime


def describe(config: ModelConfig) -> Iterator[str]:
    """The lines that `specdec plan` prints for a model."""
    yield f"verifier: {_describe_weights(config.verifier)}"
    if config.drafter:
        yield f"drafter: {_describe_weights(config.drafter)}"
    for role, settings in config.workers.items():
        memory = estimate(config, role)
        num_ranks = settings.tensor_parallel * settings.min_replicas
        noun = "rank" if num_ranks == 1 else "ranks"
        yield (
            f"{num_ranks} {role} {noun} of {_gib(memory.total)} GiB: weights {_gib(memory.weights)}, "
            f"runtime {_gib(memory.runtime)}, KV cache {_gib(memory.cache)} for {memory.cache_tokens} tokens"
        )


def estimate(config: ModelConfig, role: str) -> RankMemory:
    """A verifier's includes its colocated drafter."""
    settings = config.workers[role]
    architecture = read_architecture(settings.model)
    weights = _weight_bytes(settings)
    cache_per_token = _cache_bytes_per_token(settings)

    drafter = config.drafter_at("colocated") if role == "verifier" else None
    if drafter and not drafter.is_self:
        weights += _weight_bytes(drafter)
        cache_per_token += _cache_bytes_per_token(drafter)
    elif drafter and architecture.precision(settings.precision).weight_bits > 4:
        # A self-drafter shares the verifier's cache, but its weights only if they have 4 bits.
        weights += _decoder_bytes(architecture, settings.tensor_parallel, drafter.precision)
    cache_tokens = settings.cache_tokens or config.context_length or architecture.context_length
    return RankMemory(weights, cache_per_token, cache_tokens)


def _describe_weights(settings: WorkerConfig) -> str:
    saved_as = None if settings.model == "self" else read_architecture(settings.model).quantization
    return f"{settings.model} in {saved_as or settings.precision}"


def _weight_bytes(settings: WorkerConfig) -> int:
    architecture = read_architecture(settings.model)
    precision = architecture.precision(settings.precision)
    total = _decoder_bytes(architecture, settings.tensor_parallel, precision)
    if architecture.vision_family:
        total += _bytes(describe_model(settings.model).num_tower_weights, precision.for_vocabulary)
    return total


def _cache_bytes_per_token(settings: WorkerConfig) -> int:
    architecture = read_architecture(settings.model)
    element_bytes = 4 if architecture.precision(settings.precision) is Precision.FP32 else 2
    key_width = max(width(shard.keys) for shard in split(architecture, settings.tensor_parallel))
    return architecture.num_layers * 2 * key_width * element_bytes  # a key and a value


def _decoder_bytes(architecture: Architecture, tensor_parallel: int, precision: Precision) -> int:
    """Of the largest shard."""
    return max(_shard_bytes(architecture, shard, precision) for shard in split(architecture, tensor_parallel))


def _shard_bytes(architecture: Architecture, shard: Shard, precision: Precision) -> int:
    attention_channels = 2 * width(shard.queries) + 2 * width(shard.keys)  # queries and output; keys and values
    mlp_channels = 3 * width(shard.mlp)  # gate, up and down
    layer_weights = architecture.num_layers * architecture.hidden_size * (attention_channels + mlp_channels)
    num_tables = 1 if architecture.ties_embeddings else 2
    vocabulary_weights = num_tables * architecture.hidden_size * width(shard.vocabulary)
    return _bytes(layer_weights, precision) + _bytes(vocabulary_weights, precision.for_vocabulary)


def _bytes(num_weights: int, precision: Precision) -> int:
    total = num_weights * precision.weight_bits // 8
    if precision.is_quantized:
        total += _SCALE_BYTES * num_weights // GROUP_SIZE
    return total


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f}"
