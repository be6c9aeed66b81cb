"""Video requests through the whole engine."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from specdec import Engine
from specdec.errors import ConfigError, InvalidRequestError
from specdec.models.decoder import Decoder
from specdec.models.vision.tower import VisionTower
from specdec.router import loop, pruning
from specdec.worker.verifier import Verifier
from tests.checkpoints import VOCAB_SIZE, save_checkpoint
from tests.replies import accepted, content, run_all
from tests.servers import write_config
from tests.video.checkpoints import save_video_checkpoint
from tests.video.clips import make_clip, make_image
from tests.video.oracle import model_outputs, raw_clip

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
    """A self-drafting fp32 engine for a family, whose prefill chunks cut through pieces."""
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
    """The pieces that each tower has been given."""
    pieces, encode = {}, VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, p: pieces.setdefault(self, []).append(p) or encode(self, p))
    return pieces


def test_logprobs_and_scores_match_transformers(engines, video_model, family, monkeypatch):
    scores, prune = [], loop.prune_by_scores
    monkeypatch.setattr(loop, "prune_by_scores", lambda sequence, s: scores.append((sequence, s)) or prune(sequence, s))
    reply = ask(engines(family), speculation="drafter", top_logprobs=5, prompt_cache_key="cold")
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens here?"}]}]
    clip = raw_clip(CLIP, reply.specdec.video.timestamps)
    expected = model_outputs(video_model(family), messages, [clip], reply.token_ids)

    length, (sequence, received) = len(expected.token_ids), scores[0]
    assert sequence.token_ids[: sequence.num_prompt_tokens] == expected.token_ids
    top = expected.logits[length - 1 : -1].log_softmax(1).topk(5).values
    ours = torch.tensor([[option.logprob for option in entry.top_logprobs] for entry in reply.logprobs])
    torch.testing.assert_close(ours, top, atol=2e-4, rtol=0)
    start, piece = sequence.pieces[-1]
    attention = expected.attentions[:, :, start + piece.num_tokens : length, :length].mean((0, 1, 2))
    np.testing.assert_allclose(received, attention, atol=1e-5)


@pytest.mark.parametrize("keep_ratio", [0, 0.1, 0.5, 1])
def test_the_promise_holds_at_any_keep_ratio(engines, family, keep_ratio, free_drafts):
    plain = ask(engines(family), speculation="off", prompt_cache_key=f"plain {keep_ratio}")
    reply = ask(engines(family), speculation="drafter", keep_ratio=keep_ratio)
    assert content(reply) == content(plain)
    video = reply.specdec.video
    assert (video.width, video.height, video.timestamps) == (64, 48, [0, 0.5, 1, 1.5, 2, 2.5])
    assert (video.kept_tokens, reply.specdec.drafted_tokens > 0) == (int(video.tokens * keep_ratio), True)


def test_a_self_drafter_attends_to_the_kept_slots_alone(engine, monkeypatch):
    keys, forward = {}, Decoder.forward

    def watch(self, token_ids, segments, embeddings=()):
        keys.setdefault(self, []).append(len(segments[0].slots) - len(segments[0].parents))
        return forward(self, token_ids, segments, embeddings)

    monkeypatch.setattr(Decoder, "forward", watch)
    video = ask(engine, speculation="drafter", draft_tokens=1, max_tokens=3).specdec.video
    verifier, drafter = keys.values()
    assert drafter[0] + video.tokens - video.kept_tokens in verifier
    assert video.kept_tokens == 24


@pytest.mark.parametrize(
    ("family", "kind", "placement"),
    [("qwen2_5_vl", "video", "replica"), ("llava_onevision", "video", "colocated"), ("smolvlm", "text", "replica")],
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


def test_a_running_stream_gets_a_token_for_every_piece_encoded(engine, encoded, monkeypatch):
    steps, step = [], Verifier.step

    def watch(self, work):
        before, result = sum(map(len, encoded.values())), step(self, work)
        steps.append((sum(map(len, encoded.values())) - before, len(result.outcomes)))
        return result

    stream = engine.stream("Hi", ignore_eos=True, speculation="off")
    clip = ("video", make_clip(12, seed=9))
    ask(engine, clip, max_tokens=1)  # so that decoding the clip cannot outlast the stream
    encoded.clear()
    monkeypatch.setattr(Verifier, "step", watch)
    next(stream)
    ask(engine, clip, max_tokens=1, prompt_cache_key="cold")
    stream.close()
    assert [(pieces, tokens > 0) for pieces, tokens in steps if pieces] == [(1, True)] * 6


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
        ({"type": "video", "video": "clip.mp4"}, "valid bytes"),
        ({"type": "video", "video": b""}, "video"),
        ({"type": "image", "image": CLIP}, "image"),
        (
            {"type": "video", "video": make_clip(200, width=16, height=16)},
            r"\d+ tokens, but the context has room for 2047",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_media_are_named_before_the_tower_runs(engine, encoded, part, named):
    with pytest.raises(InvalidRequestError, match=named):
        engine.generate([{"role": "user", "content": [part]}], video={"fps": 4})
    assert not encoded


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
