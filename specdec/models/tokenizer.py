"""A model's tokenizer, chat template and end tokens."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from specdec.errors import ConfigError, InvalidRequestError
from specdec.models.files import model_folder


class ModelTokenizer:
    def __init__(self, model: str) -> None:
        folder = model_folder(model)
        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise ConfigError(f"{model}: tokenizer.json is missing")
        try:
            self._full: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._template = _processor_template(folder) or self._full.chat_template
            defaults = _generation_defaults(folder)
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"{model}: the tokenizer does not load: {error}") from error
        self.backend: Tokenizer = self._full.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.token_map: dict[str, int] = self.backend.get_vocab()
        self.longest_token = max(map(len, self.token_map))
        ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
        self.end_token_ids = frozenset({*ends, self._full.eos_token_id} - {None})

        added = self.backend.get_added_tokens_decoder()
        self.control_token_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._reserved: set[str] = set()
        self.reserve(added[token_id].content for token_id in self.control_token_ids)

    def reserve(self, spellings: Iterable[str]) -> None:
        """Leaves these to the chat template, whether they are special tokens, other added tokens or mere text."""
        self._reserved.update(spellings)
        self._reserved_spelling = _any_of(self._reserved)
        self._reserved_initial = _any_of({spelling[0] for spelling in self._reserved})
        self.__dict__.pop("_literal", None)

    def encode(self, text: str) -> list[int]:
        return _encode(self.backend, text, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template: str | None = None, expand: Callable[[str], str] = str
    ) -> list[int]:
        """Only the template can produce control tokens: their spellings in a message stay text.

        `expand` rewrites the rendered prompt, in which it finds no reserved spelling that a message holds.
        """
        mark = secrets.token_hex(16)

        def hide(found: re.Match[str]) -> str:
            return f"{mark}{found[0].encode().hex()}."

        def disguise(value: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
            if isinstance(value, str):
                return self._reserved_spelling.sub(hide, value)
            # A spelling may be split over parts that the template joins.
            return [
                part | {"text": self._reserved_initial.sub(hide, part["text"])} if "text" in part else part
                for part in value
            ]

        disguised = [{key: disguise(value) for key, value in message.items()} for message in messages]
        text = expand(self._render(disguised, template or self._template))
        if mark not in text:
            return _encode(self.backend, text)
        token_ids = []
        for index, piece in enumerate(self._reserved_spelling.split(text)):
            piece = re.sub(rf"{mark}(\w+)\.", lambda found: bytes.fromhex(found[1]).decode(), piece)
            token_ids += _encode(self.backend if index % 2 else self._literal, piece)
        return token_ids

    def spell(self, token_id: int) -> str:
        return self.backend.decode([token_id], skip_special_tokens=False)

    def _render(self, messages: list[dict[str, Any]], template: str | dict[str, str] | None) -> str:
        if not template:
            raise InvalidRequestError("messages: this model has no chat template; send a prompt instead")
        chosen = template if isinstance(template, str) else None  # among several, transformers picks the default
        try:
            return self._full.apply_chat_template(
                messages, chat_template=chosen, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequestError(f"messages: the model's chat template refuses them: {error}") from error

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.backend.to_str())
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([AddedToken(spelling, special=True) for spelling in self._reserved & added])
        tokenizer.encode_special_tokens = True
        return tokenizer


def _processor_template(folder: Path) -> str | None:
    """Older video checkpoints keep the template that knows of media apart from their tokenizer's."""
    path = folder / "chat_template.json"
    if path.is_file() and not (folder / "chat_template.jinja").is_file():
        return json.loads(path.read_bytes())["chat_template"]
    return None


def _generation_defaults(folder: Path) -> Any:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return AutoConfig.from_pretrained(folder).get_text_config()


def _any_of(spellings: set[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    # The batch form lets other threads run meanwhile.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
