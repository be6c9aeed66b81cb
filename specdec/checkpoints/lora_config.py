"""What a PEFT adapter's config says. One that cannot be merged into the base model's weights is refused."""

import math
import re
from typing import Any

from specdec.architectures.keys import Keys
from specdec.errors import ConfigError

# The others, such as PiSSA and Astra, take their start out of the base model's weights.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Labels, what only training reads, and what the adapter's tensors show.
_INERT = """
    auto_mapping base_model_name_or_path task_type inference_mode lorap_* loraplus_* runtime_config
    megatron_config megatron_core qalora_group_size astra_config corda_config eva_config loftq_config lora_ga_config
    bias fan_in_fan_out modules_to_save
"""


class LoraSettings:
    def __init__(self, adapter: str, fields: dict[str, Any]) -> None:
        config = Keys(fields)
        kind = config.get("peft_type")
        if kind != "LORA":
            raise ConfigError(f"the adapter {adapter} has peft_type {kind!r}; only LORA is supported")
        start = config.get("init_lora_weights")
        if str(start or False).lower() not in _STARTS_THAT_KEEP_THE_BASE:
            raise ConfigError(
                f"the adapter {adapter} has init_lora_weights {start!r}, which may have changed the base model's "
                "weights: convert it to a plain LoRA with PEFT"
            )
        self.uses_dora = bool(config.get("use_dora"))
        self._is_rank_stabilized = config.get("use_rslora")
        self._ranks = config.get("rank_pattern"), config.get("r", 8)
        self._alphas = config.get("alpha_pattern"), config.get("lora_alpha", 8)
        self._targets = config.get("target_modules")
        self._excluded = config.get("exclude_modules") or []
        self._layers = config.get("layers_to_transform")
        self._layer_lists = config.get("layers_pattern") or r"[^.]*"
        self.keeps_tables_tied = bool(config.get("ensure_weight_tying"))
        self._tokens = config.get("trainable_token_indices")
        config.refuse_unread(f"the adapter {adapter}", _INERT)

    def rank(self, module: str) -> int:
        return _setting(module, *self._ranks)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _setting(module, *self._alphas) / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of a table that it replaces."""
        if not isinstance(self._tokens, dict):
            return self._tokens or []
        return next((tokens for name, tokens in self._tokens.items() if _is_among(module, [name])), [])

    def problem_with(self, module: str, rank: int) -> str | None:
        """Why PEFT would not use a pair of matrices that was saved for it."""
        if not self._adapts(module):
            return "target_modules, exclude_modules or layers_to_transform leaves it out"
        return None if rank == self.rank(module) else f"the adapter's config says rank {self.rank(module)}"

    def _adapts(self, module: str) -> bool:
        if self.keeps_tables_tied and module.endswith(("embed_tokens", "lm_head")):
            return True
        if _is_among(module, self._excluded):
            return False
        if self._targets in (None, "all-linear"):
            return True
        if self._layers in (None, []) or isinstance(self._targets, str) or module in self._targets:
            return _is_among(module, self._targets)
        place = re.search(rf"(?:^|\.)(?:{'|'.join(_listed(self._layer_lists))})\.(\d+)\.", module)
        return _is_among(module, self._targets) and place is not None and int(place[1]) in _listed(self._layers)


def _setting(module: str, by_pattern: dict[str, Any] | None, usual: Any) -> Any:
    for pattern, value in (by_pattern or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return usual


def _is_among(module: str, modules: str | list[str]) -> bool:
    """They are one regular expression, or the endings of their names."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
