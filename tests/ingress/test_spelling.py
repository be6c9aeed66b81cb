"""The tokens of logprobs: their text, their bytes and their offsets."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from specdec import Engine
from tests.tiny_models import save_checkpoint

WORDS = ["▁", "▁P", "▁Pa", "▁Par", "▁Pari", "▁Paris", "P", "a", "r", "i", "s"]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's: a first token of its own, a space before the first word, and bytes for what it lacks."""
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    merges = [(word[:-1], word[-1]) for word in WORDS[1:6]]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    with Engine(
        save_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, vocab_size=len(tokens))
    ) as engine:
        engine.token_id = tokens.index
        yield engine


@pytest.mark.parametrize(("prompt", "text"), [({"prompt": "Paris"}, " Paris" * 3), ({"messages": "Paris"}, None)])
def test_tokens_keep_their_spaces_and_join_to_the_text(sentencepiece, prompt, text):
    bias = {sentencepiece.token_id("▁Paris"): 100}
    reply = sentencepiece.generate(**prompt, max_tokens=3, logprobs=True, top_logprobs=20, logit_bias=bias)
    assert reply.text == (text or "Paris Paris Paris") == "".join(entry.token for entry in reply.logprobs)
    assert bytes(byte for entry in reply.logprobs for byte in entry.bytes) == reply.text.encode()
    for entry in reply.logprobs:
        assert reply.text[entry.text_offset :].startswith(entry.token)


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "engine"])
@pytest.mark.parametrize("prompt", ["안녕 Paris", " Paris 😊s", "Paris"])
def test_an_echos_offsets_count_characters(request, tokenizer, prompt):
    reply = request.getfixturevalue(tokenizer).generate(prompt=prompt, echo=True, logprobs=True, max_tokens=1)
    entries = [entry for entry in reply.prompt_logprobs if entry.token != "<s>"]
    assert "".join(entry.token for entry in entries) == prompt
    assert bytes(byte for entry in entries for byte in entry.bytes) == prompt.encode()
    assert all(prompt[entry.text_offset :].startswith(entry.token) for entry in entries)
    assert reply.logprobs[0].text_offset == len(prompt)
    if prompt.startswith("안녕"):
        assert next(entry.text_offset for entry in entries if entry.token.startswith(" ")) == 2


def test_each_part_of_a_character_has_its_own_bytes(engine):
    reply = engine.generate(prompt="😊", echo=True, logprobs=True, max_tokens=1)
    assert [(entry.token, entry.bytes) for entry in reply.prompt_logprobs] == [
        ("", [0xF0]),
        ("", [0x9F]),
        ("", [0x98]),
        ("😊", [0x8A]),
    ]
