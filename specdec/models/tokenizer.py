"""A model's tokenizer, chat template and end tokens. It needs no torch."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from specdec.errors import InvalidRequestError
from specdec.models.control_tokens import ControlTokens, encode_text, unescape
from specdec.models.description import describe_model

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")
_MAX_ERROR_CHARACTERS = 500


class ModelTokenizer:
    def __init__(self, model: str, today: date | None = None) -> None:
        description = describe_model(model)
        self._template = description.tokenizer.chat_template
        self._template_variables = description.tokenizer.special_tokens
        if today and self._template:
            # transformers lets no function into a template, so each call is replaced by its result.
            self._template = _DATE_CALL.sub(lambda call: repr(today.strftime(call[2])), self._template)
            self._template_variables = self._template_variables | {"strftime_now": None}  # any other call fails
        self.backend: Tokenizer = Tokenizer.from_str(description.tokenizer.backend_json)
        self.token_map: dict[str, int] = self.backend.get_vocab()
        self.longest_token = max(map(len, self.token_map))
        self.end_token_ids = frozenset(description.tokenizer.end_token_ids)

        added = self.backend.get_added_tokens_decoder()
        self._control_spellings = {token_id: token.content for token_id, token in added.items() if token.special}
        self.control_token_ids = frozenset(self._control_spellings)
        self._control_tokens = ControlTokens(self.backend, [*self._control_spellings.values(), *description.markers])

        self._added_token_ids = frozenset(added)
        self._last_token_id = max(self.token_map.values())
        # Decoders nest and come in many forms, so ask this one what it does.
        self._is_byte_level = self._decode_mid_text("Ġ") == " "
        self._has_byte_fallback = self._decode_mid_text("<0x41>") == "A"
        self._byte_of_character = _byte_level_alphabet()

    def encode(self, text: str) -> list[int]:
        return encode_text(self.backend, text, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template: str | None = None, expand: Callable[[str], str] = str
    ) -> list[int]:
        """Only the template can produce control tokens: their spellings in a message stay text.

        `expand` rewrites the rendered prompt, in which it finds no reserved spelling that a message holds.
        """
        mark = secrets.token_hex(16)
        # As transformers does, since a template would print "None".
        given = [{key: value for key, value in message.items() if value is not None} for message in messages]
        prompt = self._render(self._control_tokens.escape(given, mark), template or self._template, mark)
        return self._control_tokens.encode(expand(prompt), mark)

    def spell(self, token_id: int) -> str:
        return self.backend.decode([token_id], skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character. Empty for an unused id."""
        token = self.backend.id_to_token(token_id) if 0 <= token_id <= self._last_token_id else None
        if token is None:
            return b""
        if token_id in self.control_token_ids:
            return self._control_spellings[token_id].encode()
        if self._is_byte_level:
            # An added token is spelled as text, not in the alphabet of bytes.
            if token_id in self._added_token_ids or not set(token) <= self._byte_of_character.keys():
                return token.encode()
            return bytes(self._byte_of_character[character] for character in token)
        fallback = _FALLBACK_BYTE.fullmatch(token)
        if fallback and self._has_byte_fallback:
            return bytes.fromhex(fallback[1])
        return self._decode_mid_text(token).encode()

    def _decode_mid_text(self, token: str) -> str:
        decoder = self.backend.decoder
        if decoder is None:
            return f" {token}"  # tokenizers then joins tokens with spaces
        # After a letter, since a decoder may drop the space before the first word.
        return decoder.decode(["a", token]).removeprefix("a")

    def _render(self, messages: list[dict[str, Any]], template: str | None, mark: str) -> str:
        if not template:
            raise InvalidRequestError("messages: this model has no chat template; send a prompt instead")
        try:
            prompts: Any = render_jinja_template(
                [messages], chat_template=template, add_generation_prompt=True, **self._template_variables
            )[0]
        except Exception as error:  # a template is a program, and fails as one: TypeError, ZeroDivisionError...
            cause = unescape(str(error), mark)[:_MAX_ERROR_CHARACTERS]
            raise InvalidRequestError(f"messages: the model's chat template refuses them: {cause}") from error
        return prompts[0]


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: a visible one is its Latin-1 character, and the others follow from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    invisible = sorted(set(range(0x100)) - set(visible))
    alphabet = {chr(byte): byte for byte in visible}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(invisible)}
