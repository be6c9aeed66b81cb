"""Reads a head's config.json, in any of its makers' layouts, into an `Architecture` with a `HeadSpec`."""

from dataclasses import replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from specdec.errors import ConfigError
from specdec.models.architecture import Architecture
from specdec.models.disk_cache import load_or_compute
from specdec.models.families import read_architecture
from specdec.models.families.common import architecture, attention, layer, mlp, require_one_of, rope
from specdec.models.files import is_gguf, model_folder, read_json
from specdec.models.head_specs import HeadSpec, TapSpec
from specdec.models.specs import AttentionSpec, BranchSpec, LayerSpec, ResidualSpec

MTP = "mtp"
_MAX_ADDED_TOKENS = 256  # by which a fine-tune's or a video model's vocabulary may pass that of a head's verifier
_MAX_BLOCK_SIZE = 64
_LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rope_theta", "partial_rotary_factor"),
)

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
    tap = TapSpec((len(verifier.layers),), verifier.hidden_size, norms_last_state=True)
    spec = HeadSpec("MTP", tap, verifier.vocab_size, norms_feedback=True)
    with_attention = next(each for each in verifier.layers if isinstance(each.blocks[0], AttentionSpec))
    return replace(verifier, layers=(with_attention,), head=spec, quantization=None, vision_family=None)


def _describe(fields: Fields, verifier: Architecture) -> Architecture:
    """It imports torch and transformers, which takes seconds."""
    if "speculators_model_type" in fields:
        return _speculators(fields, verifier)
    names = str(fields.get("architectures"))
    if "dflash_config" in fields or "DFlash" in names or "DSpark" in names:
        return _flat_block_head(fields, verifier)
    return _flat_eagle3(fields, verifier)


def _speculators(fields: Fields, verifier: Architecture) -> Architecture:
    """It numbers a layer by its input."""
    kind = fields["speculators_model_type"]
    require_one_of("speculators_model_type", kind, "eagle3", "dflash", "dspark")
    layers = fields["transformer_layer_config"]
    size, num_outputs = _sizes(fields, layers)
    if kind == "eagle3":
        taps = fields.get("eagle_aux_hidden_state_layer_ids") or _usual_taps(verifier)
        tap = TapSpec(tuple(taps), size, norm="each" if fields.get("fc_norm") else None)
        if fields.get("norm_before_fc"):
            tap = replace(tap, norm="joined")
        spec = HeadSpec(
            "EAGLE-3",
            tap,
            num_outputs,
            norms_residual=bool(fields.get("norm_before_residual", True)),
            norms_feedback=bool(fields.get("norm_output")),
        )
        return _eagle3(layers, spec, verifier)
    tap = TapSpec(tuple(fields["aux_hidden_state_layer_ids"]), size)
    spec = _block_spec(fields, tap, num_outputs, bool(fields.get("sample_from_anchor", kind == "dspark")))
    return _block_head(layers, spec, verifier, windows_are_causal=not fields.get("sliding_window_non_causal"))


