"""Weights replaced in place: afterwards an engine is as one that was started on them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import Engine
from specdec.checkpoints.tensors import Checkpoint
from specdec.errors import ConfigError
from specdec.models.decoder import Decoder
from specdec.worker import updater
from tests.engine.test_video import ask
from tests.families import save_family
from tests.replies import content
from tests.tiny_models import byte_tokenizer, edit_json, save_checkpoint

FIELDS = {"prompt_token_ids": list(range(10, 60)), "max_tokens": 12, "ignore_eos": True, "logprobs": True, "seed": 1}
FIELDS |= {"echo": True}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("trained"), seed=1)


def seen(engine, **fields):
    """The second reply takes its prompt, and that one's logprobs, from the caches."""
    first, reply = (engine.generate(**FIELDS | fields) for _ in range(2))
    assert content(first) == content(reply)
    return (
        reply.token_ids,
        reply.logprobs,
        reply.system_fingerprint,
        reply.specdec.accepted_tokens,
        reply.prompt_logprobs,
    )


def fresh(model, **settings):
    with start(model, **settings) as engine:
        return seen(engine)


def start(model, **settings):
    drafting = {"speculation": "drafter", "draft_tokens": 2} if "drafter" in settings else {"speculation": "off"}
    return Engine(str(model), device="cpu", cache_tokens=1024, **drafting, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"drafter": "self"},
        {"drafter": "self", "precision": "w8a8", "tensor_parallel": 2},
    ],
    ids=str,
)
def test_replies_drafts_and_the_fingerprint_are_a_fresh_starts(verifier, trained, settings):
    expected = fresh(trained, **settings)
    with start(verifier, **settings) as engine:
        before = seen(engine)
        assert engine.update_weights(trained) == expected[2]
        assert seen(engine) == expected != before
        assert engine.update_weights(load_file(Path(verifier, "model.safetensors"))) == before[2]
        assert seen(engine) == before


@pytest.mark.parametrize(("precision", "is_recorded_again"), [("w8a8", False), ("bf16", True)])
def test_a_gpus_graphs_stay_unless_weights_have_moved(
    verifier, tmp_path, like_a_gpu, monkeypatch, precision, is_recorded_again
):
    """A CPU's compressed bf16 is as large as its values make it."""
    trained = save_checkpoint(tmp_path, seed=1)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[DOWN][0] = 2.0 ** torch.arange(-96, 0)
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"drafter": "self", "precision": precision, "max_rows": 16}
    expected = fresh(trained, **settings)
    with start(verifier, **settings) as engine:
        seen(engine)
        recorded = []
        record = Decoder._record
        monkeypatch.setattr(Decoder, "_record", lambda self, rows: recorded.append(rows) or record(self, rows))
        engine.update_weights(trained)
        assert (seen(engine), bool(recorded)) == (expected, is_recorded_again)


@pytest.mark.parametrize(("name", "drafter"), [("gemma4, small", "self"), ("qwen3_5, experts", "mtp")])
def test_windows_states_scalars_and_the_mtp_layer_follow(tmp_path, name, drafter):
    old = save_family(tmp_path / "old", name)
    if drafter == "mtp":
        from tests.heads.outside import Mtp  # takes seconds

        Mtp(old)
    new = shutil.copytree(old, tmp_path / "new")
    tensors = {name: 1.25 * tensor for name, tensor in load_file(new / "model.safetensors").items()}
    save_file(tensors, new / "model.safetensors")
    fields = {"logit_bias": dict.fromkeys(range(10, 13), 30)}  # or a random head would never be right
    with start(old, drafter=drafter) as engine, start(new, drafter=drafter) as other:
        seen(engine, **fields)
        engine.update_weights(new)
        assert seen(engine, **fields) == (expected := seen(other, **fields))
        engine.update_weights({name: tensor for name, tensor in tensors.items() if "mtp" not in name})
        assert seen(engine, **fields)[:2] == expected[:2]


def test_a_clip_is_seen_by_the_new_tower(video_model, tmp_path, decoding_in_process):
    model = AutoModelForImageTextToText.from_pretrained(old := video_model("qwen2_5_vl"))
    with torch.no_grad():
        model.get_parameter("model.visual.merger.mlp.2.weight").neg_()
    model.save_pretrained(new := shutil.copytree(old, tmp_path / "new"))
    with start(old, name="video") as engine, start(new, name="video") as other:
        before = ask(engine)
        engine.update_weights(model.state_dict())
        assert content(ask(engine)) == content(expected := ask(other))
        assert before.logprobs != expected.logprobs


