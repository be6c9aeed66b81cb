"""Estimates a rank's memory from a model's config alone.

bf16 counts as 16 bits, since the rank may get a GPU. Most CPUs hold it in 12.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from specdec.architectures.architecture import Architecture, Quantization, Sharing
from specdec.architectures.specs import BlockSpec, ExpertsSpec, LayerInputSpec
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.files import find_adapter, stored_bytes
from specdec.checkpoints.formats.modules import module_sizes
from specdec.checkpoints.head_configs import read_head
from specdec.config import ModelConfig, WorkerConfig
from specdec.models.cache_layout import CacheLayout
from specdec.parallel.sharding import WHOLE, Shard, split, width
from specdec.plan.checks import adapter_bytes
from specdec.plan.heads import colocate_head, has_head
from specdec.precision import GROUP_SIZE, Precision
from specdec.text.description import describe_model

# Python, PyTorch and transformers, measured on a CPU. A GPU's context and workspace take about 2 GiB.
_RUNTIME_BYTES = 490 << 20
_USUAL_MAX_ROWS = 128
_SCALE_BITS = 16  # of each group of quantised weights


@dataclass(frozen=True)
class RankMemory:
    """In bytes, of the rank that needs the most."""

    weights: int
    cache: int
    cache_tokens: int  # as configured, or else one full context
    runtime: int = _RUNTIME_BYTES

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.runtime


def describe(config: ModelConfig) -> Iterator[str]:
    """The lines that `specdec plan` prints for a model."""
    config = colocate_head(config)
    yield f"verifier: {_describe_weights(config.verifier, config)}"
    if config.drafter:
        yield f"drafter: {_describe_weights(config.drafter, config)}"
    for name, size in adapter_bytes(config).items():
        yield f"adapter {name}: {config.adapters[name]}, {size / 2**20:.1f} MiB"
    for role, settings in config.workers.items():
        memory = estimate(config, role)
        num_ranks = settings.tensor_parallel * settings.min_replicas
        noun = "rank" if num_ranks == 1 else "ranks"
        yield (
            f"{num_ranks} {role} {noun} of {gib(memory.total)} GiB: weights {gib(memory.weights)}, "
            f"runtime {gib(memory.runtime)}, KV cache {gib(memory.cache)} for {memory.cache_tokens} tokens"
        )


def estimate(config: ModelConfig, role: str) -> RankMemory:
    """A verifier's includes its adapters and its colocated drafter."""
    settings = config.workers[role]
    architecture = read_architecture(settings.checkpoint)
    weights = weight_bytes(settings)
    if role == "verifier":  # at the most: a rank holds one of each pair of matrices whole, and a part of the other
        weights += sum(adapter_bytes(config).values()) * (2 if settings.precision is Precision.FP32 else 1)
    cache_tokens = settings.cache_tokens or config.context_length or architecture.context_length
    cache = _cache_bytes(config, settings, cache_tokens)

    drafter = config.drafter_at("colocated") if role == "verifier" else None
    if drafter and has_head(config):
        head = read_head(drafter.checkpoint, settings.checkpoint)
        layout = CacheLayout.of(head, WHOLE, drafter.precision, drafter.cache_precision)
        weights += _head_bytes(head, drafter.precision)
        cache += layout.num_bytes(layout.sizes(cache_tokens, 1, _USUAL_MAX_ROWS))
        cache += _bytes(cache_tokens * head.hidden_size, 32 if drafter.precision is Precision.FP32 else 16)  # features
    elif drafter and not drafter.is_self:
        weights += weight_bytes(drafter)
        cache += _cache_bytes(config, drafter, cache_tokens)
    elif drafter and architecture.sharing(settings.precision, drafter.precision) is Sharing.OWN_COPY:
        weights += _decoder_bytes(architecture, settings.tensor_parallel, drafter.precision, is_copy=True)
    return RankMemory(weights, cache, cache_tokens)


def _describe_weights(settings: WorkerConfig, config: ModelConfig) -> str:
    if settings.model == "self":
        sharing = read_architecture(config.verifier.checkpoint).sharing(config.verifier.precision, settings.precision)
        return f"self in {settings.precision}, {sharing.value}"
    if settings is config.drafter and has_head(config):
        spec = read_head(settings.checkpoint, config.verifier.checkpoint).head
        assert spec
        layers = ", ".join(map(str, spec.aux_states.layers))
        return f"{settings.checkpoint} in {settings.precision}: {spec.kind} head on the inputs of layers {layers}"
    adapter = find_adapter(settings.base, settings.adapter)
    text = f"{settings.base} in {read_architecture(settings.checkpoint).label(settings.precision)}"
    return f"{text}, with the adapter {adapter}" if adapter else text


