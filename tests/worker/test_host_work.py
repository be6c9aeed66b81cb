"""What the host does for a round on a GPU. The CPU's kernels stand in, but their results count as unreadable."""

import pickle
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from specdec import Engine
from specdec.checkpoints.configs import describe
from specdec.doctor.decoders import logits_of, random_decoder
from specdec.doctor.sizes import TINY
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.batch import Segment
from specdec.models.program import Program
from specdec.models.slot_lists import SlotLists
from specdec.models.vision.tower import VisionTower
from specdec.parallel.group import RankGroup
from specdec.precision import Precision
from specdec.runtime.transfers import Transfers
from specdec.worker.verifier import Verifier
from tests.engine.test_promise import REQUESTS
from tests.engine.test_video import ask
from tests.replies import content, run_all
from tests.tiny_models import save_checkpoint


@pytest.fixture
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)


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
    run_round = Verifier._run_round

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

    monkeypatch.setattr(Verifier, "_run_round", counted_round)
    count(CpuKernels, "upload", "bytes uploaded", lambda array: array.nbytes)
    count(RankGroup, "_send", "bytes sent", lambda call: len(pickle.dumps(call)))
    count(Transfers, "fetch", "waits", lambda *tensors: 1)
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
            decoding = rounds[2 - reply.specdec.verifier_passes :]  # the drafter's first round sends its slots
            most.append({name: max(counts[name] for counts in decoding) for name in decoding[0]})
    short, long = most
    assert short["waits"] == long["waits"] == 1
    assert len(long) == 2 + ranks
    for name, amount in long.items():
        assert 0 < amount <= 1.25 * short[name], name


@pytest.mark.usefixtures("like_a_gpu")
def test_unread_drafts_branch_and_their_costs_are_learnt(verifier, drafter, rounds):
    tree = {"speculation": "drafter", "draft_tokens": 8, "draft_shape": "tree"}
    with Engine(verifier, {"model": drafter, "placement": "colocated"}, name="tiny") as engine:
        passes = engine.generate("Hello", max_tokens=200, ignore_eos=True, seed=0, **tree).specdec.verifier_passes
        assert sum(counts["waits"] for counts in rounds) == passes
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


def test_a_failed_upload_leaves_no_stale_slots(monkeypatch):
    decoder = random_decoder(CpuKernels(1), describe(TINY.model), Precision.FP32, rows=4, slots=16)
    expected = logits_of(decoder, [1, 2, 3], Segment(np.arange(3, dtype=np.int32), range(3), owner=0))
    moved = Segment(np.arange(8, 11, dtype=np.int32), range(3), owner=0)
    with monkeypatch.context() as patches, pytest.raises(MemoryError):
        patches.setattr("specdec.models.workspace.flatten", Mock(side_effect=MemoryError))
        logits_of(decoder, [1, 2, 3], moved)
    for group in decoder.cache.groups.values():
        group.fill_(torch.nan)
    assert torch.equal(logits_of(decoder, [1, 2, 3], moved), expected)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(st.integers(0, 4), st.lists(st.integers(0, 1), max_size=7), max_size=4), max_size=12))
def test_a_receiver_always_has_the_senders_slots(passes):
    sender = SlotLists(3, 6)
    receiver = SlotLists(3, 6)
    for lists in passes:
        changes = sender.update(list(lists), [np.array(slots, np.int32) for slots in lists.values()])
        received = [receiver.apply(change) for change in changes]
        assert [slots.tolist() for slots in received] == list(lists.values())
