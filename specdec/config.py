"""The `args` of a Serve config, which are also the settings of `specdec.Engine`."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_validator

from specdec.errors import ConfigError
from specdec.precision import CachePrecision, Precision
from specdec.validation import Schema

Speculation = Literal["auto", "off", "drafter", "retrieval"]
DraftShape = Literal["chain", "tree"]
InstructionSet = Literal[
    "amx", "avx512_bf16", "avx512", "avx512_no_vnni", "avx2", "neon_bf16", "neon_i8mm", "neon_dotprod", "portable"
]
DraftTokens = Annotated[int, Field(ge=1, le=32)]
Count = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0)]
FrameRate = Annotated[float, Field(ge=1e-6, le=1000)]
Name = Annotated[str, Field(min_length=1)]
FrameCount = Annotated[int, Field(ge=1)]

WITH_ADAPTER = " with the adapter "

# What `user_config` may change in a running server, besides the limits.
_LIVE_SETTINGS = {
    "speculation",
    "draft_tokens",
    "draft_shape",
    "draft_from_history",
    "alignment_sampling",
    "conditional_threshold",
    "video",
}
# transformers' renderer has parameters of these names, so a template could never see such a variable.
_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def check_template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise ValueError(f"{min(reserved)} cannot be set here")
    return variables


def _check_host(host: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", host.lower()):
        raise ValueError("expected HOST or HOST:PORT, without a scheme, a path or a wildcard")
    return host.lower()


class Autoscaling(Schema):
    min: Count = 1
    max: Count
    target_sequences: Count = 32  # for each replica, running or waiting
    upscale_seconds: Seconds = 30  # for which the load must have called for a change
    downscale_seconds: Seconds = 600

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


Replicas = Annotated[
    Annotated[Count, Tag("count")] | Annotated[Autoscaling, Tag("range")],
    Discriminator(lambda value: "range" if isinstance(value, dict | Autoscaling) else "count"),
]


class WorkerConfig(Schema):
    model: str = Field(min_length=1)
    revision: Annotated[str, Field(min_length=1)] | None = None  # a branch, tag or commit on the hub
    adapter: Annotated[str, Field(min_length=1)] | None = None  # a LoRA, which is merged on load
    precision: Precision = Precision.BF16
    tower_precision: Literal["fp32", "bf16", "w8a8"] | None = None
    cache_precision: CachePrecision = "bf16"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    instruction_set: InstructionSet | None = None
    cache_tokens: Annotated[Count, Field(ge=16)] | None = None
    tensor_parallel: Count = 1
    spans_nodes: bool = False  # whether a replica's ranks may lie on several nodes
    replicas: Replicas = 1
    cpus: Annotated[float, Field(gt=0)] = 0.05  # that Ray sets aside for each rank; it places and scales by them

    @property
    def base(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def checkpoint(self) -> str:
        """What its files are found by. An adapter may bring a tokenizer and a vocabulary of its own."""
        return f"{self.base}{WITH_ADAPTER}{self.adapter}" if self.adapter else self.base

    def precision_of_tower(self, of_decoder: Precision) -> Precision:
        return Precision(self.tower_precision) if self.tower_precision else of_decoder.for_vocabulary

    @property
    def min_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas.min


class DrafterConfig(WorkerConfig):
    precision: Precision = Precision.W8A8
    placement: Literal["replica", "colocated"] = "replica"
    translate_tokens: bool = False  # for a text model that has another tokenizer than the verifier

    @property
    def is_self(self) -> bool:
        return self.model == "self"

    @property
    def is_built_in(self) -> bool:
        """Whether its weights are in the verifier's checkpoint."""
        return self.model in ("self", "mtp")

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_self_drafter(cls, fields: Any) -> Any:
        if isinstance(fields, str):  # `drafter: mtp`
            fields = {"model": fields}
        if not isinstance(fields, dict) or fields.get("model") != "self":
            return fields
        return {"precision": "w4a8", "placement": "colocated"} | {k: v for k, v in fields.items() if v is not None}

    @model_validator(mode="after")
    def _shares_the_verifiers_hardware(self) -> Self:
        own_hardware = self.device != "auto" or self.threads or self.instruction_set or self.replicas != 1
        if self.placement == "colocated" and own_hardware:
            raise ValueError("a colocated drafter uses the verifier's device, threads, instruction_set and replicas")
        if self.is_self and (self.placement != "colocated" or self.cache_tokens):
            raise ValueError("a self-drafter uses the verifier's KV cache, so it is colocated and has no cache_tokens")
        if self.is_self and (self.adapter or self.revision or self.tower_precision or self.cache_precision != "bf16"):
            raise ValueError("a self-drafter has the verifier's adapter, revision, tower_precision and cache_precision")
        if self.model == "mtp" and self.revision:
            raise ValueError("the MTP layer has the verifier's revision")
        return self


