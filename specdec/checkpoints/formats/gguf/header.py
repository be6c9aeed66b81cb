"""Turns a GGUF model's header into a checkpoint's small files."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gguf import GGUFEndian, GGUFReader, GGUFValueType, ReaderField, ReaderTensor

from specdec.architectures.architecture import Quantization
from specdec.architectures.keys import require_one_of
from specdec.checkpoints.formats.gguf.blocks import FLOAT_TYPES
from specdec.checkpoints.formats.gguf.families import FAMILIES, ROPE_TENSORS, Config, Family
from specdec.checkpoints.formats.gguf.index import CODE_BITS, GGUF_INDEX, GGUF_SCORES, Entry
from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.checkpoints.formats.gguf.tokenizer import build_tokenizer, scores_beyond_merges, tokenizer_config
from specdec.checkpoints.formats.gguf.vocabulary import Vocabulary
from specdec.errors import ConfigError

logger = logging.getLogger("specdec")

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_header(paths: Sequence[Path]) -> dict[str, str]:
    """The small files by name. `paths` are the parts of one model. The first has the metadata."""
    logger.info("reading the header of %s", paths[0].name)
    readers = [_open(path) for path in paths]
    try:
        return _small_files(dict(zip(paths, readers, strict=True)))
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


def _small_files(readers: dict[Path, GGUFReader]) -> dict[str, str]:
    first = next(iter(readers.values()))
    require_one_of("byte order", first.endianess.name, GGUFEndian.LITTLE.name)
    # The reader's own fields, and records of how the file was made, which may hold paths in any encoding.
    records = ("GGUF.", "quantize.", "split.")
    values = {key: _value(field) for key, field in first.fields.items() if not key.startswith(records)}
    metadata = Metadata(values)
    architecture = metadata["general.architecture"]
    metadata.one_of("general.type", "model")
    family = FAMILIES[metadata.one_of("general.architecture", *FAMILIES)]
    weights = []
    for path, reader in readers.items():
        for tensor in reader.tensors:
            is_rope = tensor.name in ROPE_TENSORS
            types = ["F32"] if is_rope else [*FLOAT_TYPES, *CODE_BITS]
            require_one_of(f"{tensor.name}'s type", tensor.tensor_type.name, *types)
            if is_rope:
                values[f"{architecture}.{tensor.name}"] = tensor.data.tolist()
            else:
                weights.append((path, tensor))

    config = family.config(metadata.section(architecture))
    index = dict(entry for path, tensor in weights for entry in _entries(path, tensor, family, config))
    if "model.embed_tokens.weight" not in index:
        raise ConfigError("the tensor token_embd.weight is missing")

    vocabulary = Vocabulary(metadata)
    config |= {
        "vocab_size": len(vocabulary.tokens),
        "tie_word_embeddings": "lm_head.weight" not in index,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": vocabulary.end_token_ids,
        "gguf_quantization": asdict(_quantization(index)),
    }
    files = {
        "config.json": json.dumps(config),
        "generation_config.json": json.dumps(_generation_config(metadata, vocabulary)),
        "tokenizer.json": build_tokenizer(metadata, vocabulary).to_str(),
        "tokenizer_config.json": json.dumps(tokenizer_config(metadata, vocabulary)),
        GGUF_SCORES: json.dumps(scores_beyond_merges(vocabulary)),
        GGUF_INDEX: json.dumps({name: asdict(entry) for name, entry in index.items()}),
    }
    metadata.check_all_read()
    return files


def _value(field: ReaderField) -> Any:
    # A float by its shortest spelling, so that 0.6 does not become 0.60000002.
    return float(str(field.parts[-1][0])) if field.types == [GGUFValueType.FLOAT32] else field.contents()


def _generation_config(metadata: Metadata, vocabulary: Vocabulary) -> Config:
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    return sampling | {
        "do_sample": metadata.get("general.sampling.temp", 1) > 0,
        "eos_token_id": vocabulary.end_token_ids,
        "suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens"),
    }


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
    bits_per_weight = 8 * sum(entry.num_bytes for entry in matrices) / counts.total()
    return Quantization(f"GGUF {main_type}", CODE_BITS.get(main_type, 16), bits_per_weight)
