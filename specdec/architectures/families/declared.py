"""Shows a family the fields of a transformers config, and refuses those that it leaves unread.

transformers keeps any key of config.json, but a model reads only those that its config class declares. Any other key
was meant for some other program, whose results neither transformers nor we would give.
"""

from dataclasses import fields
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.keys import Keys, unsupported
from specdec.architectures.specs import AttentionSpec, ExpertsSpec

_READ_IN_ANY_CONFIG = ("head_dim", "quantization_config")
_INERT_FIELDS = "transformers_version chunk_size_feed_forward *_token_index text_config audio_config"
# The config itself folds these into fields that are read.
_FOLDED_FIELDS = """
    num_hidden_layers use_sliding_window max_window_layers no_rope_layer_interval original_max_position_embeddings
"""
# A vision tower is transformers' own, and is built from these.
_TOWER_FIELDS = """
    vision_config scale_factor image_grid_pinpoints vision_aspect_ratio vision_feature_layer projector_hidden_act
    multimodal_projector_bias spatial_merge_size
"""
# Undeclared keys of published models: read elsewhere, said again by a declared field, or left over from an ancestor.
_INERT_KEYS = """
    quantization_config gguf_quantization transformers_weights mtp_* tie_word_embeddings is_decoder
    full_attention_interval sliding_window_pattern max_window_layers original_max_position_embeddings
    intermediate_size perceiver_config pixel_shuffle_factor vision_soft_tokens_per_image
"""
_INERT_TOWER_KEYS = """
    tie_word_embeddings size max_image_size use_base_siglip vision_use_head projection_dim num_image_tokens vocab_size
"""
_PLAIN_DECODER = {
    "is_causal": True,
    "position_embedding_type": "rope",
    "rope_interleaved": False,
    "rope_traditional": False,
    "use_mrope": False,
    "output_gate_type": "swish",
    "activation_function": "swiglu",
    "full_attn_mod": 1,
    "interpolate_factor": 1,
}


class DeclaredConfig:
    def __init__(self, config: Any, read: set[str] | None = None) -> None:
        self._config = config
        self._read = set() if read is None else read
        self._layer_keys: tuple[str, ...] = ()

    def __getattr__(self, key: str) -> Any:
        if not _declares(self._config, key) and key not in _READ_IN_ANY_CONFIG:
            raise AttributeError(key)
        self._read |= {key, self._config.attribute_map.get(key, key)}
        return getattr(self._config, key)

    def of_layer(self, index: int, *keys: str) -> "DeclaredConfig":
        """For a family whose layers may differ in these keys."""
        self._layer_keys = keys
        return DeclaredConfig(self._config.per_layer_config[index], self._read)

    def refuse_unread_of_decoder(self, where: str, decoder: Architecture) -> None:
        self._refuse_unread_fields(where)
        keys = _undeclared(self._config)
        keys.get("head_dim")
        window = keys.get("sliding_window")
        if window and window < decoder.context_length and keys.get("use_sliding_window") is not False:
            raise unsupported(where, "sliding_window", window)
        fixed = _PLAIN_DECODER | _restatements(decoder) | {"hidden_act": vars(self._config).get("hidden_activation")}
        keys.refuse_unread(where, _INERT_KEYS, fixed, has_labels=True)

    def refuse_unread_of_video_model(self) -> None:
        """Older ones repeat their `text_config` at the top, where nothing reads it."""
        self._refuse_unread_fields("its config")
        text = self._config.text_config.to_dict()
        keys = _undeclared(self._config)
        rotation = Keys(keys.get("rope_parameters"))
        rotation.refuse_unread("its rope_scaling outside text_config", "type rope_type", text["rope_parameters"])
        fixed = _PLAIN_DECODER | text | text["rope_parameters"] | {"use_image_newline_parameter": True}
        keys.refuse_unread("its config", f"{_INERT_KEYS} vocab_size sliding_window", fixed, has_labels=True)

        tower = vars(self._config.vision_config)
        fixed = {"in_chans": 3, "spatial_patch_size": tower.get("patch_size"), "global_head_dim": tower.get("head_dim")}
        keys = _undeclared(self._config.vision_config)
        keys.get("head_dim")  # which Pixtral's config sets by itself
        keys.refuse_unread("its vision_config", _INERT_TOWER_KEYS, fixed, has_labels=True)

    def _refuse_unread_fields(self, where: str) -> None:
        """They may only have their defaults, with which each family is tested."""
        for changes in self._config.to_dict().get("per_layer_config", {}).values():
            for key in changes.keys() - self._layer_keys:
                raise unsupported(f"{where}'s per_layer_config", key, changes[key])
        defaults = {field.name: field.default for field in fields(self._config) if field.name not in self._read}
        values = Keys({key: getattr(self._config, key) for key in defaults})
        values.refuse_unread(where, f"{_INERT_FIELDS} {_FOLDED_FIELDS} {_TOWER_FIELDS}", defaults)


def _declares(config: Any, key: str) -> bool:
    return hasattr(type(config), key) or key in {*config.attribute_map, *config.attribute_map.values()}


def _undeclared(config: Any) -> Keys:
    return Keys({key: value for key, value in vars(config).items() if not _declares(config, key)})


def _restatements(decoder: Architecture) -> dict[str, Any]:
    """What other families' keys would say of this model."""
    attentions = decoder.blocks(AttentionSpec)
    stated: dict[str, Any] = {
        "layer_types": ["sliding_attention" if each.window else "full_attention" for each in attentions],
        "use_sliding_window": any(each.window for each in attentions),
        "attn_output_gate": any(each.has_gate for each in attentions),
        "layer_norm_eps": decoder.norm_eps,
    }
    stated |= dict.fromkeys(("use_qk_norm", "qk_layer_norms"), any(each.has_qk_norm for each in attentions))
    stated |= dict.fromkeys(("attention_bias", "qkv_bias"), "q_proj" in (decoder.biased_modules or ()))
    for experts in decoder.blocks(ExpertsSpec)[:1]:
        stated |= {"experts_per_token": experts.top_k, "expert_intermediate_size": experts.inner_size}
        stated |= {"norm_topk_prob": True}
    return stated
