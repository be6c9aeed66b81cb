"""A model's tokenizer, chat template and end tokens. It needs no torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from specdec.errors import InvalidRequestError
from specdec.text.chat import Chat
from specdec.text.control_tokens import ControlTokens, encode_text, new_mark, unescape
from specdec.text.description import describe_model
from specdec.text.merges import ScoredMerges
from specdec.text.template_date import with_date

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRUCTURAL_TAG = re.compile(r"[<\[].*(tool|think|\|).*[>\]]", re.IGNORECASE)
_MAX_ERROR_CHARACTERS = 500


class ModelTokenizer:
    def __init__(self, model: str, own_template: str | None = None) -> None:
        description = describe_model(model)
        self.has_own_template = own_template is not None
        self.template = own_template or description.tokenizer.chat_template
        self._template_variables = description.tokenizer.special_tokens
        self.backend: Tokenizer = Tokenizer.from_str(description.tokenizer.backend_json)
        self.token_map: dict[str, int] = self.backend.get_vocab()
        self.longest_token = max(map(len, self.token_map))
        self.end_token_ids = frozenset(description.tokenizer.end_token_ids)
        scores = description.tokenizer.merge_scores
        self._merged: Callable[[list[int]], list[int]] = ScoredMerges(scores, self.token_map).redo if scores else list

        added = self.backend.get_added_tokens_decoder()
        self._control_spellings = {token_id: token.content for token_id, token in added.items() if token.special}
        self.control_token_ids = frozenset(self._control_spellings)
        tags = [token.content for token in added.values() if _STRUCTURAL_TAG.fullmatch(token.content)]
        reserved = [*self._control_spellings.values(), *description.markers]
        self._control_tokens = ControlTokens(self.backend, reserved, tags)
        # Those that llguidance keeps apart from text.
        self.tag_token_ids = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }

        self._added_token_ids = frozenset(added)
        self._last_token_id = max(self.token_map.values())
        # Decoders nest and come in many forms, so ask this one what it does.
        self._is_byte_level = self._decode_mid_text("Ġ") == " "
        self._has_byte_fallback = self._decode_mid_text("<0x41>") == "A"
        self._byte_of_character = _byte_level_alphabet()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._merged(encode_text(self.backend, text, add_special_tokens=add_special_tokens))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], template: str | None = None) -> list[int]:
        return self.encode_escaped(self.escape_chat(messages), template)

    def escape_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[dict[str, Any]] = (),
        variables: dict[str, Any] | None = None,
    ) -> Chat:
        """Only the template can produce control tokens: their spellings in these stay text.

        So do tags such as `<think>` and `<tool_call>`, except in the content of a system or assistant message.
        """
        mark = new_mark()
        escape = partial(self._control_tokens.escape, mark=mark)
        escaped = []
        for message in messages:
            is_trusted = message.get("role") in ("system", "assistant")
            # As transformers does, since a template would print "None".
            given = {key: value for key, value in message.items() if value is not None}
            escaped.append({k: escape(value, keeps_tags=is_trusted and k == "content") for k, value in given.items()})
        return Chat(mark, escaped, escape(list(tools)), escape(variables or {}))

    def encode_escaped(self, chat: Chat, template: str | None = None, expand: Callable[[str], str] = str) -> list[int]:
        """`expand` rewrites the rendered prompt, in which it finds no reserved spelling that a message holds."""
        prompt = self.render(chat, template)
        prompt += "".join(addition for ending, addition in chat.endings.items() if prompt.endswith(ending))
        token_ids = self._control_tokens.encode(expand(prompt), chat.mark, add_special_tokens=chat.add_special_tokens)
        return self._merged(token_ids)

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

    def render(self, chat: Chat, template: str | None = None) -> str:
        template = template or self.template
        if not template:
            raise InvalidRequestError("messages: this model has no chat template; send a prompt instead")
        template, date_variables = with_date(template, chat.today)
        try:
            prompts: Any = render_jinja_template(
                [chat.messages],
                tools=[*chat.tools] or None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **self._template_variables | chat.variables | date_variables,
            )[0]
        except Exception as error:  # a template is a program, and fails as one: TypeError, ZeroDivisionError...
            cause = unescape(str(error), chat.mark)[:_MAX_ERROR_CHARACTERS]
            raise InvalidRequestError(f"messages: the model's chat template refuses them: {cause}") from error
        return prompts[0]


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: a visible one is its Latin-1 character, and the others follow from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    invisible = sorted(set(range(0x100)) - set(visible))
    alphabet = {chr(byte): byte for byte in visible}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(invisible)}
