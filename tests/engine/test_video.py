"""Video requests through the whole engine."""

import base64
import logging
import re
import threading
import time
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from specdec import Engine
from specdec.api.request import make_request
from specdec.errors import ConfigError, InvalidRequestError
from specdec.ingress.budget import ByteBudget
from specdec.ingress.media_decoder import MediaDecoder
from specdec.models.decoder import Decoder
from specdec.models.vision.layers import PackedLinear
from specdec.models.vision.tower import VisionTower
from specdec.router import pruning, scheduler
from specdec.worker import prefill
from specdec.worker.verifier import Verifier
from tests.replies import accepted, content, run_all
from tests.servers import write_config
from tests.tiny_models import VOCAB_SIZE, save_checkpoint
from tests.video.checkpoints import CURRENT_FAMILIES, save_video_checkpoint
from tests.video.clips import make_clip, make_frames, make_image
from tests.video.oracle import model_outputs, raw_clip
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("decoding_in_process")

CLIP = make_clip(12)
# A random model may well choose a placeholder, which transformers could not take back.
PLAIN_TOKENS = {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), 50), "ignore_eos": True}
SAMPLED = {"max_tokens": 24, "seed": 1, "logprobs": True, **PLAIN_TOKENS}


def question(*media, text="What happens here?"):
    parts = [{"type": kind, kind: data} for kind, data in media or [("video", CLIP)]]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def ask(engine, *media, text="What happens here?", keep_ratio=0.25, fps=2, **fields):
    return engine.generate(
        question(*media, text=text), video={"fps": fps, "keep_ratio": keep_ratio}, **SAMPLED | fields
    )


@pytest.fixture(scope="module")
def engines(video_model):
    """A self-drafting fp32 engine for a family, whose prefill chunks cut through encoder inputs."""
    opened = []

    @cache
    def open_engine(family):
        opened.append(Engine({"model": video_model(family), "precision": "fp32"}, "self", max_rows=40, name="tiny"))
        return opened[-1]

    yield open_engine
    for engine in opened:
        engine.close()


@pytest.fixture
def engine(engines):
    return engines("smolvlm")


@pytest.fixture
def encoded(monkeypatch):
    """The encoder inputs that each tower has been given."""
    encoder_inputs, encode = {}, VisionTower.encode
    monkeypatch.setattr(
        VisionTower, "encode", lambda self, p: encoder_inputs.setdefault(self, []).append(p) or encode(self, p)
    )
    return encoder_inputs


def test_logprobs_and_scores_match_transformers(engines, video_model, any_family, monkeypatch):
    family = any_family
    scores, use = [], pruning.Pruning.use_scores
    monkeypatch.setattr(pruning.Pruning, "use_scores", lambda self, s: scores.append((self._prompt, s)) or use(self, s))
    reply = ask(engines(family), speculation="drafter", top_logprobs=5, prompt_cache_key="cold")
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens here?"}]}]
    clip = raw_clip(CLIP, reply.specdec.video.timestamps)
    expected = model_outputs(video_model(family), messages, [clip], reply.token_ids)

    length, (prompt, received) = len(expected.token_ids), scores[0]
    assert prompt.token_ids == expected.token_ids
    top = expected.logits[length - 1 : -1].log_softmax(1).topk(5).values
    ours = torch.tensor([[option.logprob for option in entry.top_logprobs] for entry in reply.logprobs])
    torch.testing.assert_close(ours, top, atol=2e-4, rtol=0)
    attention = expected.attentions[:, :, prompt.encoder_inputs[-1].stop : length, :length].mean((0, 1, 2))
    np.testing.assert_allclose(received, attention, atol=1e-5)

    scored, again = (ask(engines(family), prompt_logprobs=0, return_token_ids=True) for _ in range(2))
    assert (scored.prompt_token_ids, scored.logprobs[-1].logprob) == (prompt.token_ids, reply.logprobs[-1].logprob)
    assert again.prompt_logprobs == scored.prompt_logprobs
    assert again.specdec.cached_tokens > 0
    rows = expected.logits.log_softmax(1)
    theirs = [None, *(rows[at, token_id].item() for at, token_id in enumerate(prompt.token_ids[1:]))]
    for placed in prompt.encoder_inputs:
        theirs[placed.start : placed.stop] = [None] * placed.content.num_tokens
    assert [entry.logprob for entry in scored.prompt_logprobs] == pytest.approx(theirs, abs=2e-4)

    whole = ask(engines(family), prompt_token_ids=prompt.token_ids + reply.token_ids, prompt_logprobs=5, max_tokens=0)
    assert [(e.logprob, e.rank) for e in whole.prompt_logprobs[length:]] == [
        (e.logprob, e.rank) for e in reply.logprobs
    ]


