"""Checks a model's settings against its small files, without loading any weights."""

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from specdec.architectures.architecture import Architecture, Sharing
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.files import find_adapter, is_on_the_hub
from specdec.checkpoints.head_configs import is_head, read_head
from specdec.config import DrafterConfig, ModelConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.parallel.sharding import split
from specdec.plan.heads import colocate_head, has_head
from specdec.precision import Precision
from specdec.text.description import describe_model
from specdec.text.description_fields import ModelDescription


def read_architectures(config: ModelConfig) -> dict[str, Architecture]:
    """Of its checkpoints, by their names."""
    verifier = config.verifier.checkpoint
    found = {verifier: read_architecture(verifier)}
    if config.drafter and not config.drafter.is_self:
        drafter = config.drafter.checkpoint
        found[drafter] = read_head(drafter, verifier) if has_head(config) else read_architecture(drafter)
    return found


def check_model(config: ModelConfig) -> None:
    """Refuses what only a model's small files can show to be wrong."""
    try:
        for settings in config.verifier, config.drafter:
            if settings and settings.revision and not is_on_the_hub(settings.model):
                raise ConfigError(f"{settings.model} is on this machine, so leave out `revision`")
        if is_head(config.verifier.checkpoint):
            raise ConfigError(f"{config.verifier.model} is a draft head: give it as the `drafter` of its verifier")
        verifier = describe_model(config.verifier.checkpoint)
        _check_verifier(config, verifier.architecture)
        adapter_bytes(config)  # refuses those that cannot be served
        if config.chat_template:
            _check_template(config.chat_template)
        if config.drafter and config.drafter.translate_tokens and (config.drafter.is_self or has_head(config)):
            raise ConfigError(f"{config.drafter.model} has the verifier's tokens, so leave out `translate_tokens`")
        if config.drafter and has_head(config):
            # Each refuses what does not suit a head.
            colocate_head(config)
            read_head(config.drafter.checkpoint, config.verifier.checkpoint)
        elif config.drafter and not config.drafter.is_self:
            _check_drafter(config.drafter, verifier)
    except ConfigError as error:
        raise ConfigError(f"{config.name}: {error}") from error


def adapter_bytes(config: ModelConfig) -> dict[str, int]:
    """Of those that requests pick, by their names. Their weights have to be fetched for that."""
    if not config.adapters:
        return {}
    from specdec.checkpoints.adapters import check_adapter  # imports torch

    architecture = read_architecture(config.verifier.checkpoint)
    return {name: check_adapter(path, architecture) for name, path in config.adapters.items()}


def _check_template(template: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template  # takes a second

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template: line {error.lineno}: {error.message}") from None


def _check_verifier(config: ModelConfig, architecture: Architecture) -> None:
    """With its self-drafter, which runs on the same shards."""
    if config.context_length and config.context_length > architecture.context_length:
        raise ConfigError(f"context_length is {config.context_length}, past the model's {architecture.context_length}")
    _check_weights(config.verifier, architecture)
    is_quantized = architecture.weight_bits(config.verifier.precision) <= 8
    if config.drafter and config.drafter.is_self:
        sharing = architecture.sharing(config.verifier.precision, config.drafter.precision)
        if sharing is Sharing.SAME_WEIGHTS and config.drafter.precision not in (Precision.W4A8, Precision.W4A4):
            raise ConfigError("a self-drafter shares the verifier's 4-bit weights, so it is w4a8 or w4a4")
        is_quantized = is_quantized or config.drafter.precision.is_quantized
    split(architecture, config.verifier.tensor_parallel, is_quantized=is_quantized)


def _check_drafter(settings: DrafterConfig, verifier: ModelDescription) -> None:
    drafter = describe_model(settings.checkpoint)
    _check_weights(settings, drafter.architecture)
    is_quantized = drafter.architecture.weight_bits(settings.precision) <= 8
    split(drafter.architecture, settings.tensor_parallel, is_quantized=is_quantized)
    if not settings.translate_tokens:
        _check_token_maps(settings.checkpoint, drafter, verifier)
    elif drafter.architecture.vision_family:
        raise ConfigError(f"`translate_tokens` is for text models, and the drafter {settings.checkpoint} takes video")
    if verifier.input_shape and drafter.input_shape and verifier.input_shape != drafter.input_shape:
        raise ConfigError(
            f"the drafter {settings.checkpoint} turns a frame into other tokens than the verifier does; "
            "use a model of its family with the same frame size, a text model, or `self`"
        )


def _check_token_maps(drafter_name: str, drafter: ModelDescription, verifier: ModelDescription) -> None:
    if drafter.tokenizer.backend_json == verifier.tokenizer.backend_json:
        return
    drafter_tokens = _tokens(drafter)
    verifier_tokens = _tokens(verifier)
    # A fine-tune or a video model adds tokens to those of the model that it was made from.
    num_shared = min(len(drafter_tokens), len(verifier_tokens))
    differences = {(token_id, token) for token_id, token in verifier_tokens ^ drafter_tokens if token_id < num_shared}
    if differences:
        token_id, token = min(differences)
        raise ConfigError(
            f"the drafter {drafter_name} has another token map than the verifier: "
            f"only one of them has {token!r} as token {token_id}. "
            "If that is intended, set its `translate_tokens`"
        )


def _tokens(description: ModelDescription) -> set[tuple[int, str]]:
    token_map = Tokenizer.from_str(description.tokenizer.backend_json).get_vocab()
    return {(token_id, token) for token, token_id in token_map.items()}


def _check_weights(settings: WorkerConfig, architecture: Architecture) -> None:
    """With the adapter and the tower. A quantised checkpoint is never rounded again, so its bits must suit."""
    find_adapter(settings.base, settings.adapter)
    if settings.tower_precision and not architecture.vision_family:
        raise ConfigError(f"{settings.model} has no vision tower, so leave out `tower_precision`")
    saved_as = architecture.quantization
    precision = settings.precision
    if saved_as and architecture.is_quantized and "precision" in settings.model_fields_set:
        if architecture.precision(precision) is Precision.NF4:
            suits = precision == saved_as.name
        else:
            has_its_bits = saved_as.is_integer and precision.weight_bits == saved_as.bits
            suits = precision is Precision.FP32 or has_its_bits
        if not suits or (precision is Precision.NF4 and saved_as.is_integer):
            raise ConfigError(
                f"{settings.checkpoint} is quantised as {saved_as.name} already, so leave out `precision: {precision}`"
            )
