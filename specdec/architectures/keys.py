"""Refuses the keys of a config that nothing has read, so that none is ignored by oversight.

Published configs are full of labels and training settings, under names that no list could hold. So a key that is not
known is judged by its name and its value, and passes only if neither speaks of arithmetic.
"""

import re
import reprlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from specdec.errors import ConfigError

# In any config: labels, the tokenizer's ids, settings for training, and those for other programs.
_INERT = """
    _* *_by *_dir *_path architectures auto_map model_type problem_type id2label label2id dataset* task*
    *token_id *token_ids tokenizer_* ignore_index
    *dropout* *pdrop *loss* *checkpointing* *jitter* *grad_norm init_* initializer_* label_smoothing* lr_* neftune_*
    optim* freeze_* pretraining_tp weight_decay *dtype bf16 fp16 use_bfloat16
    *_implementation *flash* *liger* base_model_*_plan keys_to_ignore_* output_hidden_states output_router_logits
    is_llama_config return_dict torchscript transformers.js_config unsloth* use_cache
"""
_PART_OF_A_MODEL = re.compile(
    r"att(n|ention)|norm|rope|rota|alibi|scal|multipl|factor(?!y)|bias|clip|clamp|window|spars|expert|moe|rout|logit"
    r"|mlp|ffn|head|layer|embed|resid|causal|mask|mixer|qk|quant|weight|(^|_)(pos|act|gat)"
    r"|(cap|capping|type|mode|style|kind|variant|method|func|function|fn|order|scheme)$"
)
# Every model here has these, so `false` or 0 is a change too.
_ALWAYS_IN_USE = re.compile(r"norm|rope|rotary|position|scal|multipl|factor|resid|causal|gated")
_BOOKKEEPING = re.compile(
    r"(^|[_.-])(version|revision|name|path|id|date|time|timestamp|created|authors?|tags?|languages?|licen[cs]e|notes?"
    r"|comments?|description|info|meta|metadata|(pre)?train(ed|er|ing)?|fine_?tun\w+|data|epochs?|steps?|seed"
    r"|lr|learning|batch|gradient|warmup|eval|wandb|len|length)($|[_.-])"
)


class Keys(dict[str, Any]):
    """A dict that remembers what it was asked for."""

    def __init__(self, values: Mapping[str, Any] | None) -> None:
        super().__init__(values or {})
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def unread(self, inert: str) -> dict[str, Any]:
        """`inert` lists those that are known to change nothing, with spaces between them and `*` for any text."""
        unread = {key: value for key, value in self.items() if key not in self._read}
        return {key: value for key, value in unread.items() if not any(fnmatchcase(key, p) for p in inert.split())}

    def refuse_unread(
        self, where: str, inert: str = "", fixed: Mapping[str, Any] | None = None, *, has_labels: bool = False
    ) -> None:
        """Each key of `fixed` may have that one value, which says what is done anyway.

        `has_labels` is for a config that people write their own remarks into, so that text is no cause by itself.
        """
        fixed = fixed or {}
        for key, value in self.unread(f"{_INERT} {inert}").items():
            is_label = has_labels and isinstance(value, str)
            is_change = value != fixed[key] if key in fixed else _may_change_arithmetic(key.lower(), value, is_label)
            if is_change and value is not None:
                raise unsupported(where, key, value)


def require_one_of(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ConfigError(f"{key} {value!r} is not supported, only {', '.join(map(str, supported))}")


def unsupported(where: str, key: str, value: object) -> ConfigError:
    return ConfigError(f"{where} sets {key} to {reprlib.repr(value)}, which is not supported")


def _may_change_arithmetic(key: str, value: object, is_label: bool) -> bool:
    if not value:
        return value == 0 and bool(_ALWAYS_IN_USE.search(key))
    return bool(_PART_OF_A_MODEL.search(key)) or not (is_label or _BOOKKEEPING.search(key))
