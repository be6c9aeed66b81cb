import pytest
import torch

from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.selection import create_kernels
from tests.kernels.problems import mixed_draws, randn

pytestmark = pytest.mark.usefixtures("gpu_or_interpreter")

REFERENCE = ReferenceKernels()


def sample(kernels, logits, draws, count):
    """The best tokens, their scores, and each row's log-sum-exp."""
    logits, draws = logits.to(kernels.device), draws.to(kernels.device)
    return [each.cpu() for each in (*kernels.top_tokens(logits, draws, count), kernels.log_sum_exp(logits))]


@pytest.mark.parametrize(("vocab_size", "count"), [(3, 3), (1001, 7), (9001, 1)])
def test_sampling_matches_the_reference(vocab_size, count):
    kernels, logits, draws = create_kernels("cuda"), 2 * randn(0, 21, vocab_size), mixed_draws(21)
    logits[::3] = logits[::3].round()  # ties
    logits[::5, 1] = -torch.inf
    torch.testing.assert_close(sample(kernels, logits, draws, count), sample(REFERENCE, logits, draws, count))


def test_sampling_is_row_invariant():
    kernels, logits, draws = create_kernels("cuda"), 2 * randn(0, 7, 301), mixed_draws(7)
    together = sample(kernels, logits, draws, 2)
    for row in range(7):
        alone = sample(kernels, logits[row : row + 1], draws[row : row + 1], 2)
        assert all(torch.equal(one[0], many[row]) for one, many in zip(alone, together, strict=True))


def test_a_tie_goes_to_the_lowest_id():
    logits = torch.zeros(1, 9000)
    logits[0, [8229, 37, 99]] = 1
    assert sample(create_kernels("cuda"), logits, REFERENCE.greedy(1), 4)[0].tolist() == [[37, 99, 8229, 0]]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_with_no_best_logit_still_gives_a_token_of_the_vocabulary(value):
    tokens, _, _ = sample(create_kernels("cuda"), torch.full((7, 50), value), mixed_draws(7), 2)
    assert 0 <= tokens.min() <= tokens.max() < 50
