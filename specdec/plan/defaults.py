"""The config of a model that is given by its name alone, with a drafter that fits this machine."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.architectures.architecture import Sharing
from specdec.checkpoints.files import weight_files
from specdec.config import ModelConfig, ServerConfig, with_verifier_keys
from specdec.errors import ConfigError
from specdec.kernels.machine import available_memory
from specdec.plan.checks import check_model
from specdec.plan.memory import estimate, gib, weight_bytes
from specdec.precision import Precision
from specdec.text.description import describe_model

logger = logging.getLogger("specdec")

# Small models of the same makers, with the same tokenizer, by the maker and the name of the large one.
_SMALL_RELATIVES = {
    ("HuggingFaceTB", r"SmolLM2-.*-Instruct"): "SmolLM2-135M-Instruct",
    ("Qwen", r"Qwen2\.5-[\d.]+B-Instruct"): "Qwen2.5-0.5B-Instruct",
    ("Qwen", r"Qwen3-[\d.]+B"): "Qwen3-0.6B",
    ("meta-llama", r"Llama-3\.\d-\d+B-Instruct"): "Llama-3.2-1B-Instruct",
}
# The same, with another tokenizer.
_TRANSLATED_RELATIVES = {("HuggingFaceTB", r"SmolLM3-3B"): "SmolLM2-135M-Instruct"}
_MAX_RELATIVE_SIZE = 0.25  # of the verifier's bytes
_LEAST_CACHE_TOKENS = 8192  # that a drafter has to leave room for
_USABLE_SHARE = 0.9
_RAY_BYTES = 2 << 30

Settings = dict[str, Any]


def model_settings(model: str, /, *, downloads: bool = True, **keys: Any) -> Settings:
    """One entry of a config's `models`, with these keys. The verifier's may stand among them.

    The drafter is a model, a head, `self`, `mtp`, `none` or `auto`, or a mapping with that as its `model`.
    Only with `downloads` are the weights of a drafter that is picked here known to be at hand.
    """
    keys = {key: value for key, value in keys.items() if value is not None}
    drafter = _as_mapping(keys.pop("drafter", {}))
    verifier = {"model": model} | _as_mapping(keys.pop("verifier", {}))
    settings = with_verifier_keys({"name": model, "verifier": verifier} | keys)
    settings["verifier"] = _with_absolute_paths(settings["verifier"])
    if isinstance(adapters := settings.get("adapters"), dict):
        settings["adapters"] = {name: _absolute(str(path)) for name, path in adapters.items()}
    plain = settings | {"speculation": None}  # which may call for the drafter
    check_model(_parse(plain))

    choice = drafter.pop("model", "auto")
    if choice == "auto":
        settings |= _pick_drafter(plain, downloads)
    elif choice != "none":
        settings["drafter"] = {"model": choice, "placement": "colocated"}
    if "drafter" in settings:
        settings["drafter"] = _with_absolute_paths(settings["drafter"] | drafter)
    elif drafter:
        raise ConfigError(f"drafter.{min(drafter)} is set, but there is no drafter: name one with --drafter")
    check_model(_parse(settings))
    return settings


def free_memory() -> int:
    """Of the device that a worker would take."""
    if Path("/dev/nvidiactl").exists():
        import torch  # takes seconds

        if torch.cuda.is_available():
            return torch.cuda.get_device_properties(0).total_memory
    return _free_ram()


def _free_ram() -> int:
    return available_memory() - _RAY_BYTES


def _as_mapping(worker: Any) -> Settings:
    return dict(worker) if isinstance(worker, dict) else {"model": worker}


def _with_absolute_paths(worker: Settings) -> Settings:
    names = {key: worker.get(key) for key in ("model", "adapter") if worker.get(key) not in ("self", "mtp")}
    return worker | {key: _absolute(name) for key, name in names.items() if name and isinstance(name, str)}


def _absolute(name: str) -> str:
    """A path, for workers that start elsewhere. A file's link is not followed, since the hub's lead to bare hashes."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    return str(path.absolute()) if path.is_file() else name


def _pick_drafter(settings: Settings, downloads: bool) -> Settings:
    plain = _parse(settings)
    room = int(_USABLE_SHARE * (_free_ram() if plain.verifier.device == "cpu" else free_memory()))
    if _needed_bytes(plain) > room:
        logger.warning(
            "%s needs about %s GiB, and %s are free; --precision w8a8 or w4a8 takes less",
            *(plain.name, gib(_needed_bytes(plain)), gib(max(room, 0))),
        )
    reason = "no small relative is known, and a 4-bit copy would save too little"
    for candidate in _candidates(plain):
        drafter = {"drafter": candidate | {"placement": "colocated"}}
        config = _parse(settings | drafter)
        assert config.drafter
        try:
            check_model(config)
        except ConfigError as error:
            reason = f"{candidate['model']} cannot be used"
            logger.warning("%s as the drafter: %s", reason, error)
            continue
        if not config.drafter.is_self and weight_bytes(config.drafter) > _MAX_RELATIVE_SIZE * weight_bytes(
            config.verifier
        ):
            continue
        needed = _needed_bytes(config)
        description = "its own weights in 4 bits (self)" if config.drafter.is_self else config.drafter.model
        if needed > room:
            reason = f"{description} would take the total to {gib(needed)} of {gib(max(room, 0))} GiB"
            continue
        try:
            if downloads and not config.drafter.is_self:
                weight_files(config.drafter.checkpoint)
        except Exception as error:  # the hub's transports have kinds of their own, and nobody asked for this drafter
            reason = f"{description} could not be downloaded: {' '.join(str(error).split())}"
            break
        logger.info("drafter: %s; with a small cache, about %s of %s GiB", description, gib(needed), gib(room))
        return drafter
    logger.info("drafter: none (%s); drafts are still looked up in the text", reason)
    return {}


def _candidates(config: ModelConfig) -> Iterator[Settings]:
    """The best first."""
    model = config.verifier.model
    architecture = describe_model(config.verifier.checkpoint).architecture

    def matching(relatives: dict[tuple[str, str], str]) -> Iterator[str]:
        for (maker, name), relative in relatives.items():
            # Anyone may publish a quantised copy, under a name that holds the original's.
            pattern = f".*{name}.*" if architecture.quantization else f"{maker}/{name}"
            if re.fullmatch(pattern, model.partition("@")[0], re.IGNORECASE):
                yield f"{maker}/{relative}"

    # With 4 bits a small model makes far more wrong guesses, and with 8 hardly fewer.
    for relative in matching(_SMALL_RELATIVES):
        yield {"model": relative, "precision": Precision.W5A8.value}
    for relative in matching(_TRANSLATED_RELATIVES):
        yield {"model": relative, "precision": Precision.W5A8.value, "translate_tokens": True}
    precision = config.verifier.precision
    if (
        architecture.weight_bits(precision) >= 16
        or architecture.sharing(precision, Precision.W4A8) is Sharing.HIGH_NIBBLES
    ):
        yield {"model": "self"}


def _needed_bytes(config: ModelConfig) -> int:
    longest = config.context_length or describe_model(config.verifier.checkpoint).architecture.context_length
    context_length = min(_LEAST_CACHE_TOKENS, longest)
    return estimate(config.model_copy(update={"context_length": context_length}), "verifier").total


def _parse(settings: Settings) -> ModelConfig:
    try:
        return ServerConfig.parse({"models": [settings]}).models[0]
    except ConfigError as error:
        raise ConfigError(str(error).replace("models.0.", "")) from None
