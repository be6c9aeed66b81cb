"""QSpec and AASD."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.config import ModelConfig
from specdec.errors import ConfigError, InvalidRequestError
from specdec.plan.checks import read_architectures
from specdec.runtime.table import SequenceTable
from specdec.worker.loading import load_verifier
from tests.replies import accepted, content

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
# Few distinct tokens, so that every ending has occurred before.
ECHOING = {"prompt_token_ids": random.Random(0).choices(range(10, 18), k=120), "max_tokens": 60, **GREEDY}
ECHOING["logit_bias"] = dict.fromkeys(range(10, 18), 30)


def matrices(decoder):
    *in_layers, head = (matrix for matrix, _ in decoder.weights.matrices())
    return [decoder.weights.embedding, head, *in_layers]


def self_drafting(folder, precision, draft_precision):
    drafter = {"model": "self", "precision": draft_precision}
    config = ModelConfig(name="m", verifier={"model": folder, "precision": precision}, drafter=drafter)
    verifier = load_verifier(config, read_architectures(config))
    return verifier.runner.decoder, verifier.drafter.decoder


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "nf4"])
def test_a_qspec_drafter_has_no_weights_or_cache_of_its_own(verifier, precision):
    ours, theirs = self_drafting(verifier, precision, "w4a4")
    addresses = [[t.data_ptr() for matrix in matrices(decoder) for t in matrix.tensors] for decoder in (ours, theirs)]
    assert addresses[0] == addresses[1]
    assert ours.cache is theirs.cache
    assert {(m.activation_bits, m.is_rotated) for m in matrices(theirs)[2:]} == {(4, precision == "w4a16")}


def test_under_8_bits_a_self_drafter_reads_half_of_the_verifiers_bytes(verifier):
    ours, theirs = self_drafting(verifier, "w8a8", None)
    assert ours.cache is theirs.cache
    our_addresses = {tensor.data_ptr() for matrix in matrices(ours) for tensor in matrix.tensors}
    assert {tensor.data_ptr() for matrix in matrices(theirs) for tensor in matrix.tensors} <= our_addresses
    assert 0.5 < theirs.weights.bytes_read() / ours.weights.bytes_read() < 0.55


def test_sharing_its_bytes_changes_nothing_for_an_8_bit_verifier(verifier):
    request = {"prompt": "Once", "max_tokens": 60, "ignore_eos": True, "seed": 0, "logprobs": True}
    settings = {"model": verifier, "precision": "w8a8"}
    with Engine(settings) as alone, Engine(settings, "self") as sharing:
        plain, drafted = alone.generate(**request), sharing.generate(**request, speculation="drafter", draft_tokens=1)
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert drafted.specdec.accepted_tokens > 15


def test_a_bf16_verifier_gets_a_4_bit_copy_on_its_cache(verifier):
    ours, theirs = self_drafting(verifier, "bf16", None)
    assert ours.cache is theirs.cache
    assert {(matrix.format.name, matrix.activation_bits) for matrix in matrices(theirs)[2:]} == {("int4", 8)}


def test_a_self_drafter_cannot_be_wider_than_4_bit_weights(verifier):
    with pytest.raises(ConfigError, match="w4a8 or w4a4"):
        Engine({"model": verifier, "precision": "w4a16"}, {"model": "self", "precision": "w8a8"})


def test_alignment_holds_the_prefills_predictions_even_on_a_cache_hit(verifier, monkeypatch):
    def watch(table, sequence):
        slots = table.verifier_slots[sequence.row, : sequence.length - 1]
        seen.append(table.predictions[slots].tolist())
        release(table, sequence)

    seen, release = [], SequenceTable.release
    monkeypatch.setattr(SequenceTable, "release", watch)
    with Engine({"model": verifier, "precision": "fp32"}, max_rows=50) as engine:
        first, second = (engine.generate(**ECHOING, speculation="retrieval") for _ in range(2))
    assert (first.specdec.cached_tokens, second.specdec.cached_tokens) == (0, 112)
    prompt = torch.tensor([ECHOING["prompt_token_ids"]])
    expected = AutoModelForCausalLM.from_pretrained(verifier)(prompt).logits[0].topk(3).indices.tolist()
    assert [predictions[:119] for predictions in seen] == [expected[:119]] * 2
    assert {best for predictions in seen for best, _, _ in predictions[119:]} == {-1}


def test_a_verifier_alone_speculates_and_says_where_tokens_came_from(verifier, free_drafts):
    with Engine(verifier) as engine:
        reply, plain = engine.generate(**ECHOING, token_origins=True), engine.generate(**ECHOING, speculation="off")
    assert content(reply) == content(plain)
    sources = [origin.source for origin in reply.token_origins]
    assert 60 - sources.count("verifier") == reply.specdec.accepted_tokens > 10
    assert "".join(origin.text for origin in reply.token_origins) == reply.text


def test_the_drafters_and_retrievals_guesses_share_a_tree(verifier, drafter, free_drafts):
    with Engine(verifier, drafter) as engine:
        reply, plain = engine.generate(**ECHOING, token_origins=True), engine.generate(**ECHOING, speculation="off")
    assert {"drafter", "retrieval"} <= {origin.source for origin in reply.token_origins}
    assert content(reply) == content(plain)


def test_conditional_verification_follows_its_rule_whatever_is_drafted(verifier, either_device):
    alpha, beta, prompt = 0.05, 0.02, ECHOING["prompt_token_ids"]
    with Engine(
        {"model": verifier, "precision": "fp32"}, conditional_threshold={"alpha": alpha, "beta": beta}
    ) as engine:
        request = ECHOING | {"verification": "conditional"}
        reply, exact = engine.generate(**request), engine.generate(**ECHOING, speculation="retrieval")
        crowd = list(engine.generate_many([request | {"draft_tokens": size} for size in (1, 2, 7)] * 5))
        with pytest.raises(InvalidRequestError, match="needs retrieval"):
            engine.generate(**request, speculation="off")
    assert all(content(other) == content(reply) for other in crowd)
    assert accepted([reply]) > 0
    assert reply.token_ids != exact.token_ids

    text = prompt + reply.token_ids
    rows = AutoModelForCausalLM.from_pretrained(verifier)(torch.tensor([text])).logits[0, 119:-1, 10:18].softmax(1)
    for count, p in enumerate(rows.detach()):
        ending = text[: 120 + count]
        length, position = max(
            (n, p) for p in range(120) for n in range(1, min(p, 12) + 1) if prompt[p - n : p] == ending[-n:]
        )
        is_taken = length >= 2 and p[prompt[position] - 10] >= min(alpha * -(p * p.log()).sum() + beta, p.max())
        assert reply.token_ids[count] == (prompt[position] if is_taken else 10 + p.argmax())
