from specdec.bench.compare import Wave, compare, summarize
from specdec.bench.prompts import Prompt
from specdec.bench.sides import Chunk, Measurement, Side


def test_the_sides_take_turns():
    order = []

    def side(name):
        return Side(name, lambda request: order.append(name) or [Chunk("x", 1)], {})

    list(compare([side("a"), side("b")], {"qa": [Prompt("qa", "?")] * 3}, 1, {}))
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"


def test_the_figures_follow_their_definitions():
    def counts(*numbers):
        return dict(zip(["verifier_passes", "drafted_tokens", "accepted_tokens"], numbers, strict=True))

    waves = [
        Wave("qa", 5, [Measurement("a", 11, counts(4, 9, 7), 1, 2), Measurement("b", 21, counts(12, 23, 9), 2, 3)])
    ]
    baseline = [Wave("qa", 1, [Measurement(text, 1, {}, 1, 0) for text in "ac"])]
    row = summarize(2, "qa", "side", waves, baseline)
    assert (row.first_token_seconds, row.decode_tokens_per_second, row.total_tokens_per_second) == (1.5, 6, 6.4)
    assert (row.tokens_per_pass, row.acceptance, row.same_text) == (2, 0.5, 1)