@pytest.mark.parametrize("keep_ratio", [0, 0.1, 0.5, 1])
def test_the_promise_holds_at_any_keep_ratio(engines, family, keep_ratio, free_drafts):
    plain = ask(engines(family), speculation="off", prompt_cache_key=f"plain {keep_ratio}")
    reply = ask(engines(family), speculation="drafter", keep_ratio=keep_ratio)
    assert content(reply) == content(plain)
    video = reply.specdec.video
    assert (video.width, video.height, video.timestamps) == (64, 48, [0, 0.5, 1, 1.5, 2, 2.5])
    assert (video.kept_tokens, reply.specdec.drafted_tokens > 0) == (int(video.tokens * keep_ratio), True)


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_the_promise_holds_with_pruning_chunks_and_a_second_question(engines, video_model, family, free_drafts):
    """The other engine has more rows than the whole prompt, and gets no hit in its cache."""
    texts = ["What happens here, and what is likely to happen next?", "Who is that, over there at the back?"]
    with Engine({"model": video_model(family), "precision": "fp32"}, max_rows=999, name="tiny") as whole:
        plain = [ask(whole, text=text, speculation="off", prompt_cache_key=text) for text in texts]
    first, second = (ask(engines(family), text=text, speculation="drafter", prompt_cache_key="two") for text in texts)
    assert [content(first), content(second)] == list(map(content, plain))
    assert first.specdec.video.kept_tokens == first.specdec.video.tokens // 4
    assert second.specdec.cached_tokens > second.specdec.video.tokens
    assert accepted([first, second]) > 0


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_two_ranks_give_what_one_does_for_a_batch_of_clips_and_images(engines, video_model, family):
    messages = [question(("image", make_image())), question(("video", make_clip(3)), ("image", make_image(seed=1)))]
    requests = [{"messages": each, **SAMPLED, "max_tokens": 4} for each in messages]
    with Engine(
        {"model": video_model(family), "precision": "fp32", "tensor_parallel": 2}, "self", max_rows=30
    ) as group:
        replies = run_all(group, requests, speculation="drafter")
    for reply, request in zip(replies, requests, strict=True):
        expected = [entry.logprob for entry in engines(family).generate(**request).logprobs]
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=2e-4)


def test_a_self_drafter_attends_to_the_kept_slots_alone(engine, monkeypatch, without_graphs):
    keys, forward = {}, Decoder.forward

    def watch(self, rows, *arguments):
        keys.setdefault(self, []).append(int(self.workspace.trunk_lengths[0, 0]))
        return forward(self, rows, *arguments)

    monkeypatch.setattr(Decoder, "forward", watch)
    video = ask(engine, speculation="drafter", draft_tokens=1, max_tokens=3).specdec.video
    verifier, drafter = keys.values()
    assert drafter[0] + video.tokens - video.kept_tokens in verifier
    assert video.kept_tokens == 24


@pytest.mark.parametrize(
    ("family", "kind", "placement"),
    [
        ("qwen2_5_vl", "video", "replica"),
        ("llava_onevision", "video", "colocated"),
        ("smolvlm", "text", "replica"),
        ("qwen3_5", "video", "replica"),
    ],
)
def test_another_model_drafts_from_the_pruned_prompt(engines, video_model, family, kind, placement, tmp_path, encoded):
    drafter = save_video_checkpoint(tmp_path, family) if kind == "video" else save_checkpoint(tmp_path)
    drafting = {"speculation": "drafter", "draft_tokens": 2, "max_tokens": 200}
    workers = ({"model": folder, "precision": "fp32"} for folder in (video_model(family), drafter))
    with Engine(next(workers), next(workers) | {"placement": placement}, name="tiny") as engine:
        whole, pruned = (ask(engine, keep_ratio=ratio, **drafting) for ratio in (1, 0.2))
    assert len(encoded) == (2 if kind == "video" else 1)
    assert content(whole) == content(pruned) == content(ask(engines(family), speculation="off", max_tokens=200))
    assert pruned.specdec.drafted_tokens > pruned.specdec.accepted_tokens > 0
    # With the verifier's weights and all of the video, a drafter is never wrong.
    assert kind == "text" or whole.specdec.accepted_tokens == whole.specdec.drafted_tokens > 0
    assert kind == "video" or whole.specdec.video.kept_tokens == 0


