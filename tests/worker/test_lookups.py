from specdec.worker.proposers.history import SuccessorCounts
from specdec.worker.proposers.interface import Resources
from specdec.worker.proposers.outlines import OutlineProposer
from tests.requests import new_sequence


def tokens(text):
    return list(text.encode())


def test_the_most_frequent_successor_leads_and_a_new_habit_takes_over():
    counts = SuccessorCounts(8)
    for token_id in 5, 5, 6, 5:
        counts.add(1, token_id)
    assert counts.successors(1) == (4, [(5, 3), (6, 1)])
    for token_id in [5] * 500 + [7] * 60:
        counts.add(1, token_id)
    assert counts.successors(1)[1][0][0] == 7


def test_a_full_table_forgets_and_never_answers_for_another_key():
    counts = SuccessorCounts(8)
    keys = [hash((b"tenant", number)) for number in range(1000)]
    for token_id, key in enumerate(keys):
        counts.add(key, token_id)
    known = {token_id: found for token_id, key in enumerate(keys) if (found := counts.successors(key)[1])}
    assert len(known) == 8
    assert all(found == [(token_id, 1)] for token_id, found in known.items())


def test_an_outline_gives_the_names_and_then_the_called_tools_keys():
    outlines = [[tokens(part) for part in text.split("_")] for text in ("<f:get(a=_;b=_;c=_)>", "<f:put(x=_;y=_)>")]
    proposer = OutlineProposer(Resources())

    def drafted(reply):
        sequence = new_sequence([0], outlines=outlines)
        sequence.token_ids += tokens(reply[:-1])
        return "".join(sorted(chr(each.token_id) for each in proposer.look_up(sequence, tokens(reply[-1:]))))

    expected = {
        "Hello": "",
        "So <f:": "gp",
        "<f:pu": "t",
        "<f:put(x=1": "",
        "<f:put(x=<1;": "y",
        "<f:get(a=1;b=2;": "c",
    }
    assert {reply: drafted(reply) for reply in expected} == expected
