"""Every gang size beside one rank, on the real server. Its 28 ranks take minutes to start, so it runs on request."""

from itertools import product

import pytest

from specdec import Client
from tests.checkpoints import save_checkpoint
from tests.engine.test_video import ask
from tests.models.test_tensor_parallel import SHAPE, distance
from tests.replies import content
from tests.servers import SLOW, serve_run
from tests.video.checkpoints import save_video_checkpoint

TOLERANCES = {"fp32": 1e-4, "w4a8": 0.1}
SIZES = (1, 2, 4)


@SLOW
@pytest.mark.parametrize("kind", ["text", "video"])
def test_gangs_match_one_rank_and_keep_the_promise(tmp_path, kind):
    def answer(**fields):
        if kind == "video":
            return ask(client, echo=True, **fields)
        return client.generate("Once upon a time", seed=1, max_tokens=24, logprobs=True, echo=True, **fields)

    if kind == "video":
        folder = save_video_checkpoint(tmp_path / "model", "qwen2_5_vl", **SHAPE)
    else:
        folder = save_checkpoint(tmp_path / "model", **SHAPE)
    models = [
        {
            "name": f"{precision}-{size}",
            "verifier": {"model": folder, "precision": precision, "tensor_parallel": size, "device": "cpu"},
            "drafter": {"model": "self"},
        }
        for precision, size in product(TOLERANCES, SIZES)
    ]
    with serve_run(tmp_path, {"models": models}) as server, Client(server.address, timeout=100) as client:
        for (precision, tolerance), size in product(TOLERANCES.items(), SIZES[1:]):
            whole, plain = (answer(model=f"{precision}-{ranks}", speculation="off") for ranks in (1, size))
            drafted = answer(model=f"{precision}-{size}", speculation="drafter", draft_tokens=3)
            assert (content(drafted), drafted.specdec.accepted_tokens > 0) == (content(plain), True)
            gap = distance(plain.prompt_logprobs + plain.logprobs[:1], whole.prompt_logprobs + whole.logprobs[:1])
            print(f"{kind} in {precision}, {size} ranks: logprobs differ by {gap:.1e}")
            assert gap < tolerance
