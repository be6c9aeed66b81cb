"""Runs a clip's prefill without a router, to show what pruning makes of it."""

import asyncio

import numpy as np

from specdec.api.caller import SOLE_USER
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig
from specdec.engine.threaded_ranks import load_in_process
from specdec.errors import InvalidRequestError
from specdec.ingress.admission import Admission
from specdec.ingress.budget import ByteBudget
from specdec.ingress.parser import Parser
from specdec.ingress.schemas import SchemaCompiler
from specdec.progress import LoggedProgress
from specdec.protocol.media import Media
from specdec.protocol.requests import TokenizedRequest
from specdec.protocol.steps import NewSequence, Step
from specdec.router.pruning import video_positions
from specdec.sandbox import ForkServer, SandboxPool
from specdec.worker.verifier import Verifier


def score_clip(config: ModelConfig, limits: Limits, request: Request) -> tuple[Media, np.ndarray]:
    """The request's one clip, and the verifier's attention to each of its tokens."""
    config = config.model_copy(update={"drafter": None, "speculation": "off"})
    verifier, dismiss = load_in_process(config, "verifier")
    try:
        clip, tokenized = asyncio.run(_admit(config, limits, request, verifier.reset().context_length))
        positions = video_positions(tokenized.prompt)
        return clip, _attention(verifier, tokenized, scored_from=int(positions[-1]) + 1)[positions]
    finally:
        dismiss()


async def _admit(config: ModelConfig, limits: Limits, request: Request, room: int) -> tuple[Media, TokenizedRequest]:
    schemas = SchemaCompiler(SandboxPool(ForkServer(Parser), 1))
    admission = Admission(config, schemas, ByteBudget(limits.max_buffered_bytes))
    try:
        admitted = await admission.admit(request, admission.terms(SOLE_USER, limits, room), owner=None)
    finally:
        if admission.reader:
            admission.reader.decoders.server.close()
    return admitted.media[0], admitted.tokenized


def _attention(verifier: Verifier, request: TokenizedRequest, scored_from: int) -> np.ndarray:
    rows = {0: verifier.runner.max_rows}
    progress = LoggedProgress(total=len(request.prompt), desc="reading the clip", unit="tokens")
    result = verifier.step(Step(admitted=[NewSequence(0, 0, request, scored_from=scored_from)], prefills=rows))
    while not result.outputs:
        progress.update(result.num_computed_tokens.get(0, progress.n) - progress.n)
        result = verifier.step(Step(prefills=rows) if progress.n < len(request.prompt) else Step(resting=[0]))
    scores = result.prefills[0].scores
    if scores is None:
        raise InvalidRequestError("the prompt has no token after the clip, so nothing attends to it")
    return scores