class ConditionalThreshold(Schema):
    """A token from the prompt is accepted when its probability reaches `alpha * entropy + beta`."""

    alpha: float = Field(0.1, ge=0)
    beta: float = Field(0.1, gt=0, le=1)


class ClipSettings(Schema):
    """Which of a clip's frames the model sees, and how large."""

    fps: FrameRate | None = None
    max_frames: FrameCount | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_pixels: Annotated[int, Field(ge=1)] | None = None  # of a frame, as the model sees it
    start: Annotated[float, Field(ge=0)] | None = None  # in seconds, as is the end
    end: Seconds | None = None
    skip_static: Annotated[float, Field(ge=0, le=1)] | None = None

    @model_validator(mode="after")
    def _ends_after_its_start(self) -> Self:
        if self.start and self.end and self.end <= self.start:
            raise ValueError(f"end ({self.end:g}) is not after start ({self.start:g})")
        return self

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(ClipSettings.model_fields), exclude_none=True)


class VideoSettings(ClipSettings):
    keep_ratio: float = Field(0.1, ge=0, le=1)
    guided: bool = True  # by the verifier's attention; otherwise the kept tokens are an even spread


class ModelConfig(Schema):
    name: str = Field(min_length=1)
    verifier: WorkerConfig
    drafter: DrafterConfig | None = None
    adapters: dict[Name, Name] = Field({})  # LoRAs that requests pick by these names
    speculation: Speculation = "auto"
    draft_tokens: DraftTokens | None = None
    draft_shape: DraftShape = "chain"  # of a draft whose size `draft_tokens` fixes
    alignment_sampling: bool | None = None  # by default, only with `speculation: retrieval`
    conditional_threshold: ConditionalThreshold = ConditionalThreshold()
    video: VideoSettings = VideoSettings()
    draft_from_history: bool | None = None  # by default, with the prefix cache
    chat_template: str | None = None  # in place of the checkpoint's
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_variables)] = Field({})
    template_date: date | None = None  # what a chat template takes for today
    prefix_cache: bool = True
    context_length: Annotated[Count, Field(ge=2)] | None = None
    max_sequences: Count = 64
    max_rows: Count | None = None

    @field_validator("speculation", mode="before")
    @classmethod
    def _unquoted_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # as YAML reads it

    @field_validator("chat_template", mode="before")
    @classmethod
    def _read_once(cls, template: Any) -> Any:
        """From here on it is the template itself, so every replica has the same one and needs no file."""
        if not isinstance(template, str | Path) or _is_template(str(template)):
            return template
        try:
            text = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"the file cannot be read as UTF-8 text: {error}") from None
        if not _is_template(text):
            raise ValueError("the file holds no Jinja template")
        return text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.speculation == "drafter" and not self.drafter:
            raise ValueError("speculation is 'drafter', but no drafter is set")
        if self.verifier.precision is Precision.W4A4:
            raise ValueError("verifier.precision: w4a4 is for drafters only")
        drafter = self.drafter_at("colocated")
        if drafter and drafter.tensor_parallel not in (1, self.verifier.tensor_parallel):
            raise ValueError("drafter.tensor_parallel: a colocated drafter has one rank, or all of the verifier's")
        return self

    @property
    def workers(self) -> dict[str, WorkerConfig]:
        """Those that have replicas of their own, by role."""
        workers = {"verifier": self.verifier}
        if drafter := self.drafter_at("replica"):
            workers["drafter"] = drafter
        return workers

    def drafter_at(self, placement: str) -> DrafterConfig | None:
        return self.drafter if self.drafter and self.drafter.placement == placement else None

    def memory_share(self, role: str) -> float:
        """One rank's part of this model's memory for KV caches, on a device that all its ranks use."""
        drafter_share = 0.2 if self.drafter_at("replica") else 0
        share = drafter_share if role == "drafter" else 1 - drafter_share
        return share / self.workers[role].tensor_parallel


