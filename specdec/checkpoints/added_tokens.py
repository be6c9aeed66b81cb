"""The small files of a model whose adapter has added tokens, or has resized the vocabulary."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from specdec.checkpoints.disk_cache import cached_folder
from specdec.errors import ConfigError

_TABLE = re.compile(r".*\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer|\.modules_to_save)?\.weight")
_TOKENIZER = ("tokenizer", "special_tokens_map", "added_tokens", "vocab", "merges")

Files = dict[str, str]  # texts by their names


def with_added_tokens(model_files: list[Path], adapter_files: list[Path], weights: Path) -> Path | None:
    """A folder in the cache, with the adapter's tokenizer and its number of rows. None if the model's own will do."""

    def make() -> Files:
        try:
            return _combine(_texts(model_files), _texts(adapter_files), weights)
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"a file in {weights.parent} or of its model is damaged or incomplete: {error}"
            ) from error

    paths = [*sorted(model_files), *sorted(adapter_files), weights]
    folder = cached_folder([(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in paths], make)
    return folder if (folder / "config.json").is_file() else None


def _combine(model: Files, adapter: Files, weights: Path) -> Files:
    if "config.json" not in model:
        return {}
    config = json.loads(model["config.json"])
    decoder = config.get("text_config") or config
    rows = _table_rows(weights) or decoder.get("vocab_size")
    growth = rows - decoder["vocab_size"] if "vocab_size" in decoder else 0
    has_tokenizer = "tokenizer.json" in adapter
    if growth > 0 and not has_tokenizer:
        raise ConfigError(f"{weights} adds {growth} tokens, but no tokenizer.json lies beside it")
    new_tokens = _added_tokens(adapter) - _added_tokens(model) if has_tokenizer else None
    if not growth and not new_tokens:
        return {}

    if rows:
        decoder["vocab_size"] = rows
    files = model | {"config.json": json.dumps(config)}
    if not has_tokenizer:
        return files
    has_template = "chat_template.jinja" in adapter or _tokenizer_config(adapter).get("chat_template")
    replaced = (*_TOKENIZER, "chat_template") if has_template else _TOKENIZER
    kept = {name: text for name, text in files.items() if not name.startswith(replaced)}
    return kept | {name: text for name, text in adapter.items() if name.startswith(replaced)}


def _texts(paths: list[Path]) -> Files:
    return {path.name: path.read_text("utf-8-sig", "replace") for path in paths if path.name != "tokenizer.model"}


def _table_rows(weights: Path) -> int | None:
    with safe_open(weights, "np") as file:
        names = file.keys()
        return next((file.get_slice(name).get_shape()[0] for name in names if _TABLE.fullmatch(name)), None)


def _added_tokens(files: Files) -> set[str]:
    tokens = json.loads(files.get("tokenizer.json", "{}")).get("added_tokens", [])
    tokens += _tokenizer_config(files).get("added_tokens_decoder", {}).values()
    return {token["content"] for token in tokens}


def _tokenizer_config(files: Files) -> dict[str, Any]:
    return json.loads(files.get("tokenizer_config.json", "{}"))
