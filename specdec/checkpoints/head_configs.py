"""Reads a head's config.json, in any of its makers' layouts, into an `Architecture` with a `HeadSpec`."""

from dataclasses import replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import architecture, attention, layer, mlp, rope
from specdec.architectures.head_specs import AuxStatesSpec, HeadSpec
from specdec.architectures.keys import Keys, require_one_of, unsupported
from specdec.architectures.specs import AttentionSpec, BranchSpec, LayerSpec, ResidualSpec
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.disk_cache import load_or_compute
from specdec.checkpoints.files import is_gguf, model_folder, read_json
from specdec.errors import ConfigError

MTP = "mtp"
_MAX_ADDED_TOKENS = 256  # by which a fine-tune's or a video model's vocabulary may pass that of a head's verifier
_MAX_BLOCK_SIZE = 64
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rope_theta", "partial_rotary_factor", "layer_types"),
    *("sliding_window", "use_sliding_window", "max_window_layers"),
)
# Switches of other servers, each with the one value that a head here can run.
_FIXED = {
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "parallel_draft_step": 1,
    "position_embedding_type": "rope",
    "attention_mode": "gqa",
    "rope_interleaved": False,
    "use_mrope": False,
}
# Labels, what only training reads, what the tensors show, and what was copied from the verifier's config.
_INERT = """
    has_no_defaults_at_init speculators_config target_model_type num_target_layers
    embed_requires_grad train_embed_tokens confidence_head_alpha num_anchors max_anchors
    parallel_draft_heads_num_layers next_layer_regular
    attention_bias mlp_bias enable_confidence_head confidence_head_with_markov has_embed_tokens has_lm_head
    draft_num_hidden_layers num_aux_layers tie_word_embeddings
    decoder_sparse_step do_sample num_beam* num_return_sequences *_penalty temperature top_? typical_p
"""

Fields = dict[str, Any]


def is_head(model: str) -> bool:
    if model == MTP:
        return True
    if is_gguf(model) or not (path := model_folder(model) / "config.json").is_file():
        return False
    fields = read_json(path)
    names = str(fields.get("architectures"))
    has_telling_key = bool(fields.keys() & {"speculators_model_type", "dflash_config", "draft_vocab_size"})
    return has_telling_key or any(word in names for word in ("Eagle3", "DFlash", "DSpark"))


def read_head(model: str, verifier_model: str) -> Architecture:
    """Refuses one that was made for a verifier of another shape."""
    verifier = read_architecture(verifier_model)
    if model == MTP:
        return _mtp(verifier_model, verifier)
    path = model_folder(model) / "config.json"
    fields = read_json(path)
    sources = [path, *model_folder(verifier_model).glob("config*.json")]
    try:
        head = load_or_compute(Architecture, sources, lambda: _describe(fields, verifier))
    except KeyError as error:
        raise ConfigError(f"the head {model}: its config.json lacks {error}") from error
    except (ConfigError, ValueError, TypeError, AttributeError, StrictDataclassError) as error:
        raise ConfigError(f"the head {model}: {error}") from error
    if mismatch := _mismatch(head, fields, verifier):
        named = fields.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
        made_for = named or fields.get("target_model_name_or_path") or "another verifier"
        raise ConfigError(f"the head {model} was made for {made_for}, not {verifier_model}: {mismatch}")
    return head


def _mtp(model: str, verifier: Architecture) -> Architecture:
    fields = read_json(model_folder(model) / "config.json")
    text = fields.get("text_config") or fields
    if not (fields["model_type"].startswith("qwen3_5") and text.get("mtp_num_hidden_layers")):
        raise ConfigError(f"{model} has no MTP layer: `drafter: mtp` needs a Qwen3.5 with mtp_num_hidden_layers")
    aux_states = AuxStatesSpec((len(verifier.layers),), verifier.hidden_size, norms_last_state=True)
    spec = HeadSpec("MTP", aux_states, verifier.vocab_size, norms_feedback=True)
    with_attention = next(each for each in verifier.layers if isinstance(each.blocks[0], AttentionSpec))
    return replace(verifier, layers=(with_attention,), head=spec, quantization=None, vision_family=None)


def _describe(fields: Fields, verifier: Architecture) -> Architecture:
    """It imports torch and transformers, which takes seconds."""
    from specdec.checkpoints.formats.methods import describe_settings

    keys = Keys(fields)
    names = str(keys.get("architectures"))
    if "speculators_model_type" in keys:
        head = _speculators(keys, verifier)
    elif "dflash_config" in keys or "DFlash" in names or "DSpark" in names:
        keys = Keys(fields | (fields.get("dflash_config") or {}) | {"dflash_config": None})
        head = _flat_block_head(keys, verifier)
    else:
        head = _flat_eagle3(keys, verifier)
    if settings := keys.get("quantization_config"):
        describe_settings(settings)  # refuses what cannot be read
    scale = (keys.get("logit_scale") or 1) * (keys.get("output_multiplier") or 1)
    head = replace(head, logit_scale=scale, logit_cap=keys.get("final_logit_softcapping"))
    _refuse_unread(keys, "its config")
    return head


