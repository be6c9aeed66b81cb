"""A group of real processes beside one rank. tests/parallel/test_tensor_parallel.py has every size and precision."""

import pytest

from specdec import Client, Engine
from tests.engine.test_video import ask
from tests.parallel.test_tensor_parallel import SHAPE
from tests.replies import content
from tests.servers import SPECDEC_SERVE, serve_run
from tests.video.checkpoints import save_video_checkpoint


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = save_video_checkpoint(tmp_path_factory.mktemp("video"), "qwen2_5_vl", **SHAPE)
    return {"model": folder, "precision": "w4a8", "device": "cpu"}


@pytest.fixture(scope="module")
def client(tmp_path_factory, one_rank):
    models = [{"name": "tiny", "verifier": one_rank | {"tensor_parallel": 4}, "drafter": {"model": "self"}}]
    with (
        serve_run(tmp_path_factory.mktemp("server"), {"models": models}, command=SPECDEC_SERVE) as server,
        Client(server.address, timeout=100) as client,
    ):
        yield client


@pytest.mark.parametrize("kind", ["text", "video"])
def test_a_group_matches_one_rank_and_keeps_the_promise(client, one_rank, decoding_in_process, kind):
    def answer(side, **fields):
        if kind == "video":
            return ask(side, **fields)
        return side.generate(prompt="Once upon", seed=1, max_tokens=24, logprobs=True, echo=True, **fields)

    plain = answer(client, top_logprobs=1, speculation="off")
    drafted = answer(client, top_logprobs=1, speculation="drafter", draft_tokens=3)
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 0
    with Engine(one_rank, name="tiny") as engine:
        whole = answer(engine, top_logprobs=1)
    assert content(plain) == content(whole)
    assert plain.system_fingerprint == whole.system_fingerprint
