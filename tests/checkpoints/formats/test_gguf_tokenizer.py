"""A GGUF file gives the tokens that llama.cpp would."""

import json
import random
import re

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from specdec import Engine
from specdec.checkpoints.files import model_folder
from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.checkpoints.formats.gguf.tokenizer import build_tokenizer
from specdec.checkpoints.formats.gguf.vocabulary import Vocabulary
from specdec.text.tokenizer import ModelTokenizer
from tests.checkpoints.formats.writers import save_gguf
from tests.models.test_models import SMOLLM
from tests.tiny_models import VOCAB_SIZE, byte_tokenizer

WORDS = ["▁G", "oo", "▁Goo", "▁Good", "ay", "day", "▁day", "Goo", "Good", "▁▁", "▁▁▁", "▁▁▁▁", *"▁Goday"]
TAGS = ["<|endoftext|>", "<|user|>", "<|end|>"]


@pytest.fixture
def save(verifier, tmp_path):
    def save(fields, metadata=()):
        """`fields` are the keys under `tokenizer.ggml`."""
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | dict(metadata)
        return save_gguf(verifier, tmp_path / "tiny.gguf", lambda _: "F32", metadata=metadata)[0]

    return save


def sentencepiece(words=WORDS, scores=None):
    """Llama's layout, with ASCII's bytes and those of é. It names no token for any role."""
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in [*range(128), *"é".encode()]}
    kinds |= dict.fromkeys(words, TokenType.NORMAL) | dict.fromkeys(TAGS, TokenType.CONTROL)
    kinds |= {f"[PAD{index}]": TokenType.UNUSED for index in range(len(kinds), VOCAB_SIZE)}
    scores = scores or {word: -index if word.strip("▁") else -1e9 for index, word in enumerate(words)}
    fields = {"model": "llama", "pre": None, "eos_token_id": None, "tokens": list(kinds)}
    return fields | {"token_type": list(map(int, kinds.values())), "scores": [float(scores.get(t, 0)) for t in kinds]}


def byte_level(last, kind=TokenType.NORMAL):
    """The usual test vocabulary, with another last token."""
    tokens = [*byte_tokenizer().convert_ids_to_tokens(range(VOCAB_SIZE - 1)), last]
    return {"tokens": tokens, "token_type": [3, 3, *[1] * (VOCAB_SIZE - 3), int(kind)]}


def spelled(tokenizer, token_ids):
    return " ".join(map(tokenizer.backend.id_to_token, token_ids))


def pieces(path, *texts):
    tokenizer = ModelTokenizer(path)
    return [spelled(tokenizer, tokenizer.encode(text)) for text in texts]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"pre": "llama-bpe"}, "<|start|> H i"),
        ({"pre": "tekken"}, "<|start|> H i"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "H i"),
        ({"pre": "smaug-bpe"}, "H i"),
        ({"pre": "qwen2", "add_bos_token": True, "add_eos_token": True}, "<|start|> H i <|end|>"),
    ],
)
def test_what_surrounds_a_prompt_depends_on_pre_unless_the_file_says(save, fields, expected):
    assert pieces(save(fields | {"bos_token_id": 0}), "Hi") == [expected]


@pytest.mark.parametrize(("pre", "expected"), [("gpt-2", "'s"), ("default", "' s"), (None, "' s")])
def test_the_default_pre_cuts_at_punctuation(save, pre, expected):
    assert pieces(save(byte_level("'s") | {"merges": ["' s"], "pre": pre}), "'s") == [expected]


def test_sentencepiece_puts_a_space_before_each_stretch_of_text(save):
    expected = {
        "": "<s>",
        "Good day": "<s> ▁Good ▁day",
        " Good day": "<s> ▁ ▁Good ▁day",
        "Good</s>day": "<s> ▁Good </s> ▁day",
        "<s><|user|>\nGoodé": "<s> <s> <|user|> ▁ <0x0A> Good <0xC3> <0xA9>",
        "day       day": "<s> ▁day ▁▁▁▁ ▁▁ ▁day",
    }
    assert pieces(save(sentencepiece()), *expected) == list(expected.values())
    plain = save(sentencepiece() | {"add_space_prefix": False, "add_bos_token": False})
    assert pieces(plain, "Good</s>day", " day") == ["Good </s> day", "▁day"]


def test_phi_3s_special_tokens_swallow_the_whitespace_after_them(save):
    template = "{% for message in messages %}<|user|>\n{{ message.content }}<|end|>\n{% endfor %}"
    path = save(sentencepiece(), {"general.name": "Phi3", "tokenizer.chat_template": template})
    expected = {
        "<|user|>\nGood day<|end|>\n": "<s> <|user|> ▁Good ▁day <|end|>",
        "</s> \tday": "<s> </s> ▁day",
        "<s> day<unk> day<|endoftext|> day": "<s> <s> ▁ ▁day <unk> ▁ ▁day <|endoftext|> ▁ ▁day",
    }
    assert pieces(path, *expected) == list(expected.values())
    tokenizer = ModelTokenizer(path)
    token_ids = tokenizer.encode_chat([{"role": "user", "content": "Good</s> day"}])
    assert spelled(tokenizer, token_ids) == "<|user|> ▁Good <0x3C> <0x2F> <0x73> <0x3E> ▁day <|end|>"


