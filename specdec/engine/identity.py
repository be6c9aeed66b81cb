"""Tells whether two configs mean the same model, whatever the machine, the folder and the release."""

from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.disk_cache import json_digest
from specdec.checkpoints.files import is_gguf, model_folder
from specdec.checkpoints.sources import open_tensors
from specdec.config import ModelConfig
from specdec.protocol.fingerprint import deciding_settings

# A GGUF file holds all this itself.
_DESCRIBING_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
)


def model_digest(config: ModelConfig, weights: str | None = None) -> str:
    """Stored in batch outputs, so it must stay the same in later releases. `weights` is the digest of replaced ones."""
    checkpoint = config.verifier.checkpoint
    weights = weights or open_tensors(checkpoint, read_architecture(checkpoint), config.verifier.adapter).digest()
    folder = model_folder(checkpoint)
    patterns = () if is_gguf(checkpoint) else _DESCRIBING_FILES
    files = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    settings = deciding_settings(config, exclude_defaults=True)
    if config.verifier.tower_precision:
        settings["tower_precision"] = config.verifier.tower_precision
    return json_digest([weights, contents_digest(files), {key: value for key, value in settings.items() if value}])[:16]
