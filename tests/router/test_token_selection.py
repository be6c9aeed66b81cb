import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from specdec.cli.picture import SCORE_COLOUR, SPREAD_COLOUR, draw_kept
from specdec.router.token_selection import Kept, prune
from tests.video.clips import make_clip
from tests.video.reading import read_clip


def test_the_best_tokens_come_first_and_a_spread_fills_the_budget():
    scores = np.ones(102)
    scores[[100, 101]] = 30, 40
    kept = prune(scores, 0.07)
    assert kept.by_score.tolist() == [100, 101]
    assert kept.by_spread.tolist() == [10, 30, 50, 70, 90]
    assert kept.indices.tolist() == [10, 30, 50, 70, 90, 100, 101]


def test_flat_scores_spend_the_budget_in_the_first_stage():
    kept = prune(np.linspace(1, 2, 100), 0.1)
    assert (kept.by_score.tolist(), kept.by_spread.tolist()) == (list(range(90, 100)), [])


@pytest.mark.parametrize(("count", "ratio", "budget"), [(128, 0.1, 12), (100, 0.29, 29), (5, 0.01, 1), (5, 0, 0)])
def test_the_budget(count, ratio, budget):
    assert len(prune(np.ones(count), ratio).indices) == budget


@given(st.lists(st.floats(0, 1), max_size=60), st.floats(0, 1))
def test_the_stages_are_sorted_and_disjoint(scores, ratio):
    kept = prune(np.array(scores), ratio)
    assert kept.indices.tolist() == sorted([*kept.by_score, *kept.by_spread])
    assert abs(len(kept.indices) - ratio * len(scores)) <= 1
    assert all((np.diff(stage) > 0).all() for stage in (kept.by_score, kept.by_spread))
    assert prune(np.array(scores), 1).indices.tolist() == list(range(len(scores)))


def test_the_picture_shows_each_stages_tokens(vision_of, family, tmp_path):
    media = read_clip(vision_of(family), make_clip(np.full((3, 48, 64, 3), 200, np.uint8), kind="lossless"), fps=4)

    def draw(by_score, by_spread):
        draw_kept(media, Kept(np.array(by_score, int), np.array(by_spread, int)), tmp_path / "kept.png")
        pixels = np.array(Image.open(tmp_path / "kept.png"))[64:]  # below the legend
        return [np.argwhere((pixels == colour).all(-1)) for colour in (SCORE_COLOUR, SPREAD_COLOUR, (200,) * 3)]

    scored, spread, bright = draw([0], [media.encoder_inputs[0].num_tokens + 1, media.min_tokens - 1])
    assert scored[:, 1].max() < 320 < spread[:, 1].max()  # the first frame, and the next
    assert len(bright) > 10_000
    scored, spread, bright = draw([], [])
    assert len(scored) == len(spread) == 0
    assert len(bright) < 100
