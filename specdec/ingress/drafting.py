"""How a request is drafted, from its own fields and its model's defaults."""

from specdec.api.request import Request
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.head_configs import is_head
from specdec.config import DrafterConfig
from specdec.ingress.terms import Terms
from specdec.protocol.requests import DraftSettings, Outline


def sees_video(drafter: DrafterConfig) -> bool:
    if drafter.is_self or is_head(drafter.checkpoint):
        return True
    return read_architecture(drafter.checkpoint).vision_family is not None


def draft_settings(
    request: Request, terms: Terms, outlines: list[Outline], *, drafter_sees_video: bool
) -> DraftSettings:
    config = terms.config
    speculation = request.speculation or config.speculation
    if request.verification == "conditional":
        speculation = "retrieval"

    aligns = request.alignment_sampling
    if aligns is None and speculation in ("auto", "retrieval"):
        aligns = config.alignment_sampling
    if aligns is None:
        aligns = speculation == "retrieval"

    keep_ratio = 1.0
    if config.drafter and speculation in ("auto", "drafter"):
        keep_ratio = request.video.keep_ratio if drafter_sees_video else 0

    return DraftSettings(
        speculation=speculation,
        draft_tokens=request.draft_tokens or config.draft_tokens,
        draft_shape=request.draft_shape or config.draft_shape,
        aligns=aligns,
        keep_ratio=keep_ratio,
        is_guided=request.video.guided,
        uses_history=speculation == "auto" and _uses_history(request, terms),
        outlines=outlines if speculation == "auto" else [],
    )


def _uses_history(request: Request, terms: Terms) -> bool:
    """Drafts from earlier replies give those away, a token at a time. And many people may be behind one API key."""
    config = terms.config
    if config.draft_from_history is False or not (terms.caller.is_sole_user or request.prompt_cache_key):
        return False
    # Whoever turns the prefix cache off will not want this either.
    settings = [request.draft_from_history, config.draft_from_history, config.prefix_cache]
    return next(setting for setting in settings if setting is not None)
