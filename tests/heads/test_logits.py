"""A head cannot change a reply, so its wiring shows only in its own logits. These are compared with speculators'."""

import random
import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForImageTextToText

from specdec import Engine
from specdec.router.queues import SequenceQueues
from specdec.runtime.heads import BlockRunner, HeadRunner
from tests.engine.test_video import CLIP, ask
from tests.heads.conftest import HEADS, MTP, ONE_OF_EACH
from tests.replies import run_all
from tests.tiny_models import edit_json
from tests.video import oracle
from tests.video.checkpoints import save_video_checkpoint

PROMPT = random.Random(0).choices(range(3, 200), k=37)
# With so few likely tokens, a random head is often right, and often with its second or third guess.
FEW_TOKENS = {"logit_bias": dict.fromkeys(range(10, 13), 30), "ignore_eos": True, "temperature": 1, "seed": 3}
TREES = {"speculation": "drafter", "draft_shape": "tree", "draft_tokens": 7, "max_tokens": 10, **FEW_TOKENS}


class Guess(NamedTuple):
    token_ids: list[int]
    path: list[int]
    logits: torch.Tensor


@pytest.fixture
def guesses(monkeypatch, free_drafts, without_graphs):
    """Every row that a head has computed, with all the tokens before it."""
    guesses = []
    adjust = HeadRunner.adjust

    def recording(runner, logits):
        table = runner.table
        grants, shares = table.grants.read(0, table.size), table.shares.read(0, table.size)
        places, nodes = (runner._columns[name].tolist() for name in ("places", "nodes"))
        for row, place, node in zip(logits.clone(), places, nodes, strict=False):
            sequence = table.by_row[grants[place]["row"]]
            path = []
            while node:
                path.insert(0, int(shares[place]["nodes"][node]["token"]))
                node = shares[place]["nodes"][node]["parent"]
            guesses.append(Guess(sequence.tokens(0, sequence.length), path, row))
        adjust(runner, logits)

    monkeypatch.setattr(HeadRunner, "adjust", recording)
    return guesses


def start(verifier, head, worker=(), **settings):
    return Engine(
        {"model": verifier, "precision": "fp32", **dict(worker)}, {"model": head, "precision": "fp32"}, **settings
    )


def check(outside, guesses, states_of=None, every=1, **options):
    states_of = cache(states_of or (lambda token_ids: outside.states(list(token_ids))))
    for token_ids, path, logits in guesses[::every]:
        expected = outside.logits(states_of(tuple(token_ids[:-1])), token_ids, path, **options)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)
    assert max(len(guess.path) for guess in guesses[::every]) >= 2


@pytest.mark.parametrize("name", [*HEADS, *MTP])
def test_first_and_deeper_steps_after_rejections_and_cache_hits(head_of, guesses, name):
    outside, verifier, head = head_of(name)
    with start(verifier, head, max_rows=24) as engine:
        cold = engine.generate(prompt_token_ids=PROMPT, **TREES).specdec
        # It parts from the first right after a cached page, where a head's keys may depend on the next token.
        warm = engine.generate(prompt_token_ids=[*PROMPT[:32], 77, 78], **TREES | {"max_tokens": 5}).specdec
        engine.generate(prompt_token_ids=[PROMPT[0] + 1, *PROMPT[1:]], **TREES | {"max_tokens": 3})
    assert 0 < cold.accepted_tokens < cold.drafted_tokens
    assert warm.cached_tokens == 32
    check(outside, guesses)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_in_a_batch_that_is_preempted_on_two_ranks(head_of, guesses, monkeypatch, name):
    outside, verifier, head = head_of(name)
    preemptions = []
    preempt = SequenceQueues._preempt
    monkeypatch.setattr(SequenceQueues, "_preempt", lambda queues: preemptions.append(1) or preempt(queues))
    requests = [{"prompt_token_ids": PROMPT[index : index + length]} for index, length in enumerate([1, 9, 14, 15, 15])]
    with start(verifier, head, {"tensor_parallel": 2, "cache_tokens": 128}) as engine:
        run_all(engine, requests, **TREES | {"max_tokens": 24})
    assert preemptions
    check(outside, guesses, every=len(guesses) // 60 + 1)


_SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 16, "use_sliding_window": True}
_MIXED = _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("fields", "nested", "masks"),
    [
        ({"layer_types": None}, {"use_swa": True, "swa_window_size": 16}, [(16, False)] * 2),
        (_SLIDING, {}, [(16, True)] * 2),
        (_MIXED, {}, [(16, True), (None, False)]),
        ({}, {"causal": True}, [(None, True)] * 2),
        (_SLIDING, {"causal": False}, [(16, False)] * 2),
        (_MIXED | {"is_causal": False}, {"causal": True}, [(16, False), (None, False)]),
        ({"input_embedding_scale": 3}, {"output_multiplier": 0.5, "final_logit_softcapping": 2}, [(None, False)] * 2),
    ],
)
def test_a_flat_dflash_heads_windows_causality_and_cap(head_of, guesses, tmp_path, fields, nested, masks):
    """Each layer of speculators' head gets the mask that vLLM and z-lab give it: its window, and if it is causal."""
    outside, verifier, head = head_of("z-lab DFlash")
    block = {"mask_token_id": 9, "target_layer_ids": [1, 4]}
    edit_json(shutil.copytree(head, tmp_path / "head") / "config.json", fields | {"dflash_config": block | nested})
    with start(verifier, str(tmp_path / "head")) as engine:
        engine.generate(prompt_token_ids=PROMPT, **TREES | {"max_tokens": 4})

    assert guesses
    embedding_scale = fields.get("input_embedding_scale", 1)
    for token_ids, path, logits in guesses:
        scaled = outside.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows * embedding_scale)
        with scaled, outside.masked(len(token_ids) - 1, masks):
            expected = outside.logits(outside.states(token_ids[:-1]), token_ids, path)
        if cap := nested.get("final_logit_softcapping"):
            expected = cap * (expected * nested["output_multiplier"] / cap).tanh()
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)


