"""Reads and checks a Serve config without loading any weights."""

from pathlib import Path

import yaml

from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.models.architecture import Architecture, read_architecture
from specdec.models.tokenizer import ModelTokenizer
from specdec.precision import Precision


def read_config(path: str | Path) -> ServerConfig:
    """The `args` of the one application in a Serve config file."""
    try:
        with open(path, "rb") as file:
            document = yaml.safe_load(file)
        match document:
            case {"applications": [{"args": args}]}:
                return ServerConfig.parse(args)
        raise ConfigError("expected `applications` to list one application, with `args`")
    except (OSError, yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}") from error


def precision_of(settings: WorkerConfig, architecture: Architecture) -> Precision:
    """A quantised checkpoint brings its own."""
    if not architecture.quantization:
        return settings.precision
    if "precision" in settings.model_fields_set and settings.precision != architecture.quantization:
        raise ConfigError(
            f"{settings.model} is quantised as {architecture.quantization} already, "
            f"so leave out `precision: {settings.precision}`"
        )
    return Precision.NF4


def check_model(config: ModelConfig) -> ModelTokenizer:
    """Refuses what only a model's small files can show to be wrong. Returns its tokenizer."""
    verifier, tokenizer = read_architecture(config.verifier.model), ModelTokenizer(config.verifier.model)
    if (config.context_length or 0) > verifier.context_length:
        raise ConfigError(
            f"{config.name}: context_length is {config.context_length}, past the model's {verifier.context_length}"
        )
    precision = precision_of(config.verifier, verifier)
    if config.drafter and config.drafter.is_self:
        if precision.weight_bits == 4 and config.drafter.precision not in (Precision.W4A8, Precision.W4A4):
            raise ConfigError(
                f"{config.name}: a self-drafter shares the verifier's 4-bit weights, so it is w4a8 or w4a4"
            )
    elif config.drafter:
        precision_of(config.drafter, read_architecture(config.drafter.model))
        if differences := tokenizer.token_map.items() ^ ModelTokenizer(config.drafter.model).token_map.items():
            token, token_id = min(differences, key=lambda entry: entry[::-1])
            raise ConfigError(
                f"{config.name}: the drafter {config.drafter.model} has another token map than the verifier: "
                f"only one of them has {token!r} as token {token_id}"
            )
    return tokenizer
