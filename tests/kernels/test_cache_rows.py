import pytest
import torch

from specdec.kernels.cache_rows import decode_keys, decode_values, encode
from tests.kernels.problems import randn


@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_int8_keeps_a_keys_small_channels_beside_a_large_one(head_dim):
    entries = randn(0, 1, 50, head_dim).repeat(2, 1, 1)
    entries[:, :, 5] = 100
    entries[:, 0] = 0
    keys, values = encode(entries, torch.empty(0, head_dim + 4, dtype=torch.int8))
    key_errors, value_errors = decode_keys(keys, head_dim) - entries[0], decode_values(values, head_dim) - entries[1]
    assert not key_errors[0].any() and not value_errors[0].any()
    assert value_errors.abs().max() <= 100 / 254 + 1e-5  # half a step
    assert key_errors.norm() < value_errors.norm() / 3