def test_a_drafter_with_another_token_layout_is_refused(video_model, tmp_path):
    other = save_video_checkpoint(tmp_path, "llava_onevision", vision_config={"patch_size": 8})
    with pytest.raises(ConfigError, match="turns a frame into other tokens"):
        Engine(video_model("llava_onevision"), other)


def test_clips_images_and_text_share_a_batch(engines, family):
    image, other = ("image", make_image(seed=3)), ("video", make_clip(6, seed=4))
    chats = [question(), question(image), question(other, image, ("video", CLIP)), [{"role": "user", "content": "Hi"}]]
    requests = [{"messages": chat, "video": {"fps": 2}, **SAMPLED} for chat in chats]
    together = run_all(engines(family), requests, speculation="drafter", prompt_cache_key="together")
    alone = [engines(family).generate(**request, speculation="off") for request in requests]
    assert list(map(content, together)) == list(map(content, alone))
    assert [reply.specdec.video is not None for reply in together] == [True, False, True, False]
    assert accepted(together) > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_tower_pauses_for_a_running_stream_and_changes_no_bit(video_model, encoded, monkeypatch, ranks):
    def slow_product(self, x):
        time.sleep(0.01)
        num_products[-1] += 1
        return product(self, x)

    def watch(self, work):
        num_products.append(0)
        result = step(self, work)
        num_outputs.append(len(result.outputs))
        return result

    num_products, num_outputs, product, step = [], [], PackedLinear.forward, Verifier.step
    clip = ("video", make_clip(4, seed=9))
    with Engine({"model": video_model("smolvlm"), "tensor_parallel": ranks}) as engine:
        unpaused = ask(engine, clip, max_tokens=2)
        monkeypatch.setattr(prefill, "SHARED_STEP_SECONDS", 0.025)
        monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
        monkeypatch.setattr(Verifier, "step", watch)
        monkeypatch.setattr(PackedLinear, "forward", slow_product)
        stream = engine.stream("Hi", ignore_eos=True, speculation="off")
        next(stream)
        paused = ask(engine, clip, max_tokens=2, prompt_cache_key="cold")
        stream.close()
    assert content(paused) == content(unpaused)
    assert sum(num_products) > 24
    assert max(num_products) <= 4 * ranks
    assert all(outputs for products, outputs in zip(num_products, num_outputs, strict=True) if products)


def test_a_cancelled_clip_stops_its_tower_and_harms_no_later_one(video_model, monkeypatch):
    def slow_product(self, x):
        time.sleep(0.02)
        has_begun.set()
        return product(self, x)

    has_begun, product = threading.Event(), PackedLinear.forward
    with Engine(video_model("smolvlm")) as engine:
        expected = ask(engine, prompt_cache_key="alone")
        with monkeypatch.context() as patch:
            patch.setattr(prefill, "SHARED_STEP_SECONDS", 0.01)
            patch.setattr(PackedLinear, "forward", slow_product)
            cancelled = engine._submit(engine._generate(make_request(question(), {})))
            assert has_begun.wait(30)
            cancelled.cancel()
            eventually(lambda: not any(thread.name == "specdec-pausable" for thread in threading.enumerate()))
        assert content(ask(engine)) == content(expected)


