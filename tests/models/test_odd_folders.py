"""Checkpoints as fine-tuning and older tools leave them."""

import json
import shutil

import sentencepiece
from transformers import AutoTokenizer

from specdec import Engine
from specdec.models.tokenizer import ModelTokenizer
from tests.checkpoints import VOCAB_SIZE, byte_tokenizer, save_checkpoint


def test_a_folder_with_only_a_sentencepiece_model(verifier, tmp_path):
    folder = shutil.copytree(verifier, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    text = "the quick brown fox jumps over the lazy dog"
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9), model_writer=file, model_type="bpe", vocab_size=50, minloglevel=2
        )
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    for settings in None, {"tokenizer_class": "LlamaTokenizer"}:
        if settings:
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer = ModelTokenizer(str(folder))
        assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert tokenizer.encode(text, add_special_tokens=False) == expected


def test_a_fine_tune_with_an_added_token_takes_the_stock_drafter(drafter, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tuned = save_checkpoint(tmp_path, tokenizer=tokenizer, vocab_size=VOCAB_SIZE + 1)
    fields = {"prompt": "Hi[PAD]", "temperature": 0, "max_tokens": 30, "ignore_eos": True}
    with Engine({"model": tuned, "device": "cpu"}, {"model": drafter, "device": "cpu"}) as engine:
        drafted = engine.generate(speculation="drafter", **fields)
        assert drafted.token_ids == engine.generate(speculation="off", **fields).token_ids
    assert drafted.specdec.accepted_tokens > 5
