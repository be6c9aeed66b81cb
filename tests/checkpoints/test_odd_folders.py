"""Checkpoints as fine-tuning and older tools leave them."""

import json
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from specdec import Engine
from specdec.kernels.cpu.backend import CpuKernels
from specdec.text.tokenizer import ModelTokenizer
from tests.families import save_family
from tests.models.test_models import our_logits, their_logits
from tests.tiny_models import VOCAB_SIZE, byte_tokenizer, save_checkpoint


@pytest.mark.parametrize("name", ["smollm3", "granite, experts", "gemma4, small"])
def test_a_tied_model_whose_table_is_saved_as_the_output_layer(tmp_path, name):
    folder = save_family(tmp_path, name, tie_word_embeddings=True)
    expected = their_logits(folder)
    save_model(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "saved")
    path = (tmp_path / "saved").replace(tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(path)
    torch.testing.assert_close(our_logits(folder, CpuKernels(1)), expected, atol=4e-4, rtol=0)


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
