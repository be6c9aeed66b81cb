"""Asks transformers what a model's small files say. That takes seconds, so `describe_model` caches the answer."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, TokenizersBackend

from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.disk_cache import json_digest
from specdec.checkpoints.files import TOKENIZER_FILES, is_gguf, model_folder, read_json
from specdec.checkpoints.formats.gguf.index import GGUF_SCORES
from specdec.errors import ConfigError
from specdec.text.description_fields import ModelDescription, TokenizerDescription
from specdec.text.generation_config import read_generation_config


def introspect(model: str) -> ModelDescription:
    architecture = read_architecture(model)
    defaults, suppressed = read_generation_config(model_folder(model), architecture.vocab_size)
    tokenizer = _describe_tokenizer(model)
    text_settings = [asdict(tokenizer), defaults, suppressed]
    if not architecture.vision_family:
        return ModelDescription(architecture, tokenizer, defaults, json_digest(text_settings), suppressed)

    # Imported here: transformers' vision code takes seconds more, which a text model need not wait.
    from specdec.models.vision.families import load_family

    vision = load_family(model)
    markers = tuple(sorted(set(vision.markers)))
    processor_settings = json.loads(vision.processor.to_json_string())
    return ModelDescription(
        architecture,
        tokenizer,
        defaults,
        digest=json_digest([text_settings, markers, processor_settings, vision.video_template]),
        suppressed_token_ids=suppressed,
        markers=markers,
        input_shape=json.dumps(vision.input_shape),
        num_tower_weights=vision.skeleton().num_parameters(),
    )


def _describe_tokenizer(model: str) -> TokenizerDescription:
    folder = model_folder(model)
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        raise ConfigError(f"{model}: tokenizer.json is missing")
    # A GGUF file's is complete as it is. For some families, transformers would put their usual rules in its place.
    loader: Any = TokenizersBackend if is_gguf(model) else AutoTokenizer
    try:
        # With mistral-common installed, transformers would pick a class that has no template and no `tokenizers` form.
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        backend = tokenizer.backend_tokenizer
        template = _chat_template(folder, tokenizer)
        end_token_ids = _end_token_ids(folder, tokenizer)
    except Exception as error:  # tokenizers raises a bare Exception for a file that it cannot parse
        raise ConfigError(f"{model}: the tokenizer does not load: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    scores = read_json(folder / GGUF_SCORES) if is_gguf(model) else {}
    return TokenizerDescription(backend.to_str(), template, tokenizer.special_tokens_map, end_token_ids, scores)


def _chat_template(folder: Path, tokenizer: Any) -> str | None:
    # Older video checkpoints keep the template that knows of media apart from their tokenizer's.
    processor_file = folder / "chat_template.json"
    if processor_file.is_file() and not (folder / "chat_template.jinja").is_file():
        template = read_json(processor_file)["chat_template"] or tokenizer.chat_template
    else:
        template = tokenizer.chat_template
    if not isinstance(template, dict):
        return template
    if "default" not in template or "tool_use" not in template:
        return template.get("default") or template.get("tool_use")
    # As in transformers, a request with tools gets the other one. Jinja drops a line break after a tag, and the last.
    with_tools, plain = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}"


def _end_token_ids(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    config: Any
    if (folder / "generation_config.json").is_file():
        config = GenerationConfig.from_pretrained(folder)
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    configured = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    token_ids = {*configured, tokenizer.eos_token_id}
    return tuple(sorted(int(token_id) for token_id in token_ids if token_id is not None))
