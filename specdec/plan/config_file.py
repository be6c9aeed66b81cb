"""Reads a Serve config file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from specdec.checkpoints.configs import read_architecture
from specdec.config import ModelConfig, ServerConfig
from specdec.errors import ConfigError, UnknownModelError
from specdec.plan.serve_keys import check_keys
from specdec.plan.serve_names import check_names


class _Loader(yaml.SafeLoader):
    """Refuses a key that is written twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise ConfigError(f"line {key.start_mark.line + 1}: the key {key.value!r} is written twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def refuse_date(self, node: Any) -> None:
        """Serve turns a config into JSON, and would fail on a date without saying where."""
        raise ConfigError(f"line {node.start_mark.line + 1}: put the date {node.value} in quotes")


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.refuse_date)


def read_config(path: str | Path) -> ServerConfig:
    """The `args` of the one application in a Serve config file, with its router's `user_config` applied."""
    with _document(path) as document:
        return parse_serve_config(document)


def check_config_file(path: str | Path) -> ServerConfig:
    """Like `read_config`, but also checks what only Serve reads, which an engine in process has no use for."""
    with _document(path) as document:
        check_keys(document)
        config = parse_serve_config(document)
        check_names(document, config)
        return config


def parse_serve_config(document: Any) -> ServerConfig:
    match document:
        case {"applications": [{"args": args} as application]}:
            config = ServerConfig.parse(args)
        case _:
            raise ConfigError("expected `applications` to list one application, with `args`")
    deployments = application.get("deployments") or []
    if not isinstance(deployments, list):
        raise ConfigError("applications.0.deployments: expected a list")
    for deployment in deployments:
        match deployment:
            case {"name": "router", "user_config": user_config} if user_config:
                config = config.with_user_config(user_config)
    return config


def find_model(config: ServerConfig, name: str | None, *, needs_vision: bool = False) -> ModelConfig:
    """By its own name or an adapter's. With none, the first model that will do."""
    for model in config.models:
        if name:
            is_wanted = name in (model.name, *model.adapters)
        else:
            is_wanted = not needs_vision or read_architecture(model.verifier.checkpoint).vision_family is not None
        if is_wanted:
            return model
    wanted = f"model {name!r}" if name else "video model"
    raise UnknownModelError(f"the config has no {wanted}, only {', '.join(model.name for model in config.models)}")


@contextmanager
def _document(path: str | Path) -> Iterator[Any]:
    """The file's YAML. Errors about it, also those of the caller's block, get the file's name."""
    try:
        with open(path, "rb") as file:
            yield yaml.load(file, _Loader)
    except (OSError, yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}") from error
