"""What the host does for a round on a GPU. The CPU's kernels stand in for it."""

import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from specdec import Engine
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.cpu.graphs import Graph
from specdec.kernels.waiting import Download
from specdec.models.program import Program
from specdec.models.vision.tower import VisionTower
from specdec.parallel.group import RankGroup
from specdec.runtime import grammar
from specdec.worker.round import Rounds
from tests.engine.test_promise import REQUESTS
from tests.engine.test_video import ask
from tests.heads.conftest import ONE_OF_EACH, deep, head_of  # noqa: F401
from tests.replies import accepted, content, run_all
from tests.tiny_models import save_checkpoint
from tests.waiting import eventually


class OperatorCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.counts["launches"] += not operator.is_view
        return operator(*arguments, **options or {})


@pytest.fixture
def rounds(monkeypatch):
    """What has been done in each round."""
    rounds = []
    run_round = Rounds.run

    def counted_round(*arguments):
        rounds.append(Counter())
        with OperatorCounter(rounds[-1]):
            run_round(*arguments)

    def count(owner, method, name, amount):
        original = getattr(owner, method)

        def counted(self, *arguments):
            if rounds:
                rounds[-1][name] += amount(*arguments)
            return original(self, *arguments)

        monkeypatch.setattr(owner, method, counted)

    monkeypatch.setattr(Rounds, "run", counted_round)
    count(CpuKernels, "upload", "bytes uploaded", lambda array: array.nbytes)
    count(CpuKernels, "upload_into", "bytes uploaded", lambda _, array: array.nbytes)
    count(RankGroup, "_send", "bytes sent", lambda call: len(pickle.dumps(call)))
    count(Download, "result", "waits", lambda: 1)
    count(Graph, "__call__", "graphs", lambda: 1)
    return rounds


@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rounds_work_does_not_grow_with_the_context(tmp_path, rounds, ranks):
    verifier = {"model": save_checkpoint(tmp_path, max_position_embeddings=8192), "tensor_parallel": ranks}
    fields = {"speculation": "drafter", "draft_tokens": 3, "repetition_penalty": 1.05, "max_tokens": 60, "seed": 0}
    most = []
    with Engine(verifier, "self") as engine:
        for length in 100, 4000:
            reply = engine.generate(prompt_token_ids=list(range(3, 103)) * (length // 100), ignore_eos=True, **fields)
            decoding = rounds[-10:]
            most.append({name: min(counts[name] for counts in decoding[:-2]) for name in decoding[0]})
            assert reply.specdec.verifier_passes > 12
    short, long = most
    assert short["waits"] == long["waits"] == 1
    assert long["graphs"] == 4 if ranks == 1 else long["bytes sent"]  # each of the drafter's passes, and the verifier's
    for name, amount in long.items():
        assert amount <= 1.25 * short[name], name


@pytest.mark.usefixtures("like_a_gpu")
def test_unread_drafts_branch_and_their_costs_are_learnt(verifier, drafter):
    tree = {"speculation": "drafter", "draft_tokens": 8, "draft_shape": "tree"}
    with Engine(verifier, {"model": drafter, "placement": "colocated"}, name="tiny") as engine:
        passes = engine.generate("Hello", max_tokens=200, ignore_eos=True, seed=0, **tree).specdec.verifier_passes
        metrics = {line.rpartition(" ")[0]: line.rpartition(" ")[2] for line in engine.metrics().splitlines()}
        assert float(metrics['specdec_drafted_tokens_total{depth="1",model="tiny",source="drafter"}']) > 1.5 * passes
        assert float(metrics['specdec_drafter_pass_seconds_count{model="tiny"}']) >= passes
        plain = run_all(engine, REQUESTS, speculation="off")
        assert list(map(content, run_all(engine, REQUESTS, **tree))) == list(map(content, plain))


def test_captured_collectives_make_a_pass_one_launch(verifier, monkeypatch):
    stages = []
    join = RankGroup.__init__
    run = Program.run

    def join_like_processes_on_gpus(group, *arguments, **options):
        join(group, *arguments, **options)
        group.can_be_captured = True

    def reply():
        with Engine({"model": verifier, "tensor_parallel": 2}) as engine:
            return content(engine.generate("Hello", seed=0, max_tokens=4))

    monkeypatch.setattr(CpuKernels, "capture", lambda kernels, stage: stage)
    monkeypatch.setattr(Program, "run", lambda program: stages.append(len(program._stages)) or run(program))
    expected = reply()
    assert stages[-1] > 4
    monkeypatch.setattr(RankGroup, "__init__", join_like_processes_on_gpus)
    assert (reply(), stages[-1]) == (expected, 1)


@pytest.mark.usefixtures("decoding_in_process")
@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen2_5_vl", 2), ("llava_onevision", 1), ("qwen3_5", 1), ("gemma3", 1)]
)
def test_the_warm_up_runs_the_largest_picture_and_changes_nothing(video_model, monkeypatch, family, ranks):
    def reply():
        with Engine({"model": video_model(family), "tensor_parallel": ranks}, "self") as engine:
            return content(ask(engine))

    expected = reply()
    sizes = []
    encode = VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda tower, each: sizes.append(each.num_tokens) or encode(tower, each))
    monkeypatch.setattr(CpuKernels, "cache_budget", lambda kernels, warm_up: warm_up() or 1 << 28)
    assert reply() == expected
    assert sizes[0] == max(sizes)
    assert len(sizes) == ranks + (3 if family.startswith("qwen") else 6)


