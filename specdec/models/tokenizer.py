"""A model's tokenizer, chat template and end tokens."""

import re
import secrets
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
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
            has_defaults = (folder / "generation_config.json").is_file()
            defaults = (GenerationConfig if has_defaults else AutoConfig).from_pretrained(folder)
        except (OSError, ValueError) as error:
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
        spellings = sorted((added[token_id].content for token_id in self.control_token_ids), key=len, reverse=True)
        self._control_spelling = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        return _encode(self.backend, text, add_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Only the template can produce control tokens: their spellings in a message stay text."""
        mark = secrets.token_hex(16)

        def disguise(text: str) -> str:
            return self._control_spelling.sub(lambda found: f"{mark}{found[0].encode().hex()}.", text)

        text = self._render([{key: disguise(value) for key, value in message.items()} for message in messages])
        if mark not in text:
            return _encode(self.backend, text)
        token_ids = []
        for index, piece in enumerate(self._control_spelling.split(text)):
            piece = re.sub(rf"{mark}(\w+)\.", lambda found: bytes.fromhex(found[1]).decode(), piece)
            token_ids += [self.token_map[piece]] if index % 2 else _encode(self._literal, piece)
        return token_ids

    def spell(self, token_id: int) -> str:
        return self.backend.decode([token_id], skip_special_tokens=False)

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._full.chat_template:
            raise InvalidRequestError("messages: this model has no chat template; send a prompt instead")
        try:
            return self._full.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise InvalidRequestError(f"messages: the model's chat template refuses them: {error}") from error

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.backend.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    # The batch form lets other threads run meanwhile.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
