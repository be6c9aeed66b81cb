"""Finds the model that a command means: one of a config, or a hub id or a folder."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import specdec
from specdec.cli.fields import given
from specdec.cli.options import DEFAULT_CONFIG
from specdec.config import Limits, ModelConfig, ServerConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.validation import quote

_TEXT_KEYS = ("name", "model", "revision", "adapter", "chat_template")  # even if they look like numbers


def is_config(target: str) -> bool:
    from specdec.checkpoints.files import is_gguf

    path = Path(target)
    if is_gguf(target):
        return False
    return not path.is_dir() and (path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".json"))


def check_default_config(target: str, alternative: str) -> None:
    """Only a checkout has it."""
    if target == str(DEFAULT_CONFIG) and not DEFAULT_CONFIG.exists():
        raise ConfigError(f"there is no {DEFAULT_CONFIG} here: {alternative}")


class ModelOptions:
    """The flags that set a model's keys, and what `--set` assigns."""

    def __init__(self, assignments: list[str] | None = None, **flags: Any) -> None:
        self.keys = given(**flags)
        self._flags = [name.replace("_", "-") for name in self.keys] + (["set"] if assignments else [])
        for assignment in assignments or ():
            self._assign(assignment)

    def refuse_with_a_config(self) -> None:
        for flag in self._flags:
            raise ConfigError(f"--{flag} goes with a hub id or a folder; for a model of a config, edit the config")

    def _assign(self, assignment: str) -> None:
        key, equals, text = assignment.partition("=")
        *parents, last = path = key.strip().replace("-", "_").split(".")
        if parents[:1] == ["adapters"]:  # the rest is a name
            parents, last = ["adapters"], key.strip().partition(".")[2]
        if not equals or not all(path):
            raise ConfigError(f"--set takes KEY=VALUE, such as verifier.revision=abc, and not {quote(assignment)}")
        if path[0] not in ModelConfig.model_fields.keys() | WorkerConfig.model_fields.keys() - {"model"}:
            raise ConfigError(f"--set: a model has no key {quote(path[0])}, only {', '.join(ModelConfig.model_fields)}")
        if parents == ["verifier"] and last != "model" and last in WorkerConfig.model_fields:
            parents = []  # where its flag puts it
        holder = self.keys
        for parent in parents:
            if parent == "drafter" and isinstance(holder.get(parent), str):
                holder[parent] = {"model": holder[parent]}
            holder = holder.setdefault(parent, {})
            if not isinstance(holder, dict):
                raise ConfigError(f"--set {key}: {parent} is set already")
        if last in holder:
            raise ConfigError(f"--set {key}: it is set already")
        holder[last] = text if last in _TEXT_KEYS or parents == ["adapters"] else _value(text)


def _value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


@dataclass
class Models:
    """A command's `--config`, and its options for a model that no config has."""

    path: Path | None
    options: ModelOptions = field(default_factory=ModelOptions)

    def find(self, name: str | None, *, needs_vision: bool = False, needs_drafter: bool = True) -> ModelConfig:
        from specdec.checkpoints.files import is_gguf
        from specdec.plan.config_file import find_model
        from specdec.plan.defaults import model_settings

        is_checkpoint = name and ("/" in name or Path(name).is_dir() or is_gguf(name) or not self._config)
        if name and is_checkpoint and not self.is_configured(name) and not self.path:
            keys = self.options.keys if needs_drafter else self.options.keys | {"drafter": "none"}
            return ModelConfig.parse(model_settings(name, **keys))
        if not self._config:
            raise ConfigError(f"there is no {DEFAULT_CONFIG} here: give --model a hub id or a folder, or give --config")
        self.options.refuse_with_a_config()
        return find_model(self._config, name, needs_vision=needs_vision)

    def is_configured(self, name: str) -> bool:
        return self._config is not None and any(name in (model.name, *model.adapters) for model in self._config.models)

    def load(self, model: ModelConfig) -> "specdec.Engine":
        hosts = self._config.media_hosts if self._config else None
        return specdec.Engine(**model.model_dump(exclude_unset=True), limits=self.limits, media_hosts=hosts)

    @property
    def limits(self) -> Limits:
        return self._config.limits if self._config else Limits()

    @cached_property
    def _config(self) -> ServerConfig | None:
        from specdec.plan.config_file import read_config

        return read_config(self.path or DEFAULT_CONFIG) if self.path or DEFAULT_CONFIG.exists() else None
