"""A GGUF file's keys. One that nothing has read is refused, unless it is known to change no token and no logit."""

import re
from collections.abc import Mapping
from typing import Any

from specdec.architectures.keys import require_one_of
from specdec.errors import ConfigError

# In these two tables `model` stands for the architecture's name.
_WITHOUT_EFFECT = re.compile(
    r"""
    general\.(?!sampling\.).* | (imatrix|training)\..*
    # These tune a sampler that `_NEUTRAL` keeps off.
    | general\.sampling\.(xtc_threshold|mirostat_tau|mirostat_eta)
    # The tensors' shapes say the same, and a tensor that we have no use for is refused.
    | model\.(vocab_size|expert_shared_feed_forward_length|(ssm|vision|mm)\..*)
    # For embeddings, images, norms of another kind, or the record.
    | model\.(pooling_type|deepstack_mapping|attention\.layer_norm_epsilon|rope\.scaling\.finetuned)
    # Converters write these, but llama.cpp's SentencePiece and byte-level tokenizers encode without them.
    | tokenizer\.(huggingface\.json|chat_templates|chat_template\..*)
    | tokenizer\.ggml\.(
        \w+_token_id | add_sep_token | token_type_count | pre | scores | merges | add_space_prefix | clean_spaces
        | normalizer\.nfc | metaspace\.prepend_scheme
    )
    """,
    re.VERBOSE,
)
# What a key may hold where the family does not read it.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "general.sampling.mirostat": (0,),
    "general.sampling.penalty_last_n": (-1, 64),
    "general.sampling.xtc_probability": (0,),
    "model.attention.causal": (True,),
    "model.attention.clamp_kqv": (0,),
    "model.attention.max_alibi_bias": (0,),
    "model.attention.sliding_window": (0,),
    "model.attn_logit_softcapping": (0,),
    "model.final_logit_softcapping": (0,),
    "model.expert_count": (0,),
    "model.expert_used_count": (0,),
    "model.expert_gating_func": (1,),  # softmax
    "model.expert_group_count": (0, 1),
    "model.expert_group_used_count": (0, 1),
    "model.nextn_predict_layers": (0,),
    "model.norm_top_k_prob": (True,),  # Ollama's
    "model.rope.scaling.yarn_beta_fast": (32,),
    "model.rope.scaling.yarn_beta_slow": (1,),
    "model.rope.scaling.yarn_ext_factor": (1,),
    "model.rope.scaling.yarn_truncate": (True,),
    "tokenizer.ggml.add_cls_token": (False,),
    "tokenizer.ggml.add_mask_token": (False,),
    "tokenizer.ggml.add_padding_token": (False,),
    "tokenizer.ggml.add_unknown_token": (False,),
    "tokenizer.ggml.normalizer.lowercase": (False,),
    "tokenizer.ggml.normalizer.strip_accents": (False,),
    "tokenizer.ggml.remove_extra_whitespaces": (False,),
}


class Metadata:
    def __init__(self, values: Mapping[str, Any], prefix: str = "", read: set[str] | None = None) -> None:
        self._values = values
        self._prefix = prefix
        self._read = set() if read is None else read

    def section(self, name: str) -> "Metadata":
        return Metadata(self._values, f"{self._prefix}{name}.", self._read)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(self._prefix + key)
        return self._values.get(self._prefix + key, default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ConfigError(f"its metadata lacks {self._prefix}{key}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """One that a file may also give layer by layer."""
        value = self[key] if default is None else self.get(key, default)
        sizes = set(value) if isinstance(value, list) else {value}
        if len(sizes) != 1:
            raise ConfigError(f"{self._prefix}{key} differs between layers, which is not supported")
        return sizes.pop()

    def one_of(self, key: str, default: object, *others: object) -> Any:
        value = self.get(key, default)
        require_one_of(self._prefix + key, value, default, *others)
        return value

    def check_all_read(self) -> None:
        architecture = self["general.architecture"]
        unknown = []
        for key in sorted(self._values.keys() - self._read):
            section, dot, rest = key.partition(".")
            generic = f"model{dot}{rest}" if section == architecture else key
            # Publishers sign their files with texts under their own names.
            is_note = section not in (architecture, "general", "tokenizer") and isinstance(self._values[key], str)
            if generic in _NEUTRAL:
                self.one_of(key, *_NEUTRAL[generic])
            elif not (is_note or _WITHOUT_EFFECT.fullmatch(generic)):
                unknown.append(key)
        if unknown:
            raise ConfigError(f"it holds {', '.join(unknown)}, which may change the reply and is not supported")
