"""Names all that decides a reply, besides its request.

A verifier names its weights and its arithmetic, and ingress adds what made the prompt. A setting counts unless it is
listed here as one that does not, so a new one cannot be forgotten.
"""

import hashlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from specdec.config import Limits, ModelConfig

# They decide how soon a reply comes, and where.
_SPEED_SETTINGS = {
    "name",
    "drafter",
    "speculation",
    "draft_tokens",
    "draft_shape",
    "draft_from_history",
    "alignment_sampling",
    "prefix_cache",
    "max_sequences",
    "max_rows",
}
_SPEED_SETTINGS_OF_A_WORKER = {"threads", "cache_tokens", "spans_nodes", "replicas", "cpus"}
_SPEED_SETTINGS_OF_A_CLIP = {"keep_ratio", "guided"}
# What these come to counts in their place: the files' bytes, the formats, the kernels, the order of the
# sums, the context and the date.
_RESOLVED_SETTINGS = {"adapters", "context_length", "template_date"}
_RESOLVED_SETTINGS_OF_A_WORKER = {
    "model",
    "revision",
    "adapter",
    "tower_precision",
    "device",
    "instruction_set",
    "tensor_parallel",
}
# A request beyond one of these fails. It never gets another reply.
_REFUSING_LIMITS = {
    "max_request_bytes",
    "max_buffered_bytes",
    "max_upload_pause_seconds",
    "max_queued_requests",
    "max_choices",
    "max_unread_tokens",
    "max_frame_pixels",
    "max_image_pixels",
    "max_video_seconds",
    "max_fetch_seconds",
    "max_decode_seconds",
    "max_schema_seconds",
    "max_step_seconds",
    "max_failover_seconds",
}
# Their code reads weights, writes prompts, decodes pictures, builds grammars or computes a part of a pass.
LIBRARIES = (
    "av",
    "bitsandbytes",
    "compressed-tensors",
    "gguf",
    "jinja2",
    "llguidance",
    "num2words",
    "numpy",
    "pi-heif",
    "pillow",
    "sentencepiece",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
)


def fingerprint(*parts: object) -> str:
    """Of plain data, whose `repr` is the same in every process."""
    return f"fp_{hashlib.sha256(repr(parts).encode(errors='backslashreplace')).hexdigest()[:16]}"


def deciding_settings(config: ModelConfig, **options: Any) -> dict[str, Any]:
    """`options` are those of `model_dump`."""
    left_out: dict[str, Any] = dict.fromkeys(_SPEED_SETTINGS | _RESOLVED_SETTINGS, True)
    left_out["verifier"] = _SPEED_SETTINGS_OF_A_WORKER | _RESOLVED_SETTINGS_OF_A_WORKER
    left_out["video"] = _SPEED_SETTINGS_OF_A_CLIP
    return config.model_dump(mode="json", exclude=left_out, **options)


def deciding_limits(limits: Limits) -> dict[str, Any]:
    return limits.model_dump(exclude=_REFUSING_LIMITS)


@cache
def software() -> str:
    """Our own source, and the versions of Python and the libraries."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    return fingerprint(source.hexdigest(), python_version(), *map(_version, LIBRARIES))


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # the check of a GPU runs without most of them
        return None