def _flat_eagle3(fields: Fields, verifier: Architecture) -> Architecture:
    """SpecForge's and DeepSpec's."""
    size, num_outputs = _sizes(fields, fields)
    nested = (fields.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    if outputs := nested or fields.get("target_layer_ids"):
        taps = _inputs_of(outputs)
    else:
        taps = tuple(fields.get("eagle_aux_hidden_state_layer_ids") or _usual_taps(verifier))
    spec = HeadSpec(
        "EAGLE-3",
        TapSpec(taps, size, norms_last_state=True, norm="each" if fields.get("fc_norm") else None),
        num_outputs,
        norms_residual=bool(fields.get("norm_before_residual")),
        norms_logits=bool(fields.get("norm_output", True)),
    )
    return _eagle3(fields, spec, verifier)


def _flat_block_head(fields: Fields, verifier: Architecture) -> Architecture:
    """SpecForge's, z-lab's and DeepSpec's."""
    size, num_outputs = _sizes(fields, fields)
    settings = fields | (fields.get("dflash_config") or {})
    projector = settings.get("projector_type") or "dflash"
    require_one_of("projector_type", projector, "dflash", "dspark")
    is_dspark = projector == "dspark" or "DSpark" in str(fields.get("architectures"))
    tap = TapSpec(_inputs_of(settings["target_layer_ids"]), size, norms_last_state=True)
    spec = _block_spec(settings, tap, num_outputs, guesses_from_anchor=is_dspark)
    head = _block_head(fields, spec, verifier, windows_are_causal=False)
    return replace(head, embedding_scale=verifier.embedding_scale)  # these call the verifier's own module


def _sizes(fields: Fields, layers: Fields) -> tuple[int, int]:
    """The width of the states that it reads, and the number of tokens that it can guess."""
    size = fields.get("target_hidden_size") or layers["hidden_size"]
    num_outputs = fields.get("draft_vocab_size") or layers["vocab_size"]
    return size, num_outputs


def _usual_taps(verifier: Architecture) -> tuple[int, ...]:
    return 2, len(verifier.layers) // 2, len(verifier.layers) - 3


def _inputs_of(outputs: list[int]) -> tuple[int, ...]:
    """The flat layouts number a layer by its output."""
    return tuple(index + 1 for index in outputs)


def _block_spec(settings: Fields, tap: TapSpec, num_outputs: int, guesses_from_anchor: bool) -> HeadSpec:
    require_one_of("markov_head_type", settings.get("markov_head_type", "vanilla"), "vanilla")
    if settings["block_size"] not in range(2, _MAX_BLOCK_SIZE + 1):
        raise ConfigError(f"block_size must be from 2 to {_MAX_BLOCK_SIZE}")
    if not isinstance(settings["mask_token_id"], int):
        raise ConfigError("mask_token_id must be a token's id")
    markov_rank = settings.get("markov_rank") or 0
    return HeadSpec(
        "DSpark" if markov_rank else "DFlash",
        tap,
        num_outputs,
        block_size=settings["block_size"],
        mask_token_id=settings["mask_token_id"],
        guesses_from_anchor=guesses_from_anchor,
        markov_rank=markov_rank,
    )


def _eagle3(fields: Fields, spec: HeadSpec, verifier: Architecture) -> Architecture:
    """Its first attention reads an embedding and a state side by side, each normalised already."""
    head = _decoder(fields, spec, verifier, has_qk_norm=fields.get("model_type") == "qwen3")
    first, *others = head.layers
    joined = replace(head.blocks(AttentionSpec)[0], input_size=2 * head.hidden_size)
    first = LayerSpec((ResidualSpec((BranchSpec(None, joined),)), first.residuals[1]))
    return replace(head, layers=(first, *others))


def _block_head(fields: Fields, spec: HeadSpec, verifier: Architecture, *, windows_are_causal: bool) -> Architecture:
    """A block's rows see each other both ways, as an image's tokens do in Gemma."""
    head = _decoder(fields, spec, verifier, has_qk_norm=True)
    return head.with_attention(lambda each: replace(each, sees_whole_images=not (each.window and windows_are_causal)))


def _decoder(fields: Fields, spec: HeadSpec, verifier: Architecture, *, has_qk_norm: bool) -> Architecture:
    from transformers import Qwen3Config  # which, unlike Llama's, takes heads of any size

    require_one_of("model_type", fields.get("model_type", "qwen3"), "llama", "qwen3")
    values = {key: fields[key] for key in _LAYER_KEYS if fields.get(key) is not None}
    values.setdefault("num_key_value_heads", fields["num_attention_heads"])
    values.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    parameters = dict(fields.get("rope_parameters") or fields.get("rope_scaling") or {})
    has_axes = parameters.pop("mrope_section", None) is not None
    parameters.pop("mrope_interleaved", None)
    parameters = {key: value for key, value in parameters.items() if value != "mrope"}
    config = Qwen3Config(**values, rope_parameters=parameters or None)

    rotation = rope(config, may_be_partial=True)
    axes = next((each.rope.axes for each in verifier.blocks(AttentionSpec) if each.rope), None)
    if has_axes and axes and len(axes) == len(rotation.frequencies):
        rotation = replace(rotation, axes=axes)
    layers = []
    for kind in fields.get("layer_types") or ["full_attention"] * config.num_hidden_layers:
        window = fields.get("sliding_window") if kind == "sliding_attention" else None
        layers.append(layer(attention(config, rope=rotation, window=window, has_qk_norm=has_qk_norm), mlp(config)))
    # A head states the length that it was trained at, and still guesses well beyond it.
    return replace(architecture(config, layers, head=spec), context_length=verifier.context_length)


def _mismatch(head: Architecture, fields: Fields, verifier: Architecture) -> str | None:
    assert head.head
    tap = head.head.tap
    depth = len(verifier.layers)
    if tap.verifier_size != verifier.hidden_size:
        return f"it reads hidden states of {tap.verifier_size} channels, and the verifier's have {verifier.hidden_size}"
    if not 0 <= verifier.vocab_size - head.vocab_size <= _MAX_ADDED_TOKENS:
        return f"its vocabulary has {head.vocab_size} tokens, and the verifier's {verifier.vocab_size}"
    if fields.get("num_target_layers", depth) != depth:
        return f"it expects {fields['num_target_layers']} layers, and the verifier has {depth}"
    if not all(index in range(depth + 1) for index in tap.layers):
        return f"it reads the inputs of layers {list(tap.layers)}, and the verifier has {depth}"
    if head.head.mask_token_id not in range(head.vocab_size):
        return f"its mask token {head.head.mask_token_id} is past the vocabulary of {head.vocab_size}"
    return None