def weight_bytes(settings: WorkerConfig) -> int:
    architecture = read_architecture(settings.checkpoint)
    precision = architecture.precision(settings.precision)
    saved_as = None
    if architecture.quantization and architecture.weight_bits(precision) == architecture.quantization.bits <= 8:
        if find_adapter(settings.base, settings.adapter):
            precision = precision.for_vocabulary  # at the most, since only the matrices that it changes become dense
        elif precision is Precision.BF16 and (size := stored_bytes(settings.base)):
            return size // settings.tensor_parallel
        else:
            saved_as = architecture.quantization
    total = _decoder_bytes(architecture, settings.tensor_parallel, precision, saved_as=saved_as)
    if architecture.vision_family:
        total += _bytes(
            describe_model(settings.checkpoint).num_tower_weights, _bits(settings.precision_of_tower(precision))
        )
    return total


def _cache_bytes(config: ModelConfig, settings: WorkerConfig, tokens: int) -> int:
    """Set tokens are shared by `max_sequences`. Otherwise one sequence is the least that has to fit."""
    architecture = read_architecture(settings.checkpoint)
    precision = architecture.precision(settings.precision)
    num_sequences = config.max_sequences if settings.cache_tokens else 1
    max_rows = (config.max_rows or _USUAL_MAX_ROWS) + architecture.max_image_tokens
    shards = split(architecture, settings.tensor_parallel)
    layouts = [CacheLayout.of(architecture, shard, precision, settings.cache_precision) for shard in shards]
    return max(layout.num_bytes(layout.sizes(tokens, num_sequences, max_rows)) for layout in layouts)


def _decoder_bytes(
    architecture: Architecture,
    tensor_parallel: int,
    precision: Precision,
    *,
    saved_as: Quantization | None = None,
    is_copy: bool = False,
) -> int:
    """Of the largest shard. A self-drafter's copy shares the experts that are in MXFP4."""
    blocks = [block for layer in architecture.layers for block in layer.blocks]
    if is_copy:
        blocks = [block for block in blocks if not (isinstance(block, ExpertsSpec) and block.is_mxfp4)]
    bits = _bits(precision)
    embedding_bits = output_bits = dense_bits = _bits(precision.for_vocabulary)
    if saved_as:  # what it leaves dense is treated as the vocabulary is
        bits = saved_as.dense_share * dense_bits + (1 - saved_as.dense_share) * saved_as.bits_per_weight
        embedding_bits = saved_as.embedding_bits or dense_bits
        output_bits = saved_as.output_bits or dense_bits
    token_bits = architecture.hidden_size * (embedding_bits + (0 if architecture.ties_embeddings else output_bits))
    token_bits += dense_bits * sum(spec.size for spec in architecture.blocks(LayerInputSpec))

    def shard_bytes(shard: Shard) -> int:
        layer_bytes = sum(_block_bytes(block, architecture.hidden_size, shard, bits) for block in blocks)
        return layer_bytes + _bytes(width(shard.channels(architecture.vocab_size)), token_bits)

    return max(map(shard_bytes, split(architecture, tensor_parallel)))


def _head_bytes(head: Architecture, precision: Precision) -> int:
    """At the most: it may share the verifier's embedding and output layer."""
    spec = head.head
    assert spec
    blocks = [block for layer in head.layers for block in layer.blocks]
    layer_bytes = sum(_block_bytes(block, head.hidden_size, WHOLE, _bits(precision)) for block in blocks)
    num_rows = head.vocab_size + spec.num_outputs
    num_weights = num_rows * (head.hidden_size + spec.markov_rank)
    num_weights += len(spec.aux_states.layers) * spec.aux_states.verifier_size * head.hidden_size
    return layer_bytes + _bytes(num_weights, _bits(precision.for_vocabulary))


def _block_bytes(spec: BlockSpec, hidden_size: int, shard: Shard, bits: float) -> int:
    num_weights = sum(module_sizes(spec, hidden_size, shard).values())
    if not isinstance(spec, ExpertsSpec):
        return _bytes(num_weights, bits)
    is_fp32 = bits == 32
    router_bytes = _bytes(spec.count * hidden_size, 32 if is_fp32 else 16)
    return router_bytes + _bytes(num_weights, _bits(Precision.W4A16) if spec.is_mxfp4 and not is_fp32 else bits)


def _bits(precision: Precision) -> float:
    """For each weight, with its share of a scale."""
    return precision.weight_bits + (_SCALE_BITS / GROUP_SIZE if precision.is_quantized else 0)


def _bytes(num_weights: int, bits: float) -> int:
    return int(num_weights * bits / 8)


def gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f}"
