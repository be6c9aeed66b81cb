"""A request's line in the log: counts, times and why it failed, but never a word that its client sent."""

import logging
import re

from specdec import errors
from specdec.api.request import Request
from specdec.config import Limits
from specdec.ingress.generation import Generation
from specdec.validation import quote

_logger = logging.getLogger("specdec.requests")

# Their messages are about the server. Any other may quote the request, so only names of ours are taken from it.
_ABOUT_THE_SERVER = (
    errors.QueueFullError,
    errors.RequestTooLargeError,
    errors.UnavailableError,
    errors.UploadTimeoutError,
)
_FIELDS = {*Request.model_fields, "image", "input", "system", "tokens", "stream", "stream_options"}
_FIRST_WORD = re.compile(r"\w*")


def log_request(
    request_id: str, status: str, seconds: float, generation: Generation | None, error: BaseException | None
) -> None:
    if not _logger.isEnabledFor(logging.INFO):
        return
    fields = [f"id={quote(request_id)}", f"status={status}", *(_counts(generation) if generation else ())]
    fields.append(f"seconds={seconds:.3f}")
    if isinstance(error, Exception):
        fields.append(f"reason={_reason(error)!r}")
    _logger.info("request %s", " ".join(fields))


def _counts(generation: Generation) -> list[str]:
    statistics = [choice.statistics for choice in generation.choices]
    return [
        f"model={generation.model!r}",
        f"prompt_tokens={generation.usage.prompt_tokens}",
        f"cached_tokens={sum(each.cached_tokens for each in statistics[:: generation.n])}",
        f"completion_tokens={generation.usage.completion_tokens}",
        f"verifier_passes={sum(each.verifier_passes for each in statistics)}",
        f"first_token_seconds={generation.first_token_seconds or 0:.3f}",
    ]


def _reason(error: Exception) -> str:
    """The field that was at fault, and the limit that it ran into."""
    message = str(error)
    if isinstance(error, _ABOUT_THE_SERVER):
        return message
    if not isinstance(error, errors.SpecdecError):
        return "failed"
    limits = [name for name in Limits.model_fields if name in message]
    problem = error.code or (f"past {limits[0]}" if limits else "refused")
    field = _FIRST_WORD.findall(message)[0]
    return f"{field}: {problem}" if field in _FIELDS else problem
