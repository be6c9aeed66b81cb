"""All that is no request field either changes the fingerprint, or changes nothing."""

import asyncio
import os
import random
import re
import shutil
import time
import tomllib
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import Engine
from specdec.api.caller import SOLE_USER
from specdec.api.request import make_request
from specdec.checkpoints import digests
from specdec.config import Limits, ModelConfig
from specdec.errors import InvalidRequestError
from specdec.ingress import admission
from specdec.kernels import interface
from specdec.protocol.fingerprint import LIBRARIES, deciding_limits, deciding_settings
from specdec.text.chat import Chat
from specdec.text.tokenizer import ModelTokenizer
from tests.checkpoints.test_lora import save_adapter
from tests.engine.test_video import SAMPLED, question
from tests.replies import content, run_all
from tests.tiny_models import CHAT_TEMPLATE, save_checkpoint
from tests.video.clips import make_clip, make_image

pytestmark = pytest.mark.usefixtures("decoding_in_process")

DATED_TEMPLATE = "{{ strftime_now('%d %B %Y, %H:%M') }}" + CHAT_TEMPLATE
LONG_CLIP = make_clip(60)
# None of these touches a prompt, a pixel or a logit.
CARRIERS = {"cachetools", "fastapi", "grpcio", "grpcio-health-checking", "httpx", "huggingface-hub", "nanobind-backend"}
CARRIERS |= {"prometheus-client", "protobuf", "psutil", "pydantic", "pyyaml", "ray", "rich", "safetensors", "tqdm"}
CARRIERS |= {"grpcio-reflection", "typer"}


@pytest.fixture
def time_zone(monkeypatch):
    def move_to(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield move_to
    monkeypatch.undo()
    time.tzset()


@pytest.fixture(params=["text", "video"])
def served(request, verifier, video_model, tmp_path):
    """A model's settings, and requests that leave all they can to its defaults."""
    if request.param == "video":
        media = [("video", make_clip(4)), ("image", make_image())]
        requests = [{"messages": question(item), **SAMPLED} for item in media]
        return {"model": video_model("llava_onevision")}, {}, requests
    adapter = save_adapter(verifier, tmp_path, target_modules="all-linear", use_dora=True)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "seed": 5, "max_tokens": 12, "logprobs": True}
    requests = [chat, chat | {"n": 3, "frequency_penalty": 1}, chat | {"structured_outputs": {"regex": "[a-z]{9}"}}]
    return {"model": verifier, "adapter": adapter}, {"chat_template": DATED_TEMPLATE}, requests


def test_nothing_outside_the_fingerprint_changes_a_reply(served, time_zone, monkeypatch):
    worker, settings, requests = served
    choose = random.Random(0).choice
    replies = []
    # Whatever the hour, these two zones have different dates.
    for zone, free_bytes, threads in ("UTC", 8 << 30, 1), ("AAA-14", 4 << 20, 3), ("BBB+12", 16 << 20, 2):
        time_zone(zone)
        monkeypatch.setattr(interface, "available_memory", lambda free_bytes=free_bytes: free_bytes)
        torch.set_num_threads(threads)
        own = {"threads": threads, "cache_tokens": choose([None, 1024, 4096]), "replicas": choose([1, 2])}
        others = {
            "drafter": choose([None, "self"]),
            "speculation": choose(["auto", "off", "retrieval"]),
            "prefix_cache": choose([True, False]),
            "max_sequences": choose([1, 2, 64]),
            "max_rows": choose([7, 33, None]),
            "video": {"keep_ratio": choose([0.1, 0.5]), "guided": choose([True, False])},
            "limits": {"max_buffered_bytes": choose([1 << 24, 1 << 30]), "max_choices": choose([3, 128])},
        }
        try:
            with Engine(worker | own, **settings, **others) as engine:
                replies.append([list(map(content, each.choices or [each])) for each in run_all(engine, requests)])
        finally:
            torch.set_num_threads(1)
    assert replies[0] == replies[1] == replies[2]


def test_a_clips_frames_do_not_follow_the_cache(video_model):
    def ask(cache_tokens, **fields):
        with Engine({"model": video_model("llava_onevision"), "cache_tokens": cache_tokens}) as engine:
            return engine.generate(question(("video", LONG_CLIP)), **SAMPLED | {"max_tokens": 2}, **fields)

    roomy = ask(None)
    assert content(ask(roomy.usage.total_tokens + 16)) == content(roomy)
    with pytest.raises(InvalidRequestError, match=r"frames take .* lower video\.max_tokens"):
        ask(roomy.usage.total_tokens // 2)


def test_a_reply_that_a_small_cache_cuts_short_has_a_fingerprint_of_its_own(verifier, engine):
    fields = {"prompt": "Once", "seed": 1, "ignore_eos": True}
    with Engine({"model": verifier, "cache_tokens": 32}, name="tiny") as small:
        assert content(small.generate(**fields, max_tokens=28)) == content(engine.generate(**fields, max_tokens=28))
        cut, whole = small.generate(**fields), engine.generate(**fields)
    assert (cut.finish_reason, cut.token_ids) == ("length", whole.token_ids[:28])
    assert cut.system_fingerprint != whole.system_fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"context_length": 100},
        {"conditional_threshold": {"beta": 0.5}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"video": {"fps": 1}},
        {"video": {"max_tokens": 100}},
        {"video": {"max_pixels": 4096}},
        {"video": {"skip_static": 0.1}},
        {"limits": {"max_video_frames": 2}},
    ],
    ids=str,
)
def test_a_setting_that_can_change_a_reply_changes_the_fingerprint_in_a_running_server(video_model, change):
    config = ModelConfig.parse({"name": "tiny", "verifier": {"model": video_model("llava_onevision")}})
    model = admission.Admission(config, None, admission.ByteBudget(1))
    before = model.terms(SOLE_USER, Limits(), 64)
    limits = Limits.parse(change.get("limits", {}))
    model.config = ModelConfig.parse(config.model_dump() | {key: change[key] for key in change.keys() - {"limits"}})
    assert model.terms(SOLE_USER, limits, 64).fingerprint != before.fingerprint