def test_a_trainers_tensors_and_its_folder_give_one_model(tmp_path):
    folder = save_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(folder)

    def through_one_buffer():
        buffer = torch.empty(1 << 16)
        for name, tensor in model.state_dict().items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    with start(folder) as engine:
        sources = lambda: folder, model.named_parameters, lambda: model.state_dict().items(), through_one_buffer
        for source in sources:
            with torch.no_grad():
                model.get_parameter(DOWN).mul_(1.5)
            model.save_pretrained(folder)
            engine.update_weights(source())
            with start(folder) as other:
                assert (seen(engine), engine.model_digest) == (seen(other), other.model_digest)


def test_what_cannot_be_swapped_in_leaves_the_old_weights_serving(verifier, trained, tmp_path, monkeypatch):
    tensors = load_file(Path(trained, "model.safetensors"))

    def folder(name, change):
        change(path := Path(shutil.copytree(trained, tmp_path / name)))
        return path

    def breaks_off():
        yield from list(tensors.items())[:5]
        raise OSError("the trainer is gone")

    weights = "model.safetensors"
    refused = {
        "down_proj.weight has shape": folder("a", lambda p: save_file(tensors | {DOWN: torch.ones(3, 3)}, p / weights)),
        "has no model.safetensors": folder("b", lambda path: (path / weights).unlink()),
        "damaged or incomplete": folder("c", lambda path: (path / weights).write_bytes(b"half")),
        "another config.*norm_eps": folder("d", lambda path: edit_json(path / "config.json", {"rms_norm_eps": 0.1})),
        "another tokenizer": folder("e", byte_tokenizer(reverse=True).save_pretrained),
        "generation_defaults": folder("f", lambda path: edit_json(path / "generation_config.json", {"top_k": 3})),
        "is not a folder": tmp_path / "nowhere",
        "down_proj.weight is missing": {name: tensor for name, tensor in tensors.items() if name != DOWN},
        "no use for the tensor model.extra": tensors | {"model.extra": torch.ones(1)},
        "comes twice": [*tensors.items(), (DOWN, tensors[DOWN])],
        "is not a tensor of": tensors | {DOWN: tensors[DOWN].long()},
        "expected pairs": tensors.values(),
    }
    with start(verifier, tensor_parallel=2) as engine:
        before = seen(engine)
        for problem, source in refused.items():
            with pytest.raises(ConfigError, match=problem):
                engine.update_weights(source)
        with pytest.raises(OSError, match="the trainer is gone"):
            engine.update_weights(breaks_off())

        read_slice = Checkpoint.read_slice

        def fails_on_the_second_rank(self, name, shape, rows, columns):
            assert not (name == DOWN and columns.start), "out of memory"
            return read_slice(self, name, shape, rows, columns)

        def is_saved_again(self, *arguments):
            Path(self.name, weights).touch()
            return read_slice(self, *arguments)

        faults = [
            (Checkpoint, "read_slice", fails_on_the_second_rank, "AssertionError: out of memory"),
            (Checkpoint, "read_slice", is_saved_again, "was written to while"),
            (updater, "available_memory", lambda: 1000, "of the host's memory"),
        ]
        for *fault, problem in faults:
            with monkeypatch.context() as patch, pytest.raises(ConfigError, match=problem):
                patch.setattr(*fault)
                engine.update_weights(trained)
        assert seen(engine) == before
        engine.update_weights(folder("bare", lambda path: [each.unlink() for each in path.glob("*.json")]))
        assert seen(engine) == fresh(trained)


def test_nothing_starts_on_files_that_are_saved_over_meanwhile(copy, trained, monkeypatch):
    """It would hold the earlier weights under the later ones' digest."""
    digest = Checkpoint.digest
    monkeypatch.setattr(
        Checkpoint, "digest", lambda self: shutil.copytree(trained, copy, dirs_exist_ok=True) and digest(self)
    )
    with pytest.raises(ConfigError, match="was written to while"):
        start(copy)


def test_every_reply_is_wholly_the_old_weights_or_the_new_ones(verifier, trained, one_round_a_step):
    """The cache is so small that sequences are preempted."""

    def sample(engine, seed):
        reply = engine.generate(**FIELDS | {"seed": seed, "n": 2, "max_tokens": 40})
        return [(choice.token_ids, choice.logprobs, choice.system_fingerprint) for choice in reply.choices]

    with start(trained) as other:
        new = [sample(other, seed) for seed in range(3)]
    with Engine(verifier, device="cpu", cache_tokens=192) as engine, ThreadPoolExecutor(3) as threads:
        old = [sample(engine, seed) for seed in range(3)]
        replies = threads.map(lambda count: sample(engine, count % 3), range(18))
        found = []
        for count, reply in enumerate(replies):
            found.append([old[count % 3], new[count % 3]].index(reply))
            if count in (1, 9):
                engine.update_weights(trained if count == 1 else verifier)
    assert set(found) == {0, 1}
