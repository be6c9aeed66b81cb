"""The matrices of each kind of block, under the names that a quantisation config knows them by."""

from specdec.architectures.specs import AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec, LayerInputSpec, MlpSpec
from specdec.parallel.sharding import Shard, width


def module_sizes(spec: BlockSpec, hidden_size: int, shard: Shard) -> dict[str, int]:
    """A rank's weights in each, without a router. In a name, `{}` stands for every expert's number."""
    match spec:
        case AttentionSpec():
            return _attention(spec, hidden_size, shard)
        case DeltaNetSpec():
            key_heads, value_heads = map(width, shard.recurrent_heads(spec))
            values = value_heads * spec.value_size
            channels = {"in_proj_qkv": 2 * key_heads * spec.key_size + values, "in_proj_z": values, "out_proj": values}
            channels |= {"in_proj_a": value_heads, "in_proj_b": value_heads}
            return {f"linear_attn.{name}": count * hidden_size for name, count in channels.items()}
        case MlpSpec():
            size = width(shard.channels(spec.inner_size)) * hidden_size
            return {"mlp.gate_up_proj": 2 * size, "mlp.down_proj": size} if spec.is_fused else _mlp("mlp", size)
        case ExpertsSpec():
            num_held = width(shard.among(spec.count).experts(spec.count))
            return _mlp(spec.each_expert, num_held * spec.inner_size * hidden_size)
        case LayerInputSpec():  # with its share of the projection that all layers have together
            names = "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"
            return dict.fromkeys(names, spec.size * hidden_size)


def _attention(spec: AttentionSpec, hidden_size: int, shard: Shard) -> dict[str, int]:
    queries, keys = (width(heads) * spec.head_dim for heads in shard.heads(spec))
    outputs = {"q_proj": 2 * queries if spec.has_gate else queries}
    if spec.kv_layer is None:
        outputs |= {"k_proj": 2 * keys} if spec.values_are_keys else {"k_proj": keys, "v_proj": keys}
    if spec.is_fused:
        outputs = {"qkv_proj": sum(outputs.values())}
    sizes = {f"self_attn.{name}": count * (spec.input_size or hidden_size) for name, count in outputs.items()}
    return sizes | {"self_attn.o_proj": queries * hidden_size}


def _mlp(prefix: str, size: int) -> dict[str, int]:
    return {f"{prefix}.{name}_proj": size for name in ("gate", "up", "down")}
