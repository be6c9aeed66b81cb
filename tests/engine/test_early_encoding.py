"""A clip's frames are encoded while its later ones are being decoded, in a real sandbox."""

import asyncio

import numpy as np
import pytest

from specdec import Engine
from specdec.ingress.media_reader import MediaReader
from specdec.models.vision.tower import VisionTower
from specdec.protocol.media import EarlyInput, EncoderInput
from specdec.runtime.early_inputs import EarlyInputs
from specdec.worker.verifier import Verifier
from tests.engine.test_video import ask
from tests.replies import content
from tests.video.clips import make_clip
from tests.waiting import eventually


@pytest.fixture(scope="module")
def engine(video_model):
    with Engine(video_model("llava_onevision"), context_length=2048) as engine:
        yield engine


@pytest.fixture
def encoded(monkeypatch):
    digests = []
    encode = VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda tower, each: digests.append(each.digest) or encode(tower, each))
    return digests


def test_frames_are_encoded_before_their_prompt_exists_and_only_once(engine, encoded, monkeypatch):
    build_prompt = MediaReader.build_prompt

    async def wait_for_the_tower(*arguments):
        await asyncio.to_thread(eventually, lambda: len(encoded) == 5)  # all but the last, which closes the clip
        return await build_prompt(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(MediaReader, "build_prompt", wait_for_the_tower)
        early = ask(engine, prompt_cache_key="early")
    assert len(encoded) == len(set(encoded)) == 6

    monkeypatch.setattr(EarlyInputs, "add", lambda *_: None)
    assert content(ask(engine, prompt_cache_key="late")) == content(early)
    assert len(encoded) == 12  # another tenant finds nothing of the first's


def test_a_busy_verifier_gets_no_early_frames(engine, monkeypatch):
    steps = []
    step = Verifier.step
    monkeypatch.setattr(Verifier, "step", lambda verifier, each: steps.append(each) or step(verifier, each))
    stream = engine.stream(prompt="Hi", ignore_eos=True, n=8)
    next(stream)
    ask(engine, ("video", make_clip(12, seed=1)), max_tokens=1)
    stream.close()
    assert not any(each.early_inputs for each in steps)


def test_frames_past_what_the_cache_holds_wait_for_their_prompt():
    inputs = EarlyInputs(max_tokens=10)
    frames = [EarlyInput(b"", EncoderInput.of(np.full((1, 3, 2, 2), i), (2, 2), is_video=True)) for i in range(3)]
    for frame in frames:
        inputs.add(frame)
    assert list(inputs.waiting) == frames[:2]
    inputs.clear()
    inputs.add(frames[2])
    assert list(inputs.waiting) == frames[2:]
