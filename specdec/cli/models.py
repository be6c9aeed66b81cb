"""Finds the model that a command means: one of a config, or a hub id or a folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import specdec
from specdec.cli.options import DEFAULT_CONFIG
from specdec.config import Limits, ModelConfig, ServerConfig
from specdec.errors import ConfigError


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


def refuse_with_a_config(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            flag = name.replace("_", "-")
            raise ConfigError(f"--{flag} goes with a hub id or a folder; for a model of a config, edit the config")


@dataclass
class Models:
    """A command's `--config`, `--drafter`, `--precision` and `--adapter`."""

    path: Path | None
    drafter: str | None = None
    precision: str | None = None
    adapter: str | None = None

    def find(self, name: str | None, *, needs_vision: bool = False, needs_drafter: bool = True) -> ModelConfig:
        from specdec.checkpoints.files import is_gguf
        from specdec.plan.config_file import find_model
        from specdec.plan.defaults import model_settings

        is_checkpoint = name and ("/" in name or Path(name).is_dir() or is_gguf(name) or not self._config)
        if name and is_checkpoint and not self.is_configured(name) and not self.path:
            drafter = self.drafter if needs_drafter else "none"
            settings = model_settings(name, drafter=drafter, precision=self.precision, adapter=self.adapter)
            return ModelConfig.parse(settings)
        if not self._config:
            raise ConfigError(f"there is no {DEFAULT_CONFIG} here: give --model a hub id or a folder, or give --config")
        refuse_with_a_config(drafter=self.drafter, precision=self.precision, adapter=self.adapter)
        return find_model(self._config, name, needs_vision=needs_vision)

    def is_configured(self, name: str) -> bool:
        return self._config is not None and any(model.name == name for model in self._config.models)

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
