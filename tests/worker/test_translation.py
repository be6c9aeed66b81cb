"""A drafter with another tokenizer, and one that skips the middle of a long prompt."""

import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from specdec import Engine
from specdec.errors import ConfigError
from specdec.protocol.requests import Prompt
from specdec.runtime.translation import match_tokens
from specdec.worker.planner import Planner
from tests.tiny_models import byte_tokenizer, save_checkpoint

REQUEST = {"prompt": "Once upon a time", "max_tokens": 41, "ignore_eos": True, "seed": 0, "logprobs": True}
CHAINS = {"speculation": "drafter", "draft_tokens": 3}


@pytest.fixture(scope="module")
def renumbered(verifier, tmp_path_factory):
    """The verifier itself, with its bytes' tokens in reverse order."""
    folder = shutil.copytree(verifier, tmp_path_factory.mktemp("renumbered"), dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        tensors[name][2:] = tensors[name][2:].flip(0)
    save_file(tensors, folder / "model.safetensors")
    byte_tokenizer(reverse=True).save_pretrained(folder)
    return str(folder)


def test_tokens_are_matched_by_their_text():
    translation = match_tokens([b"the", b"then", b"1", b"123", b"", b"?"], [b"", b"1", b"t", b"the", b"them", b"1"])
    assert translation.to_drafter.tolist() == [3, 3, 5, 5, 0, 0]
    assert translation.to_verifier.tolist() == [6, 6, 6, 0, 6, 2]


@pytest.mark.parametrize("placement", ["colocated", "replica"])
def test_a_translated_copy_of_the_verifier_is_always_right(verifier, renumbered, placement):
    drafter = {"model": renumbered, "precision": "bf16", "translate_tokens": True, "placement": placement}
    styles = [{"temperature": 0}, {"temperature": 1, "repetition_penalty": 1.3, "logit_bias": {10: 4, 200: -9}}]
    with Engine(verifier, drafter) as engine:
        for style in styles:
            plain = engine.generate(**REQUEST, **style, speculation="off")
            drafted = engine.generate(**REQUEST, **style, **CHAINS)
            assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
            assert drafted.specdec.accepted_tokens == drafted.specdec.drafted_tokens >= 27


@pytest.mark.parametrize("vocab_size", [300, 500])
def test_vocabularies_of_other_sizes_change_no_token(tmp_path, vocab_size):
    tokenizer = byte_tokenizer(reverse=True)
    tokenizer.add_tokens(["Once", " upon"])
    drafter = save_checkpoint(tmp_path / "drafter", vocab_size=vocab_size, tokenizer=tokenizer)
    padded = save_checkpoint(tmp_path / "verifier", vocab_size=400)
    with Engine(padded, {"model": drafter, "translate_tokens": True}) as engine:
        plain, drafted = engine.generate(**REQUEST, speculation="off"), engine.generate(**REQUEST, **CHAINS)
    assert drafted.token_ids == plain.token_ids
    assert drafted.specdec.drafted_tokens > 40


def test_translation_has_to_be_asked_for_and_needs_another_model(verifier, renumbered):
    with pytest.raises(ConfigError, match=r"another token map.*set its `translate_tokens`"):
        Engine(verifier, renumbered)
    with pytest.raises(ConfigError, match="leave out `translate_tokens`"):
        Engine(verifier, {"model": "self", "translate_tokens": True})


@pytest.mark.parametrize(("length", "num_kept"), [(1, 1), (2111, 2111), (2112, 1088), (3135, 2111), (8000, 1856)])
def test_a_long_prompt_keeps_its_opening_and_its_end(length, num_kept):
    assert length - len(Prompt([0] * length).middle()) == num_kept


@pytest.mark.parametrize("placement", ["colocated", "replica"])
def test_a_drafter_that_has_skimmed_a_prompt_can_read_it_again_closely(tmp_path, monkeypatch, placement):
    """It is a copy of the verifier, so it is right exactly when it has seen the whole prompt."""
    ask_drafter = Planner._ask_drafter

    def skim_at_first(planner, requests, *arguments):
        depth = ask_drafter(planner, requests, *arguments)
        requests["num_skimmed"] = 224 * (planner._table.num_outputs[requests["row"]] < 20)
        return depth

    monkeypatch.setattr(Planner, "_ask_drafter", skim_at_first)
    model = save_checkpoint(tmp_path, max_position_embeddings=1024)
    request = REQUEST | {"prompt": None, "prompt_token_ids": random.Random(0).choices(range(2, 258), k=600)}
    with Engine(
        {"model": model, "device": "cpu"}, {"model": model, "precision": "bf16", "placement": placement}
    ) as engine:
        plain = engine.generate(**request, speculation="off")
        drafted = engine.generate(**request, **CHAINS, token_origins=True)
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    are_drafted = [origin.source == "drafter" for origin in drafted.token_origins]
    assert sum(are_drafted[:16]) < 10
    assert sum(are_drafted[24:40]) == 12


def test_a_drafter_drafts_for_a_prompt_that_is_longer_than_its_own_context(tmp_path):
    verifier = save_checkpoint(tmp_path / "verifier", max_position_embeddings=4096)
    drafter = save_checkpoint(tmp_path / "drafter", max_position_embeddings=2100)
    request = REQUEST | {"prompt": None, "prompt_token_ids": random.Random(0).choices(range(2, 258), k=3000)}
    with Engine({"model": verifier, "device": "cpu"}, {"model": drafter, "placement": "colocated"}) as engine:
        plain, drafted = engine.generate(**request, speculation="off"), engine.generate(**request, **CHAINS)
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert drafted.specdec.drafted_tokens > 20