def test_a_lower_frame_limit_does_not_get_the_frames_that_were_cached(video_model):
    config = ModelConfig.parse({"name": "tiny", "verifier": {"model": video_model("llava_onevision")}})
    model = admission.Admission(config, None, admission.ByteBudget(1 << 30))

    def num_frames(limit):
        terms = model.terms(SOLE_USER, Limits(max_video_frames=limit), 2048)
        return len(asyncio.run(model.admit(make_request(question(), {}), terms, None)).video.timestamps)

    assert [num_frames(6), num_frames(3)] == [6, 3]


def test_a_new_setting_counts_until_it_is_listed():
    class NewConfig(ModelConfig):
        novelty: int = 1

    class NewLimits(Limits):
        novelty: int = 2

    assert deciding_settings(NewConfig.parse({"name": "a", "verifier": {"model": "b"}}))["novelty"] == 1
    assert deciding_limits(NewLimits()) == {"max_video_frames": 768, "novelty": 2}


def test_each_dependency_is_in_the_fingerprint_or_only_carries_data():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]} - CARRIERS == set(LIBRARIES)


def test_the_date_is_in_the_fingerprint_where_the_template_reads_it(verifier, engine, monkeypatch):
    def on(day, engine):
        monkeypatch.setattr(admission, "utc_today", lambda: day)
        return content(engine.generate("Hi", seed=1, max_tokens=4, logprobs=True))

    first, second = date(2001, 2, 3), date(2001, 2, 4)
    assert on(first, engine) == on(second, engine)
    with Engine(verifier, chat_template=DATED_TEMPLATE) as dated:
        replies = on(first, dated), on(second, dated)
    assert replies[0].logprobs != replies[1].logprobs
    assert replies[0].system_fingerprint != replies[1].system_fingerprint
    with Engine(verifier, chat_template=DATED_TEMPLATE, template_date=first) as pinned:
        assert on(second, pinned) == replies[0]


@pytest.mark.parametrize("pattern", ["%d %B %Y", "%A, %b %-d, %y", "%Y-%m-%d %H:%M:%S", "100%% %%d %j"])
def test_a_template_may_ask_for_the_date_in_any_way(verifier, pattern):
    template = "\n {% set pattern = messages[0].content %}{{ strftime_now(pattern) if strftime_now is defined }}"
    tokenizer = ModelTokenizer(verifier, template)
    token_ids = tokenizer.encode_escaped(Chat("mark", [{"content": pattern}], today=date(2001, 2, 3)))
    assert tokenizer.backend.decode(token_ids) == "\n" + datetime(2001, 2, 3).strftime(pattern)


@pytest.mark.parametrize("zone", ["AAA-14", "BBB+12"])
def test_today_is_utcs(time_zone, zone):
    time_zone(zone)
    before, today, after = datetime.now(UTC), Chat("mark", []).today, datetime.now(UTC)
    assert today in (before.date(), after.date())


def test_every_weight_is_in_the_fingerprint(tmp_path):
    folder = Path(save_checkpoint(tmp_path, intermediate_size=8192))

    def identity():
        with Engine(folder) as engine:
            return engine.generate("Hi", max_tokens=1).system_fingerprint, engine.model_digest

    before = identity()
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][4000, 7] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert all(map(str.__ne__, identity(), before))


def test_a_remembered_digest_notices_a_copy_that_keeps_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLING_SECONDS", 0)
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    status, old = path.stat(), digests.contents_digest([path])
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.contents_digest([path]) != old


def test_a_models_digest_follows_neither_its_folder_nor_its_machine(verifier, engine, tmp_path):
    copy = shutil.copytree(verifier, tmp_path / "copy")
    (copy / "notes.json").write_text("{}")
    with Engine({"model": str(copy), "instruction_set": "portable", "tensor_parallel": 2}, context_length=64) as other:
        assert other.model_digest == engine.model_digest
    with Engine({"model": verifier, "precision": "w8a8"}) as other:
        assert other.model_digest != engine.model_digest