def test_dsparks_confidence(head_of, guesses, monkeypatch):
    chances = []
    correct = BlockRunner._correct
    monkeypatch.setattr(BlockRunner, "_correct", lambda *each: chances.append(correct(*each)) or chances[-1])
    for name in "DSpark", "SpecForge DSpark":
        outside, verifier, head = head_of(name)
        with start(verifier, head) as engine:
            engine.generate(prompt_token_ids=PROMPT, **TREES | {"max_tokens": 4})
        for (token_ids, path, _), chance in zip(guesses, torch.cat(chances), strict=True):
            _, expected = outside.block(outside.states(token_ids[:-1]), token_ids, path)
            assert chance == pytest.approx(float(expected[len(path)].detach()), abs=1e-3)
        guesses.clear()
        chances.clear()


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark", "mtp"])
def test_after_a_clip(tmp_path, guesses, decoding_in_process, kind):
    from tests.heads.outside import Head, Mtp

    verifier = save_video_checkpoint(tmp_path / "verifier", "qwen3_5" if kind == "mtp" else "llava_onevision")
    model = AutoModelForImageTextToText.from_pretrained(verifier, dtype=torch.float32)
    outside = Mtp(verifier, model) if kind == "mtp" else Head(kind, verifier, (0, 1), verifier_model=model)
    with start(verifier, "mtp" if kind == "mtp" else outside.save(tmp_path / "head")) as engine:
        whole = ask(engine, keep_ratio=1, **TREES | {"max_tokens": 5})
        of_whole = guesses.copy()
        pruned = ask(engine, keep_ratio=0.25, **TREES | {"max_tokens": 5})
    assert pruned.token_ids == whole.token_ids
    assert pruned.specdec.drafted_tokens
    assert not torch.allclose(guesses[len(of_whole)].logits, of_whole[0].logits, atol=1e-2)

    parts = [{"type": "video"}, {"type": "text", "text": "What happens here?"}]
    clip = oracle.raw_clip(CLIP, whole.specdec.video.timestamps)
    prompt = oracle.model_outputs(verifier, [{"role": "user", "content": parts}], [clip])
    axes = None if prompt.positions is None else torch.tensor(prompt.positions)
    if axes is not None:
        axes = torch.cat([axes, axes[:, -1:] + torch.arange(1, 20)], 1)

    def states_of(token_ids):
        reply = model.get_input_embeddings()(torch.tensor(token_ids[len(prompt.token_ids) :], dtype=torch.long))
        positions = None if axes is None else axes[:, None, : len(token_ids)]
        embeddings = torch.cat([prompt.embeddings, reply])[None]
        outputs = model.get_decoder()(inputs_embeds=embeddings, position_ids=positions, output_hidden_states=True)
        return outputs.last_hidden_state if kind == "mtp" else torch.cat(outputs.hidden_states[:2], -1)

    check(outside, of_whole, states_of, **({"axes": axes} if kind == "mtp" else {}))