def test_media_are_cached_for_one_tenant_only(video_model, encoded, monkeypatch):
    decoded, decode = [], MediaDecoder.decode
    monkeypatch.setattr(MediaDecoder, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    counts = []
    with Engine(video_model("smolvlm"), prefix_cache=False) as engine:
        for tenant in "one", "one", "another":
            ask(engine, max_tokens=1, prompt_cache_key=tenant)
            counts.append((len(decoded), sum(map(len, encoded.values()))))
    assert counts == [(1, 6), (1, 6), (2, 12)]


def test_a_media_parts_own_options_are_honoured_or_refused(engine):
    def timestamps(part):
        reply = engine.generate([{"role": "user", "content": [part]}], video={"fps": 2}, max_tokens=1)
        return reply.specdec.video.timestamps

    url = f"data:video/mp4;base64,{base64.b64encode(CLIP).decode()}"
    assert timestamps({"type": "video", "video": CLIP, "fps": 1}) == [0, 1, 2]
    assert len(timestamps({"type": "video_url", "video_url": {"url": url, "max_frames": 2, "detail": "auto"}})) == 2
    with pytest.raises(InvalidRequestError, match="num_frames: unknown"):
        timestamps({"type": "video_url", "video_url": {"url": url}, "num_frames": 2})
    with pytest.raises(InvalidRequestError, match="fps is for a video"):
        timestamps({"type": "image", "image": make_image(), "fps": 1})


def test_text_parts_are_joined_by_a_newline_beside_media_too(engine):
    def reply(*texts):
        parts = [{"type": "image", "image": make_image()}, *({"type": "text", "text": text} for text in texts)]
        return content(engine.generate([{"role": "user", "content": parts}], **SAMPLED))

    assert reply("What is", "this") == reply("What is\nthis") != reply("What isthis")


def test_decoded_clips_wait_for_room_in_the_budget(video_model, monkeypatch):
    held, hold = [], ByteBudget.hold_pixels
    monkeypatch.setattr(ByteBudget, "hold_pixels", lambda self, *args: hold(self, *args) or held.append(self.num_bytes))
    requests = [{"messages": question(("video", make_clip(12, seed=seed))), "video": {"fps": 2}} for seed in range(10)]
    clip_bytes = 3 * 6 * 3 * 32 * 32  # three copies of six frames
    with Engine(video_model("smolvlm"), limits={"max_buffered_bytes": 2 * clip_bytes}) as engine:
        assert len(run_all(engine, requests, **SAMPLED)) == 10
        assert engine._service.budget.num_bytes == 0
    assert 2 * clip_bytes <= max(held) <= 3 * clip_bytes  # two are decoded at once


def test_a_second_question_reuses_the_clip_and_another_clip_does_not(engines, family, encoded):
    engine, cache = engines(family), {"prompt_cache_key": "questions"}
    first = ask(engine, **cache)
    encoded.clear()
    second = ask(engine, text="And why?", **cache)
    assert not encoded
    assert second.specdec.cached_tokens > first.specdec.video.tokens - 16

    other = ("video", make_clip(12, seed=5))
    reply = ask(engine, other, **cache)
    assert content(reply) == content(ask(engine, other, prompt_cache_key="fresh")) != content(first)
    assert reply.usage == first.usage


def test_auto_scores_a_clip_once_and_drafter_mode_for_each_question(video_model, monkeypatch):
    kept, prune = [], pruning.prune
    monkeypatch.setattr(pruning, "prune", lambda scores, ratio: kept.append(scores.tolist()) or prune(scores, ratio))
    with Engine(video_model("smolvlm"), "self") as engine:
        for text, speculation in ("What?", "auto"), ("And why?", "auto"), ("And why?", "drafter"):
            ask(engine, text=text, speculation=speculation, max_tokens=2)
    assert kept[0] == kept[1] != kept[2]


def test_the_same_frames_at_another_pace_are_another_prefix(engines):
    engine, slow = engines("qwen2_5_vl"), ("video", make_clip(12, fps=1))
    fast = ask(engine, fps=4)
    assert content(ask(engine, slow, fps=1)) == content(ask(engine, slow, fps=1, prompt_cache_key="x")) != content(fast)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "video_url", "video_url": {"url": "http://127.0.0.1:1/clip.mp4"}}, "nothing is fetched"),
        ({"type": "video_url", "video_url": {"url": "file:///etc/hosts"}}, "nothing is fetched"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,a$b"}}, "base64 is damaged"),
        ({"type": "video", "video": "clip.mp4"}, "send the file itself"),
        ({"type": "video", "video": b""}, "video"),
        ({"type": "image", "image": CLIP}, "image"),
        (
            {"type": "video", "video": make_clip(200, width=16, height=16), "max_tokens": 9999},
            r"\d+ tokens, but the context has room for 2047; lower video.max_tokens",
        ),
        ({"type": "video", "video": CLIP, "start": 2, "end": 1}, r"end \(1\) is not after start \(2\)"),
        ({"type": "video", "video": CLIP, "skip_static": 1.5}, "skip_static"),
        ({"type": "image", "image": make_image(), "start": 0}, "start is for a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_media_are_named_before_the_tower_runs(engine, encoded, part, named):
    with pytest.raises(InvalidRequestError, match=named):
        engine.generate([{"role": "user", "content": [part]}], video={"fps": 4})
    assert not encoded


def test_long_clips_are_thinned_to_their_share_of_the_context(engines):
    engine = engines("llava_onevision")
    clip = "video", make_clip(250, width=16, height=16)
    for count in 1, 2:
        video = ask(engine, *[clip] * count, fps=4, max_tokens=1).specdec.video
        assert (1500 < video.tokens <= 1536, video.timestamps[-1]) == (True, 62.25)


def test_a_parts_settings_win_and_the_reply_shows_the_frames(engine):
    clip = make_clip(make_frames(3)[[0, 0, 1, 1, 1, 2, 2, 2]])
    part = {"type": "video", "video": clip, "start": 0, "skip_static": 0.03}
    settings = {"fps": 4, "start": 1, "end": 1.5}
    video = engine.generate([{"role": "user", "content": [part]}], video=settings, max_tokens=1).specdec.video
    assert (video.timestamps, video.skipped_timestamps, video.tokens) == ([0, 0.5, 1.25], [0.25, 0.75, 1], 48)
    with pytest.raises(InvalidRequestError, match="is not after start"):
        engine.generate([{"role": "user", "content": [part | {"start": 1.5}]}], video=settings)


def test_a_tower_has_a_precision_of_its_own(video_model, verifier):
    replies = []
    for precision in None, "bf16", "w8a8":
        with Engine({"model": video_model("smolvlm"), "tower_precision": precision}) as engine:
            replies.append(ask(engine, temperature=0, max_tokens=1))
    usual, same, narrow = replies
    assert content(usual) == content(same)
    assert narrow.system_fingerprint != usual.system_fingerprint
    assert 0 < abs(narrow.logprobs[0].logprob - usual.logprobs[0].logprob) < 0.3
    with pytest.raises(ConfigError, match="has no vision tower"):
        Engine({"model": verifier, "tower_precision": "w8a8"})


def test_a_long_encode_logs_its_progress(engine, monkeypatch, caplog):
    encode = VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *arguments: time.sleep(0.7) or encode(*arguments))
    monkeypatch.setattr(logging.getLogger("specdec"), "propagate", True)
    with caplog.at_level(logging.INFO, "specdec"):
        ask(engine, max_tokens=1, prompt_cache_key="progress")
    assert re.search(r"encoding media: \d+% \(\d of 6 inputs\)", caplog.text)


def test_generate_and_prune_find_the_video_model(run, engine, verifier, video_model, tmp_path):
    workers = [{"model": verifier}, {"model": video_model("smolvlm"), "precision": "fp32"}]
    config = write_config(tmp_path, {"models": [{"name": str(n), "verifier": w} for n, w in enumerate(workers)]})
    (clip := tmp_path / "a clip.mp4").write_bytes(CLIP)
    expected = engine.generate(question(text="Hi"), seed=1, max_tokens=8, video={"fps": 2}).text
    options = ["--config", config, "--fps", 2]
    assert run("generate", "Hi", "--video", clip, *options, "--seed", 1, "--max-tokens", 8) == (0, f"{expected}\n")

    status, printed = run("prune", clip, *options, "--keep-ratio", 0.5, "--output", tmp_path / "kept.png")
    total, by_score, by_spread = [int(word) for word in printed.split() if word.isdigit()]
    assert (status, total, by_score + by_spread, by_score > 0 < by_spread) == (0, 96, 48, True)
    assert Image.open(tmp_path / "kept.png").width > 900

    clip.write_bytes(make_clip(make_frames(2)[[0, 0, 0, 0, 1, 1, 1, 1]]))
    status, printed = run("prune", clip, *options, "--skip-static", 0.03, "--output", tmp_path / "kept.png")
    assert (status, printed.splitlines()[1]) == (0, "2 of 4 frames were static, at these seconds: 0.50, 1.50")
