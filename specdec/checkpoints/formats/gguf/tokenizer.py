"""Builds the tokenizer that gives llama.cpp's tokens for a GGUF file."""

import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as SPLITS

from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.checkpoints.formats.gguf.vocabulary import Vocabulary

_SPACE = "▁"  # as SentencePiece spells it
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"  # GPT-2's


class Pre(NamedTuple):
    """What `tokenizer.ggml.pre` stands for."""

    splits: tuple[str, ...]  # each cuts the pieces of the one before
    takes_whole_words: bool = False  # that are tokens, without merging
    adds_bos: bool = False  # unless `add_bos_token` says otherwise


_PRES = {
    name: pre
    for names, pre in {
        "default": Pre((r"[\p{P}$+<=>^~|]+", _WORDS, r"\p{N}+", "[0-9]{3}")),
        "gpt-2": Pre((_WORDS,)),
        "smollm starcoder refact": Pre((r"\p{N}", _WORDS)),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Pre((SPLITS["llama3"],), True, True),
        "dbrx smaug-bpe": Pre((SPLITS["llama3"],)),
        "tekken pixtral": Pre((SPLITS["tekken"],), True, True),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez": Pre((SPLITS["qwen2"],)),
        "qwen35": Pre((SPLITS["qwen35"],)),
        "gpt-4o llama4 kanana2 talkie minimax-m2": Pre((SPLITS["gpt-4o"],)),
    }.items()
    for name in names.split()
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATES = {"default": "", "tool_use": ".tool_use"}


def build_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    fields = vocabulary.fields
    pieces = dict(enumerate(vocabulary.tokens))
    # Padding at the end is left out, as in the original. A gap further up would break llguidance.
    while vocabulary.types[len(pieces) - 1] == TokenType.UNUSED:
        pieces.popitem()
    if vocabulary.is_byte_level:
        pre = _PRES[fields.one_of("pre", *_PRES) if fields.get("pre") else "default"]
        tokenizer, adds_bos = _byte_level(pieces, fields, pre), pre.adds_bos
    else:
        tokenizer, adds_bos = _sentencepiece(pieces, vocabulary), True

    # No key says so: llama.cpp goes by the name.
    is_phi3 = bool(re.search("phi-?3", metadata.get("general.name", ""), re.IGNORECASE))
    added = []
    for token_id, text in enumerate(vocabulary.tokens):
        if (kind := vocabulary.types[token_id]) in (TokenType.CONTROL, TokenType.USER_DEFINED):
            piece = tokenizer.id_to_token(token_id)
            strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(piece, normalized=piece != text, special=kind == TokenType.CONTROL, rstrip=strips))
    tokenizer.add_tokens(added)

    wanted = {"bos": fields.get("add_bos_token", adds_bos), "eos": fields.get("add_eos_token")}
    ends = {role: vocabulary.roles[role] for role in wanted if wanted[role] and role in vocabulary.roles}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in ("$A", *ends)], special_tokens=list(ends.items())
    )
    return tokenizer


def tokenizer_config(metadata: Metadata, vocabulary: Vocabulary) -> dict[str, Any]:
    """transformers makes a control token of whatever this names, so a role that falls on text is left out."""
    control = {role: index for role, index in vocabulary.roles.items() if vocabulary.types[index] == TokenType.CONTROL}
    config: dict[str, Any] = {key: vocabulary.tokens[control[role]] for key, role in _ROLES.items() if role in control}
    templates = {name: metadata.get(f"tokenizer.chat_template{suffix}") for name, suffix in _TEMPLATES.items()}
    named = [{"name": name, "template": template} for name, template in templates.items() if template]
    return config | {"tokenizer_class": "TokenizersBackend", "chat_template": named or None}


def scores_beyond_merges(vocabulary: Vocabulary) -> dict[str, float]:
    """A SentencePiece vocabulary's scores, if merges cannot express them: some tie, or a character is no token."""
    if vocabulary.is_byte_level:
        return {}
    scores = _scores(vocabulary)
    of_words = [score for text, score in scores.items() if len(text) > 1 and text.strip(_SPACE)]
    of_spaces = {score for text, score in scores.items() if len(text) > 1 and not text.strip(_SPACE)}
    has_ties = len(set(of_words) - of_spaces) < len(of_words)
    return scores if has_ties or set("".join(scores)) - vocabulary.ids.keys() else {}


def _byte_level(pieces: dict[int, str], fields: Metadata, pre: Pre) -> Tokenizer:
    fields.one_of("metaspace.prepend_scheme", "never")
    ids = {text: token_id for token_id, text in pieces.items()}
    merges = [tuple(merge.split(" ")) for merge in fields.get("merges", [])]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(pieces: dict[int, str], vocabulary: Vocabulary) -> Tokenizer:
    adds_space = vocabulary.fields.get("add_space_prefix", True)
    ids = {}
    for token_id, text in pieces.items():
        # Gemma's runs of spaces get the original's spelling back, so that a drafter's token map equals this one.
        is_run = vocabulary.types[token_id] == TokenType.USER_DEFINED and not text.strip(" ")
        original = _SPACE * len(text) if is_run and not adds_space else text
        ids[text if original in vocabulary.ids else original] = token_id
    unknown = vocabulary.roles.get("unknown")
    unknown_token = None if unknown is None else pieces[unknown]
    merges = _merges(_scores(vocabulary), ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown_token, byte_fallback=True))
    # A normalizer sees each stretch between added tokens apart, so each gets its space.
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer


def _scores(vocabulary: Vocabulary) -> dict[str, float]:
    """Of the tokens that text can merge into. It must not grow into a control token, or a tag."""
    scores = vocabulary.fields.get("scores") or [0.0] * len(vocabulary.tokens)
    return {
        text: scores[token_id]
        for token_id, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and _SPACE in text)
    }


def _merges(scores: dict[str, float], ids: dict[str, int]) -> list[tuple[str, str]]:
    """By score. Runs of spaces often share one, and growing the longest first is then as taking the leftmost."""
    ranked = []
    for text, score in scores.items():
        cuts = [cut for cut in range(1, len(text)) if text[:cut] in ids and text[cut:] in ids]
        place = ids[text] if text.strip(_SPACE) else len(ids)
        ranked += [(-score, place, -cut, text[:cut], text[cut:]) for cut in cuts]
    return [(left, right) for *_, left, right in sorted(ranked)]