@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize("name", ["colocated", "replica", "two ranks", "EAGLE-3", "DSpark"])
def test_no_request_waits_for_a_capture(verifier, drafter, head_of, monkeypatch, name):  # noqa: F811
    if name in ONE_OF_EACH:
        _, verifier, drafter = head_of(name)
    elif name == "two ranks":
        verifier, drafter = {"model": verifier, "tensor_parallel": 2}, "self"
    else:
        drafter = {"model": drafter, "placement": name}
    ways = [
        {"speculation": "auto"},
        {"speculation": "off"},
        {},
        {"draft_tokens": 3},
        {"draft_tokens": 9, "draft_shape": "tree"},
    ]
    with Engine(verifier, drafter, max_rows=100, speculation="drafter") as engine:
        captures = []
        monkeypatch.setattr(CpuKernels, "graph", lambda _, run: captures.append(run) or run())
        monkeypatch.setattr(CpuKernels, "capture", lambda _, run: captures.append(run) or run)
        for logprobs in False, True:
            requests = [
                each | way | {"logprobs": logprobs, "top_logprobs": 0} for each, way in zip(REQUESTS, cycle(ways))
            ]
            assert accepted(run_all(engine, requests, logit_bias=dict.fromkeys(range(10, 14), 30)))
    assert not captures


@pytest.mark.usefixtures("like_a_gpu")
def test_a_late_grammar_costs_the_others_no_wait_and_no_graph(verifier, rounds, monkeypatch):
    def wait(futures, seconds, *arguments):
        rounds[-1]["waits for a grammar"] += bool(futures and seconds)
        return futures_wait(futures, seconds, *arguments)

    may_answer = threading.Event()
    call, futures_wait = grammar._Grammar._call, grammar.wait
    monkeypatch.setattr(grammar._Grammar, "_call", lambda *arguments: may_answer.wait() and call(*arguments))
    monkeypatch.setattr(grammar, "wait", wait)
    with Engine(verifier, "self", max_rows=16) as engine, ThreadPoolExecutor(1) as client:
        late = client.submit(engine.generate, "Hi", structured_outputs={"regex": "abc"})
        eventually(lambda: rounds)
        stream = engine.stream("Hi", ignore_eos=True, speculation="drafter", draft_tokens=2)
        assert list(stream)[-1].finish_reason == "length"
        others = [counts for counts in rounds if counts["graphs"] == 3]
        may_answer.set()
        assert late.result().text == "abc"
    assert len(others) > 50
    assert sum(counts["waits for a grammar"] for counts in others) == 0


@pytest.mark.usefixtures("like_a_gpu", "decoding_in_process")
def test_once_its_prompt_is_read_a_clip_costs_the_host_no_more_than_a_text(video_model, rounds):
    fields = {"speculation": "drafter", "draft_tokens": 2, "logprobs": False, "max_tokens": 40}
    least = []
    with Engine(video_model("qwen2_5_vl"), "self", max_rows=32) as engine:
        for reply in partial(ask, engine), partial(engine.generate, "Hi", ignore_eos=True):
            reply(**fields)
            least.append({name: min(counts[name] for counts in rounds[-10:-3]) for name in rounds[-5]})
    with_clip, with_text = least
    assert with_clip == with_text
    assert with_clip["graphs"] == 3
