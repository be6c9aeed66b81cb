"""Writes a GGUF model's header out as a checkpoint's small files."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gguf import GGUFReader, GGUFValueType, ReaderTensor

from specdec.errors import ConfigError
from specdec.models.architecture import Quantization
from specdec.models.families.common import require_one_of
from specdec.models.files import GGUF_INDEX
from specdec.models.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from specdec.models.formats.gguf.families import FAMILIES, Config, Family, Metadata
from specdec.models.formats.gguf.tensors import Entry
from specdec.models.formats.gguf.tokenizer import build_tokenizer, end_token_ids

logger = logging.getLogger("specdec")

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def write_small_files(paths: Sequence[Path], folder: Path) -> None:
    """`paths` are the parts of one model. The first has the metadata."""
    logger.info("reading the header of %s", paths[0].name)
    readers = [_open(path) for path in paths]
    try:
        _write(dict(zip(paths, readers, strict=True)), folder)
    except ConfigError as error:
        raise ConfigError(f"{paths[0]}: {error}") from error
    except Exception as error:  # tokenizers raises a bare Exception for merges that do not fit the tokens
        raise ConfigError(f"{paths[0]}: its metadata is inconsistent: {error!r}") from error


def _open(path: Path) -> GGUFReader:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ConfigError(f"{path} is not a GGUF file: it does not start with GGUF")
    try:
        return GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        cause = "holds a type that is not supported" if "not a valid" in str(error) else "is damaged or incomplete"
        raise ConfigError(f"{path} {cause}: {error}") from error


def _write(readers: dict[Path, GGUFReader], folder: Path) -> None:
    first = next(iter(readers.values()))
    general = _section(first, "general")
    architecture = general["architecture"]
    require_one_of("general.type", general.get("type", "model"), "model")
    require_one_of("general.architecture", architecture, *FAMILIES)
    family = FAMILIES[architecture]
    tensors = [(path, tensor) for path, reader in readers.items() for tensor in reader.tensors]
    for _, tensor in tensors:
        require_one_of(f"{tensor.name}'s type", tensor.tensor_type.name, *FLOAT_TYPES, *BLOCK_TYPES)

    metadata = _section(first, architecture)
    rope_factors = {t.name.removesuffix(".weight"): t.data.tolist() for _, t in tensors if t.name.startswith("rope_")}
    config = family.config(Metadata(metadata | rope_factors))
    weights = [(path, tensor) for path, tensor in tensors if not tensor.name.startswith("rope_")]
    index = dict(entry for path, tensor in weights for entry in _entries(path, tensor, family, config))
    if "model.embed_tokens.weight" not in index:
        raise ConfigError("the tensor token_embd.weight is missing")

    vocabulary = _section(first, "tokenizer.ggml")
    config |= {
        "vocab_size": len(vocabulary["tokens"]),
        "tie_word_embeddings": "lm_head.weight" not in index,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": end_token_ids(vocabulary),
        "gguf_quantization": asdict(_quantization(index)),
    }
    sampling = {name: general.get(f"sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    generation = sampling | {"eos_token_id": config["eos_token_id"], "do_sample": True}
    template = first.get_field("tokenizer.chat_template")
    build_tokenizer(architecture, vocabulary, template and template.contents()).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / GGUF_INDEX).write_text(json.dumps({name: asdict(entry) for name, entry in index.items()}))


def _section(reader: GGUFReader, prefix: str) -> Metadata:
    values = Metadata()
    for key, field in reader.fields.items():
        if key.startswith(f"{prefix}."):
            is_float = field.types == [GGUFValueType.FLOAT32]
            # By its shortest spelling, so that 0.6 does not become 0.60000002.
            value: Any = float(str(field.parts[-1][0])) if is_float else field.contents()
            values[key.removeprefix(f"{prefix}.")] = value
    return values


def _entries(path: Path, tensor: ReaderTensor, family: Family, config: Config) -> Iterator[tuple[str, Entry]]:
    name = family.tensor_name(tensor.name)
    shape = tensor.shape.tolist()[::-1]
    entry = Entry(str(path), int(tensor.data_offset), int(tensor.n_bytes), tensor.tensor_type.name, shape)
    if "{}" in name:
        size = entry.num_bytes // shape[0]
        for expert in range(shape[0]):
            offset = entry.offset + expert * size
            yield name.format(expert), replace(entry, offset=offset, num_bytes=size, shape=shape[1:])
    elif family.pairs_channels and ".q_proj." in name:
        yield name, replace(entry, paired_heads=config["num_attention_heads"])
    elif family.pairs_channels and ".k_proj." in name:
        yield name, replace(entry, paired_heads=config["num_key_value_heads"])
    else:
        yield name, replace(entry, excess=family.norm_excess if name.endswith("norm.weight") else 0)


def _quantization(index: dict[str, Entry]) -> Quantization:
    matrices = [entry for name, entry in index.items() if name.startswith("model.layers.") and len(entry.shape) == 2]
    counts: Counter[str] = Counter()
    for entry in matrices:
        counts[entry.type] += math.prod(entry.shape)
    [(main_type, _)] = counts.most_common(1)
    bits = BLOCK_TYPES[main_type].bits if main_type in BLOCK_TYPES else 16
    bits_per_weight = 8 * sum(entry.num_bytes for entry in matrices) / counts.total()
    return Quantization(f"GGUF {main_type}", bits, bits_per_weight)