@pytest.mark.parametrize(
    ("letters", "distinct_scores"),
    [("▁ab", 10**6), ("▁ab", 3), ("▁ab", 1), ("▁a", 10**6)],
    ids=["distinct scores", "ties", "one score", "a letter that is no token"],
)
def test_sentencepiece_joins_the_best_pair_and_the_leftmost_among_equals(save, letters, distinct_scores):
    generator = random.Random(0)
    words = sorted({"".join(generator.choices("▁ab", k=generator.randint(2, 4))) for _ in range(80)} | set(letters))
    scores = {word: -generator.randrange(distinct_scores) for word in words}

    def by_definition(text):
        parts = list(f" {text}".replace(" ", "▁"))
        while places := [place for place in range(len(parts) - 1) if parts[place] + parts[place + 1] in scores]:
            best = max(places, key=lambda place: scores[parts[place] + parts[place + 1]])
            parts[best : best + 2] = [parts[best] + parts[best + 1]]
        return " ".join(part if part in scores else f"<0x{ord(part):02X}>" for part in parts)

    texts = ["".join(generator.choices("aabb  \n", k=generator.randint(1, 30))) for _ in range(300)]
    expected = [f"<s> {by_definition(text)} </s> {by_definition(text)}" for text in texts]
    assert pieces(save(sentencepiece(words, scores)), *(f"{text}</s>{text}" for text in texts)) == expected


def test_a_sentencepiece_model_follows_a_grammar(save):
    with Engine(save(sentencepiece())) as engine:
        reply = engine.generate(prompt="Good", structured_outputs={"regex": "Good  é (day){2}"}, seed=1)
    assert re.fullmatch("Good  é (day){2}", reply.text)


def test_an_end_token_that_is_typed_as_text_ends_the_reply(save):
    with Engine(save(byte_level("<|im_end|>"))) as engine:
        reply = engine.generate(prompt="<|im_end|>", logit_bias={VOCAB_SIZE - 1: 100}, max_tokens=4)
    assert (reply.text, reply.finish_reason, reply.usage.prompt_tokens) == ("", "stop", 1)


@pytest.mark.parametrize(
    ("text", "kind", "is_control", "ends"),
    [
        ("<|eot_id|>", TokenType.USER_DEFINED, True, True),
        ("<EOT>", TokenType.NORMAL, True, True),
        ("</s>", TokenType.UNUSED, True, True),
        ("<|file_sep|>", TokenType.NORMAL, True, True),
        ("<|fim_prefix|>", TokenType.NORMAL, True, False),
        ("<think>", TokenType.USER_DEFINED, False, False),
    ],
)
def test_known_spellings_get_their_roles(save, text, kind, is_control, ends):
    tokenizer, token_id = ModelTokenizer(save(byte_level(text, kind))), VOCAB_SIZE - 1
    assert tokenizer.encode(text) == [token_id]
    assert (token_id in tokenizer.control_token_ids, token_id in tokenizer.end_token_ids) == (is_control, ends)


def test_a_comma_that_is_named_as_the_first_token_stays_text(save):
    comma = byte_tokenizer().convert_tokens_to_ids(",")
    assert ModelTokenizer(save({"bos_token_id": comma})).control_token_ids == {0, 1}


def test_a_request_with_tools_gets_the_template_for_them(save):
    templates = {"tokenizer.chat_template": "plain\n", "tokenizer.chat_template.tool_use": "\n{{ tools[0].type }}"}
    tokenizer = ModelTokenizer(save({}, templates))
    chats = [tokenizer.escape_chat([{"role": "user", "content": "Hi"}], tools) for tools in ([], [{"type": "tool"}])]
    assert [tokenizer.backend.decode(tokenizer.encode_escaped(chat)) for chat in chats] == ["plain", "\ntool"]


def test_the_tokenizer_splits_text_as_the_original_does():
    theirs = Tokenizer.from_file(str(model_folder(SMOLLM) / "tokenizer.json"))
    tokens = list(map(theirs.id_to_token, range(theirs.get_vocab_size())))
    added = theirs.get_added_tokens_decoder()
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [TokenType.CONTROL if index in added else TokenType.NORMAL for index in range(len(tokens))],
        "merges": list(map(" ".join, json.loads(theirs.to_str())["model"]["merges"])),
    }
    metadata = Metadata({f"tokenizer.ggml.{key}": fields[key] for key in fields} | {"general.architecture": "llama"})
    ours = build_tokenizer(metadata, Vocabulary(metadata))
    text = "<|im_start|>In  2024,   12345 of them\n\n  7 didn't: 안녕 😊<|im_end|>"
    assert ours.encode(text).ids == theirs.encode(text).ids
    assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text
