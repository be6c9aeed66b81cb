"""A GGUF file's tokens and their roles, with the defaults and the repairs that llama.cpp applies on load."""

import re

from gguf import TokenType

from specdec.architectures.keys import require_one_of
from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.errors import ConfigError

# Whatever their types say, these end a reply.
_END_TOKENS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
# For filling in the middle. Where a file names no token for a role, one of these spellings has it.
_FIM_TOKENS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
        "<｜fim▁begin｜>",  # noqa: RUF001
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
        "<｜fim▁hole｜>",  # noqa: RUF001
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
        "<｜fim▁end｜>",  # noqa: RUF001
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# By `tokenizer.ggml.model`: the ids in Llama's vocabulary, and in Falcon's.
_DEFAULT_ROLES = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.fields = fields = metadata.section("tokenizer.ggml")
        require_one_of("tokenizer.ggml.model", fields["model"], *_DEFAULT_ROLES)
        self.is_byte_level = fields["model"] == "gpt2"
        self.tokens: list[str] = [text or f"[EMPTY_{index}]" for index, text in enumerate(fields["tokens"])]
        self.ids = {text: index for index, text in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            twin = next(text for index, text in enumerate(self.tokens) if self.ids[text] != index)
            raise ConfigError(f"tokenizer.ggml.tokens holds {twin!r} twice")
        types = fields.get("token_type") or [TokenType.NORMAL] * len(self.tokens)
        self.types = [TokenType.CONTROL if kind == TokenType.UNKNOWN else kind for kind in types[: len(self.tokens)]]

        self.roles = self._named_roles()
        end_ids = {self.ids[text] for text in self._end_spellings(metadata["general.architecture"])}
        for role, spellings in _FIM_TOKENS.items():
            found = [self.ids[text] for text in spellings if text in self.ids]
            if found and role not in self.roles:
                self.roles[role] = found[0]
                self.types[found[0]] = TokenType.CONTROL
        # A template spells these two, so each must be found whole. Some files name a comma, which stays text.
        spelled = {self.roles[role] for role in ("bos", "eos") if role in self.roles}
        for token_id in end_ids | {token_id for token_id in spelled if re.fullmatch("<.+>", self.tokens[token_id])}:
            self.types[token_id] = TokenType.CONTROL
        end_ids.update(fields.get("eos_token_ids", []))  # Ollama's
        self.end_token_ids = sorted(end_ids | {self.roles[role] for role in _END_ROLES if role in self.roles})

    def _named_roles(self) -> dict[str, int]:
        # In another vocabulary a default id may be a comma, which begins and ends nothing.
        roles = {
            role: token_id
            for role, token_id in _DEFAULT_ROLES[self.fields["model"]].items()
            if token_id < len(self.tokens)
            and (self.types[token_id] == TokenType.CONTROL or self.tokens[token_id] in ("<s>", "</s>"))
        }
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding", *_FIM_TOKENS):
            key = f"{role}_token_id"
            token_id = self.fields.get(f"{_OLDER_ROLES.get(role, role)}_token_id", self.fields.get(key, -1))
            if 0 <= token_id < len(self.tokens):
                roles[role] = token_id
            elif role in ("bos", "eos") and self.fields.get(key) is not None:
                raise ConfigError(f"tokenizer.ggml.{key} is {token_id}, but there are {len(self.tokens)} tokens")
        return roles

    def _end_spellings(self, architecture: str) -> set[str]:
        spellings = _END_TOKENS & self.ids.keys()
        if spellings >= {"<|return|>", "<|call|>"} or spellings >= {"<|flush|>", "<|calls|>"}:
            spellings.discard("<|end|>")  # which then only ends a channel
        if architecture == "gemma3" or "<|tool_response>" in spellings:
            spellings.discard("</s>")  # one of Gemma's tokens for HTML
        return spellings