def _refuse_unread(keys: Keys, where: str) -> None:
    keys.refuse_unread(where, _INERT, _FIXED)


def _speculators(fields: Fields, verifier: Architecture) -> Architecture:
    """It numbers a layer by its input."""
    kind = fields["speculators_model_type"]
    require_one_of("speculators_model_type", kind, "eagle3", "dflash", "dspark")
    layers = Keys(fields["transformer_layer_config"])
    size, num_outputs = _sizes(fields, layers)
    if kind == "eagle3":
        aux_layers = fields.get("eagle_aux_hidden_state_layer_ids") or _usual_aux_layers(verifier)
        aux_states = AuxStatesSpec(tuple(aux_layers), size, norm="each" if fields.get("fc_norm") else None)
        if fields.get("norm_before_fc"):
            aux_states = replace(aux_states, norm="joined")
        spec = HeadSpec(
            "EAGLE-3",
            aux_states,
            num_outputs,
            norms_residual=bool(fields.get("norm_before_residual", True)),
            norms_feedback=bool(fields.get("norm_output")),
        )
        head = _eagle3(layers, spec, verifier)
    else:
        aux_states = AuxStatesSpec(tuple(fields["aux_hidden_state_layer_ids"]), size)
        spec = _block_spec(fields, aux_states, num_outputs, guesses_from_anchor=kind == "dspark")
        is_causal = False if fields.get("sliding_window_non_causal") else None
        head = _block_head(layers, spec, verifier, is_causal=is_causal)
    _refuse_unread(layers, "its transformer_layer_config")
    return head


def _flat_eagle3(fields: Fields, verifier: Architecture) -> Architecture:
    """SpecForge's and DeepSpec's."""
    size, num_outputs = _sizes(fields, fields)
    nested = Keys(fields.get("eagle_config"))
    nested_outputs, outputs = nested.get("eagle_aux_hidden_state_layer_ids"), fields.get("target_layer_ids")
    _refuse_unread(nested, "its eagle_config")
    inputs = fields.get("eagle_aux_hidden_state_layer_ids")
    aux_layers = _inputs_of(nested_outputs or outputs or []) or tuple(inputs or _usual_aux_layers(verifier))
    spec = HeadSpec(
        "EAGLE-3",
        AuxStatesSpec(aux_layers, size, norms_last_state=True, norm="each" if fields.get("fc_norm") else None),
        num_outputs,
        norms_residual=bool(fields.get("norm_before_residual")),
        norms_logits=bool(fields.get("norm_output", True)),
    )
    return _eagle3(fields, spec, verifier)


def _flat_block_head(fields: Fields, verifier: Architecture) -> Architecture:
    """SpecForge's, z-lab's and DeepSpec's. The fields include those of `dflash_config`."""
    size, num_outputs = _sizes(fields, fields)
    projector = fields.get("projector_type") or "dflash"
    require_one_of("projector_type", projector, "dflash", "dspark")
    is_dspark = projector == "dspark" or "DSpark" in str(fields.get("architectures"))
    aux_states = AuxStatesSpec(_inputs_of(fields["target_layer_ids"]), size, norms_last_state=True)
    if inputs := fields.get("eagle_aux_hidden_state_layer_ids"):
        require_one_of("eagle_aux_hidden_state_layer_ids", inputs, list(aux_states.layers))
    spec = _block_spec(fields, aux_states, num_outputs, guesses_from_anchor=is_dspark)
    if fields.get("shift_label") and not spec.guesses_from_anchor:
        raise unsupported("its config", "shift_label", True)

    stated = [value for value in (fields.get("is_causal"), fields.get("causal")) if value is not None]
    head = _block_head(fields, spec, verifier, is_causal=next(iter(stated), None))
    window = fields.get("swa_window_size") or fields.get("sliding_window")
    if fields.get("use_swa") and not head.window:  # as in vLLM, that alone makes no layer causal
        head = head.with_attention(lambda each: replace(each, window=_checked_window(window)))
    if any(each.sees_whole_images and 0 < (each.window or 0) < spec.block_size for each in head.blocks(AttentionSpec)):
        raise ConfigError("a sliding window that is shorter than block_size is supported only in causal layers")
    # Without a scale of their own, these call the verifier's module.
    return replace(head, embedding_scale=fields.get("input_embedding_scale") or verifier.embedding_scale)


def _sizes(fields: Fields, layers: Fields) -> tuple[int, int]:
    """The width of the states that it reads, and the number of tokens that it can guess."""
    size = fields.get("target_hidden_size") or layers["hidden_size"]
    num_outputs = fields.get("draft_vocab_size") or layers["vocab_size"]
    return size, num_outputs


def _usual_aux_layers(verifier: Architecture) -> tuple[int, ...]:
    return 2, len(verifier.layers) // 2, len(verifier.layers) - 3


def _inputs_of(outputs: list[int]) -> tuple[int, ...]:
    """The flat layouts number a layer by its output."""
    return tuple(index + 1 for index in outputs)


