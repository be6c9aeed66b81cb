from functools import cache

import pytest

from tests.families import save_family
from tests.tiny_models import save_checkpoint

SOME_TOKENS = [*range(5, 30), *range(41, 200, 3)]
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 60, "use_sliding_window": True}
_LLAMA = {"layer": {"model_type": "llama", "rope_theta": 500.0}, "known_tokens": SOME_TOKENS}
# By name: the kind, the taps, speculators' settings, and the layout if it is not speculators' own.
HEADS = {
    "EAGLE-3": ("eagle3", (1, 2, 5), {"norm_before_residual": True, "known_tokens": SOME_TOKENS}, None),
    "EAGLE-3, further norms": ("eagle3", (0, 3), {"norm_before_fc": True, "norm_output": True}, None),
    "EAGLE-3, two layers": ("eagle3", (1, 2, 5), {"layer": {"num_hidden_layers": 2}}, None),
    "SpecForge EAGLE-3": ("eagle3", (1, 3, 6), _LLAMA | {"fc_norm": True}, "flat"),
    "SpecForge EAGLE-3, usual taps": ("eagle3", (2, 4, 5), _LLAMA, "flat"),
    "DeepSpec EAGLE-3": ("eagle3", (2, 3, 4, 8), {}, "flat"),
    "DFlash": ("dflash", (1, 4, 7), {"known_tokens": SOME_TOKENS, "layer": _WINDOW}, None),
    "z-lab DFlash": ("dflash", (2, 5), {}, "flat"),
    "DSpark": ("dspark", (1, 4), {"markov_rank": 16, "known_tokens": SOME_TOKENS}, None),
    "DSpark, guessing from masks": ("dspark", (1, 4), {"markov_rank": 16, "sample_from_anchor": False}, None),
    "SpecForge DSpark": ("dspark", (3, 6), {"markov_rank": 32, "confidence_head_with_markov": False}, "flat"),
    "DeepSpec DSpark": ("dspark", (3, 6), {"markov_rank": 32}, "flat"),
}
MTP = {"MTP": "qwen3_5", "MTP, experts": "qwen3_5, experts"}
ONE_OF_EACH = ["EAGLE-3", "DFlash", "DSpark", "MTP"]


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A verifier with enough layers to tell one auxiliary state from the next."""
    return save_checkpoint(tmp_path_factory.mktemp("deep"), "qwen3", num_hidden_layers=8, head_dim=16, spread=0.1)


@pytest.fixture(scope="session")
def head_of(deep, tmp_path_factory):
    """Gives the outside implementation, the verifier's folder, and the config's `drafter.model`."""

    @cache
    def head_of(name):
        from tests.heads.outside import Head, Mtp  # takes seconds

        folder = tmp_path_factory.mktemp("head")
        if name in MTP:
            verifier = save_family(folder, MTP[name])
            return Mtp(verifier), verifier, "mtp"
        kind, taps, settings, layout = HEADS[name]
        head = Head(kind, deep, taps, **settings)
        return head, deep, head.save_flat(folder, name) if layout else head.save(folder)

    return head_of
