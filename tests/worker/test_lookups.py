"""The drafts that need no model: retrieval, alignment, earlier replies and the outlines of tool calls."""

import random

import numpy as np
import pytest
import torch

from specdec.protocol.drafts import REQUEST, DraftCosts, DraftPlan
from specdec.protocol.outputs import SOURCES
from specdec.worker.drafting import Drafting
from tests.requests import admit, new_table


@pytest.fixture
def table():
    return new_table()


def drafted(table, prompt, outputs=(), depth=1, min_nodes=0, predictions=None, **options):
    """By each node's path, its source. The likeliest come first."""
    sequence = admit(table, prompt, len(prompt) + len(outputs) + depth + 1, outputs, speculation="auto", **options)
    if predictions:
        table.verifier_slots[0, : len(prompt)] = torch.arange(len(prompt))
        table.predictions[: len(prompt)] = torch.tensor(
            [predictions.get(at + 1, [-1] * 3) for at in range(len(prompt))]
        )
    requests = np.array([(0, sequence.row, min_nodes, 16, 0, False, True)], REQUEST)
    Drafting(table, None).draft(DraftPlan(requests, DraftCosts(np.zeros(20)), 0), requests, np.zeros(table.size))
    [draft] = table.drafts.read(sequence.row, sequence.row + 1)
    table.admissions[sequence.row] = 0  # without remembering it
    paths = [()]
    for token_id, parent in zip(draft["tokens"][: draft["size"]].tolist(), draft["parents"], strict=False):
        paths.append((*paths[parent], token_id))
    return {path: SOURCES[source] for path, source in zip(paths[1:], draft["sources"], strict=False)}


def remember(table, outputs, **options):
    table.release(admit(table, [0], outputs=outputs, uses_history=True, **options))


def test_the_index_finds_the_longest_match_as_a_search_would(table):
    generator = random.Random(0)
    text = [generator.randrange(20) for _ in range(40)]
    for _ in range(150):
        start = generator.randrange(len(text))
        text += [*text[start : start + generator.randrange(6)], generator.randrange(400)][: generator.randrange(1, 7)]
        found = [
            (n, text[p]) for p in range(len(text)) for n in range(1, min(p, 12) + 1) if text[p - n : p] == text[-n:]
        ]
        tokens = [token_id for (token_id,) in drafted(table, text[:40], text[40:])]
        assert set(tokens) <= {token_id for _, token_id in found}
        assert not found or max(n for n, token_id in found if token_id == tokens[0]) > max(found)[0] // 2


def test_a_stop_token_is_worth_no_row_and_nothing_is_looked_up_after_it(table):
    assert list(drafted(table, [1, 2, 3, 4, 1, 2], depth=2, stops=[3])) == [(3,)]
    assert table.drafts.read(0, 1)["probabilities"][0, 0] == 0


def test_retrieval_drafts_each_continuation_the_longest_match_first(table):
    token_ids = [1, 2, 3, 4, 9, 2, 5, 6, 1, 2]
    assert next(iter(drafted(table, token_ids, depth=2))) == (3,)
    assert set(drafted(table, token_ids, depth=2)) == {(3,), (3, 4), (5,), (5, 6)}
    assert set(drafted(table, token_ids, depth=2, min_nodes=2, draft_tokens=2)) == {(3,), (3, 4)}


@pytest.mark.parametrize(("ranked", "siblings"), [([3, 7, 8], []), ([7, 3, 8], [7]), ([7, 8, 9], [7, 8])])
def test_alignment_adds_up_to_two_tokens_that_the_model_ranked_higher(table, ranked, siblings):
    tree = drafted(table, [1, 2, 3, 4, 1, 2], predictions={2: ranked}, aligns=True)
    assert tree == {(3,): "retrieval"} | {(token_id,): "alignment" for token_id in siblings}


def test_the_most_frequent_successor_leads_and_a_new_habit_takes_over(table):
    for token_id in 5, 5, 6, 5:
        remember(table, [1, token_id])
    assert list(drafted(table, [0], [1], uses_history=True).items()) == [((5,), "history"), ((6,), "history")]
    for token_id in [5] * 200 + [7] * 60:
        remember(table, [1, token_id])
    assert next(iter(drafted(table, [0], [1], uses_history=True))) == (7,)


def test_a_full_history_forgets_and_never_answers_for_another_tenant():
    table = new_table(context_length=4100, vocab_size=10**6)
    remember(table, [1, 2, 3], tenant=b"ours")
    assert drafted(table, [0], [1], depth=2, uses_history=True, tenant=b"ours").keys() == {(2,), (2, 3)}
    for seed in range(250):
        remember(table, np.random.default_rng(seed).integers(10, 10**6, 4096).tolist(), tenant=b"theirs")
    assert not any(drafted(table, [0], [token_id], uses_history=True, tenant=b"ours") for token_id in range(1, 300))


def test_an_outline_gives_the_names_and_then_the_called_tools_keys(table):
    outlines = [[list(part) for part in text.split(b"_")] for text in (b"<f:get(a=_;b=_;c=_)>", b"<f:put(x=_;y=_)>")]
    expected = {
        "Hello": "",
        "So <f:": "gp",
        "<f:pu": "t",
        "<f:put(x=1": "",
        "<f:put(x=<1;": "y",
        "<f:get(a=1;b=2;": "c",
    }
    for reply, letters in expected.items():
        tree = drafted(table, [0], list(reply.encode()), outlines=outlines)
        assert "".join(sorted(chr(token_id) for (token_id,), source in tree.items() if source == "grammar")) == letters