def _block_spec(
    settings: Fields, aux_states: AuxStatesSpec, num_outputs: int, *, guesses_from_anchor: bool
) -> HeadSpec:
    require_one_of("markov_head_type", settings.get("markov_head_type", "vanilla"), "vanilla")
    if settings["block_size"] not in range(2, _MAX_BLOCK_SIZE + 1):
        raise ConfigError(f"block_size must be from 2 to {_MAX_BLOCK_SIZE}")
    if not isinstance(settings["mask_token_id"], int):
        raise ConfigError("mask_token_id must be a token's id")
    markov_rank = settings.get("markov_rank") or 0
    return HeadSpec(
        "DSpark" if markov_rank else "DFlash",
        aux_states,
        num_outputs,
        block_size=settings["block_size"],
        mask_token_id=settings["mask_token_id"],
        guesses_from_anchor=bool(settings.get("sample_from_anchor", guesses_from_anchor)),
        markov_rank=markov_rank,
    )


def _eagle3(fields: Fields, spec: HeadSpec, verifier: Architecture) -> Architecture:
    """Its first attention reads an embedding and a state side by side, each normalised already."""
    head = _decoder(fields, spec, verifier, has_qk_norm=fields.get("model_type") == "qwen3")
    first, *others = head.layers
    joined = replace(head.blocks(AttentionSpec)[0], input_size=2 * head.hidden_size)
    first = LayerSpec((ResidualSpec((BranchSpec(None, joined),)), first.residuals[1]))
    return replace(head, layers=(first, *others))


def _block_head(fields: Fields, spec: HeadSpec, verifier: Architecture, *, is_causal: bool | None) -> Architecture:
    """A block's rows may see each other both ways, as an image's tokens do in Gemma. By default, in full layers."""

    def with_mask(each: AttentionSpec) -> AttentionSpec:
        return replace(each, sees_whole_images=not (each.window if is_causal is None else is_causal))

    return _decoder(fields, spec, verifier, has_qk_norm=True).with_attention(with_mask)


def _checked_window(window: object) -> int:
    if not isinstance(window, int) or window < 1:
        raise ConfigError("its sliding layers need a sliding_window or a swa_window_size")
    return window


def _decoder(fields: Fields, spec: HeadSpec, verifier: Architecture, *, has_qk_norm: bool) -> Architecture:
    from transformers import Qwen3Config  # which, unlike Llama's, takes heads of any size

    require_one_of("model_type", fields.get("model_type", "qwen3"), "llama", "qwen3")
    values = {key: fields[key] for key in _LAYER_KEYS if fields.get(key) is not None}
    values.setdefault("num_key_value_heads", fields["num_attention_heads"])
    values.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    parameters = {**(fields.get("rope_parameters") or {}), **(fields.get("rope_scaling") or {})}
    has_axes = parameters.pop("mrope_section", None) is not None
    parameters.pop("mrope_interleaved", None)
    parameters = {key: value for key, value in parameters.items() if value != "mrope"}
    config = Qwen3Config(**values, rope_parameters=parameters or None)

    rotation = rope(config, may_be_partial=True)
    axes = next((each.rope.axes for each in verifier.blocks(AttentionSpec) if each.rope), None)
    if has_axes and axes and len(axes) == len(rotation.frequencies):
        rotation = replace(rotation, axes=axes)
    layers = []
    size = fields.get("swa_window_size") or fields.get("sliding_window") or config.sliding_window
    for kind in config.layer_types or ():
        require_one_of("layer_types", kind, "full_attention", "sliding_attention")
        window = _checked_window(size) if kind == "sliding_attention" else None
        layers.append(layer(attention(config, rope=rotation, window=window, has_qk_norm=has_qk_norm), mlp(config)))
    # A head states the length that it was trained at, and still guesses well beyond it.
    return replace(architecture(config, layers, head=spec), context_length=verifier.context_length)


def _mismatch(head: Architecture, fields: Fields, verifier: Architecture) -> str | None:
    assert head.head
    aux_states = head.head.aux_states
    depth = len(verifier.layers)
    if aux_states.verifier_size != verifier.hidden_size:
        size = aux_states.verifier_size
        return f"it reads hidden states of {size} channels, and the verifier's have {verifier.hidden_size}"
    if not 0 <= verifier.vocab_size - head.vocab_size <= _MAX_ADDED_TOKENS:
        return f"its vocabulary has {head.vocab_size} tokens, and the verifier's {verifier.vocab_size}"
    if fields.get("num_target_layers", depth) != depth:
        return f"it expects {fields['num_target_layers']} layers, and the verifier has {depth}"
    if not all(index in range(depth + 1) for index in aux_states.layers):
        return f"it reads the inputs of layers {list(aux_states.layers)}, and the verifier has {depth}"
    if head.head.mask_token_id not in range(head.vocab_size):
        return f"its mask token {head.head.mask_token_id} is past the vocabulary of {head.vocab_size}"
    return None
