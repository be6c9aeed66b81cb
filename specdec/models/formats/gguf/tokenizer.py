"""The tokenizer and chat template of a GGUF file."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS, convert_gguf_tokenizer

from specdec.models.families.common import require_one_of

Fields = Mapping[str, Any]  # the keys under `tokenizer.ggml`

# By `pre`, which names how text is split before the merges.
_SPLITS_AS_GPT2 = ("default", "gpt-2")
_SPLITS_DIGITS_FIRST = ("smollm", "starcoder", "refact")
_TAKES_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "falcon3", "tekken", "pixtral", "gpt-4o")
# A file names one end token, but a turn may end with any of these.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def build_tokenizer(architecture: str, fields: Fields, chat_template: str | None) -> PreTrainedTokenizerFast:
    require_one_of("tokenizer.ggml.model", fields["model"], "gpt2", "llama")
    is_byte_level = fields["model"] == "gpt2"
    if is_byte_level:
        backend = _byte_level(fields)
    else:
        backend, _ = convert_gguf_tokenizer(architecture, {**fields, "tokenizer_type": "llama"})
    token_ids = {name: fields.get(f"{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    special = {name: fields["tokens"][token_id] for name, token_id in token_ids.items() if token_id is not None}
    if fields.get("add_bos_token", not is_byte_level) and "bos_token" in special:
        backend.post_processor = processors.TemplateProcessing(
            single=[special["bos_token"], "$A"], special_tokens=[(special["bos_token"], token_ids["bos_token"])]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special)


def end_token_ids(fields: Fields) -> list[int]:
    named = {fields[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in fields}
    tokens = enumerate(zip(fields["tokens"], fields["token_type"], strict=True))
    return sorted(named | {index for index, (text, kind) in tokens if text in _END_TOKENS and kind != TokenType.NORMAL})


def _byte_level(fields: Fields) -> Tokenizer:
    """transformers' own would take a `pre` that it does not know for GPT-2's, and cut some control tokens up."""
    rule = fields.get("pre", "default")
    require_one_of("tokenizer.ggml.pre", rule, *_SPLITS_AS_GPT2, *_SPLITS_DIGITS_FIRST, *GGUF_PRE_TOKENIZER_SPLITS)
    tokens = list(zip(fields["tokens"], fields["token_type"], strict=True))
    vocabulary = {text: index for index, (text, kind) in enumerate(tokens) if kind != TokenType.UNUSED}
    merges = [tuple(merge.split(" ")) for merge in fields.get("merges", [])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule in _TAKES_WHOLE_WORDS))

    pattern = GGUF_PRE_TOKENIZER_SPLITS.get(rule)
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif rule in _SPLITS_DIGITS_FIRST:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    added = [(text, kind) for text, kind in tokens if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False, special=kind == TokenType.CONTROL) for text, kind in added]
    )
    return tokenizer