def with_verifier_keys(model: dict[str, Any]) -> dict[str, Any]:
    """Moves those that stand beside a model's own keys, such as `precision`, under its `verifier`."""
    if not isinstance(model["verifier"], dict):
        return model
    keys = (model.keys() & WorkerConfig.model_fields.keys()) - {"model"}
    verifier = model["verifier"] | {key: model[key] for key in keys if model[key] is not None}
    return {key: value for key, value in model.items() if key not in keys} | {"verifier": verifier}


class Limits(Schema):
    max_request_bytes: Count = 256 << 20
    max_buffered_bytes: Count = 1 << 30  # of bodies and decoded media, with their copies, for each ingress replica
    max_upload_pause_seconds: Seconds = 30
    max_queued_requests: Count = 1024
    max_choices: Count = 128  # `n` times the prompts of one request
    max_unread_tokens: Count = 16_384
    max_frame_pixels: Count = 7680 * 4320
    max_image_pixels: Count = 64 << 20  # enough for a phone's photo
    max_video_seconds: Seconds = 7200
    max_video_frames: Count = 768
    max_fetch_seconds: Seconds = 30  # for all of a request's URLs
    max_decode_seconds: Seconds = 300
    max_schema_seconds: Seconds = 20  # to compile a schema, or to find the tokens that it allows in one round
    max_step_seconds: Seconds = 120  # after which a verifier counts as hung
    max_failover_seconds: Seconds = 900  # that a request waits for a replacement


class IngressConfig(Schema):
    replicas: Count = 1


class CorsConfig(Schema):
    allow_origins: list[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s]+)$")]] = Field([])


class ServerConfig(Schema):
    error_type = ConfigError

    models: list[ModelConfig] = Field(min_length=1)
    ingress: IngressConfig = IngressConfig()
    limits: Limits = Limits()
    cors: CorsConfig = CorsConfig()
    media_hosts: list[Annotated[str, AfterValidator(_check_host)]] = Field([])  # whose URLs ingress may fetch
    allow_remote_clients_without_api_key: bool = False
    cluster_autoscales: bool = False  # so a worker that finds no room waits for a node

    @field_validator("models")
    @classmethod
    def _distinct_names(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        names = [name for model in models for name in (model.name, *model.adapters)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {repeated[0]!r} is used twice")
        return models

    def with_user_config(self, user_config: Any) -> Self:
        changes = _UserConfig.parse(user_config)
        fields = self.model_dump(exclude_unset=True)
        models = {model["name"]: model for model in fields["models"]}
        for name, settings in changes.models.items():
            if name not in models:
                raise ConfigError(f"models: {name!r} is not served, only {', '.join(models)}")
            if fixed := settings.keys() - _LIVE_SETTINGS:
                raise ConfigError(
                    f"{min(fixed)} cannot change in a running server, only {', '.join(sorted(_LIVE_SETTINGS))}"
                )
            models[name] |= settings
        return self.parse(fields | {"limits": fields.get("limits", {}) | changes.limits})


class _UserConfig(Schema):
    error_type = ConfigError

    models: dict[str, dict[str, Any]] = Field({})
    limits: dict[str, Any] = Field({})
