"""Runs a clip's prefill without a router, to show what pruning makes of it."""

import asyncio

import numpy as np

from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.engine.threaded_gang import load_in_process
from specdec.ingress.admission import Admission
from specdec.progress import LoggedProgress
from specdec.protocol.media import Media
from specdec.protocol.steps import Prefill
from specdec.router.pruning import video_positions
from specdec.router.scheduler import Scheduler, Sequence
from specdec.worker.verifier import Verifier


def score_clip(config: ModelConfig, limits: Limits, request: Request) -> tuple[Media, np.ndarray]:
    """The request's one clip, and the verifier's attention to each of its tokens."""
    config = config.model_copy(update={"drafter": None, "speculation": "off"})
    admission = Admission(config, limits)
    verifier, dismiss = load_in_process(config, "verifier")
    try:
        media, sequence = asyncio.run(_admit(admission, request, verifier))
        sequence.scored_from = int(video_positions(sequence)[-1]) + 1
        scores = _prefill(verifier, sequence).scores
    finally:
        dismiss()
    assert scores is not None
    return media, scores[video_positions(sequence)]


async def _admit(admission: Admission, request: Request, verifier: Verifier) -> tuple[Media, Sequence]:
    try:
        sequence, _ = await admission.admit(request, info := verifier.reset())
        return (await admission.read_media(admission.with_defaults(request), info.context_length))[0], sequence
    finally:
        admission.close()


def _prefill(verifier: Verifier, sequence: Sequence) -> Prefill:
    scheduler = Scheduler(verifier.runner.pages.num_pages, verifier.runner.max_rows, 1)
    scheduler.add(sequence)
    progress = LoggedProgress(total=sequence.num_prompt_tokens, desc="reading the clip", unit="tokens")
    while not (result := verifier.step(step := scheduler.schedule())).outcomes:
        scheduler.commit(step, result)
        progress.update(step.rows[sequence.id])
    return result.outcomes[sequence.id].prefill or Prefill()
