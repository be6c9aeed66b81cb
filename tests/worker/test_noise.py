"""A token's noise depends on the seed and on the tokens before it, and on nothing else."""

from collections import Counter

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from specdec import Engine
from specdec.models.decoder import Decoder
from tests.replies import run_all
from tests.tiny_models import save_checkpoint

LOGITS = torch.tensor([1.0, 0.8, 0.5, 0.0, 0.0, -0.2, -0.5, -1.0])
SAMPLED = {"temperature": 1, "seed": 7, "ignore_eos": True}


@pytest.fixture
def same_logits(tmp_path, monkeypatch):
    """Every position has `LOGITS`, so only the noise tells one draw from another."""
    folder = save_checkpoint(tmp_path, vocab_size=8, num_hidden_layers=1)
    monkeypatch.setattr(Decoder, "logits", lambda _, hidden: LOGITS.repeat(len(hidden), 1))
    with Engine(folder, speculation="off") as engine:
        yield engine


def test_prompts_that_share_a_seed_get_independent_samples_of_the_right_distribution(same_logits):
    """The prompts come in pairs that differ in their first token alone."""
    endings = [[int(digit) for digit in f"{number:03o}"] for number in range(512)]
    requests = [{"prompt_token_ids": [first, *ending]} for ending in endings for first in (2, 3)]
    replies = [reply.token_ids for reply in run_all(same_logits, requests, **SAMPLED, max_tokens=8)]

    firsts = Counter(reply[0] for reply in replies)
    assert chisquare([firsts[token] for token in range(8)], 1024 * LOGITS.double().softmax(0)).pvalue > 0.001
    across = Counter(
        pair
        for ours, theirs in zip(replies[::2], replies[1::2], strict=True)
        for pair in zip(ours, theirs, strict=True)
    )
    along = Counter(pair for reply in replies for pair in zip(reply[::2], reply[1::2], strict=True))
    for pairs in across, along:
        assert chi2_contingency([[pairs[first, second] for second in range(8)] for first in range(8)]).pvalue > 0.001


def test_the_order_of_the_tokens_counts(same_logits):
    replies = run_all(
        same_logits, [{"prompt_token_ids": each} for each in ([2, 3, 4], [3, 2, 4])], **SAMPLED, max_tokens=20
    )
    assert replies[0].token_ids != replies[1].token_ids


@pytest.mark.parametrize("drafting", [{"speculation": "off"}, {"speculation": "drafter", "draft_tokens": 4}])
def test_a_prompt_with_part_of_its_reply_continues_to_the_same_end(verifier, drafter, drafting):
    prompt = [5, 6, 7]
    fields = SAMPLED | {"top_p": 0.95, "repetition_penalty": 1.2, "logprobs": True}
    with Engine(verifier, drafter) as engine:
        whole = engine.generate(prompt_token_ids=prompt, max_tokens=50, **fields, speculation="off")
        for cut in 1, 13, 16, 49:
            rest = engine.generate(
                prompt_token_ids=prompt + whole.token_ids[:cut], max_tokens=50 - cut, **fields | drafting
            )
            assert rest.token_ids == whole.token_ids[cut:]
            assert [each.logprob for each in rest.logprobs] == [each.logprob for each in whole.logprobs[cut:]]
