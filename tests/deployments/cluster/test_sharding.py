"""Groups of real processes beside one rank. tests/parallel/test_tensor_parallel.py has every size and precision."""

import pytest

from specdec import Client, Engine
from tests.engine.test_video import ask
from tests.parallel.test_tensor_parallel import SHAPE
from tests.replies import content
from tests.servers import serve_run
from tests.tiny_models import save_checkpoint
from tests.video.checkpoints import save_video_checkpoint

GROUPS = {"text-4": ("text", "w4a8", 4), "video-2": ("video", "fp32", 2)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "text": save_checkpoint(tmp_path_factory.mktemp("text"), **SHAPE),
        "video": save_video_checkpoint(tmp_path_factory.mktemp("video"), "qwen2_5_vl", **SHAPE),
    }


@pytest.fixture(scope="module")
def client(tmp_path_factory, folders):
    models = []
    for name, (kind, precision, size) in GROUPS.items():
        verifier = {"model": folders[kind], "precision": precision, "tensor_parallel": size, "device": "cpu"}
        models.append({"name": name, "verifier": verifier, "drafter": {"model": "self"}})
    folder = tmp_path_factory.mktemp("server")
    with serve_run(folder, {"models": models}) as server, Client(server.address, timeout=100) as client:
        yield client


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_matches_one_rank_and_keeps_the_promise(client, folders, decoding_in_process, name):
    kind, precision, _ = GROUPS[name]

    def answer(side, **fields):
        if kind == "video":
            return ask(side, model=name, **fields)
        return side.generate(model=name, prompt="Once upon", seed=1, max_tokens=24, logprobs=True, echo=True, **fields)

    plain = answer(client, top_logprobs=1, speculation="off")
    drafted = answer(client, top_logprobs=1, speculation="drafter", draft_tokens=3)
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 0
    with Engine({"model": folders[kind], "precision": precision, "device": "cpu"}, name=name) as engine:
        whole = answer(engine, top_logprobs=1)
    assert content(plain) == content(whole)
    assert plain.system_fingerprint == whole.system_fingerprint
