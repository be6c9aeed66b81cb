"""What a config may say of a draft head, and what follows for it."""

from specdec.checkpoints.head_configs import is_head
from specdec.config import DrafterConfig, ModelConfig, ServerConfig
from specdec.errors import ConfigError, SpecdecError


def has_head(config: ModelConfig) -> bool:
    return bool(config.drafter and not config.drafter.is_self and is_head(config.drafter.checkpoint))


def with_heads_colocated(config: ServerConfig) -> ServerConfig:
    return config.model_copy(update={"models": list(map(colocate_head, config.models))})


def colocate_head(config: ModelConfig) -> ModelConfig:
    """Only its files show that a drafter is a head. It reads the verifier's states, so it runs on its first rank."""
    drafter = config.drafter
    if not (drafter and has_head(config)):
        return config
    if drafter.placement == "replica" and "placement" in drafter.model_fields_set:
        raise ConfigError(f"the head {drafter.model} reads the verifier's states, so leave out `placement: replica`")
    if drafter.tensor_parallel > 1 or drafter.adapter or drafter.tower_precision:
        raise ConfigError(f"the head {drafter.model} has no tensor_parallel, adapter or tower_precision")
    try:
        colocated = DrafterConfig.parse(drafter.model_dump(exclude_unset=True) | {"placement": "colocated"})
    except SpecdecError as error:
        raise ConfigError(f"the head {drafter.model}: {error}") from None
    return config.model_copy(update={"drafter": colocated})
