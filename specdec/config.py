"""The `args` of a Serve config, which are also the settings of `specdec.Engine`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specdec.errors import ConfigError
from specdec.precision import Precision
from specdec.validation import Schema

Speculation = Literal["auto", "off", "drafter", "retrieval"]
DraftTokens = Annotated[int, Field(ge=1, le=32)]
Count = Annotated[int, Field(ge=1, strict=True)]


class WorkerConfig(Schema):
    model: str = Field(min_length=1)
    precision: Precision = Precision.BF16
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    instruction_set: Literal["avx512_bf16", "avx512", "avx2", "portable"] | None = None
    cache_tokens: Annotated[Count, Field(ge=16)] | None = None
    tensor_parallel: Count = 1
    replicas: Count = 1

    @field_validator("tensor_parallel", "replicas")
    @classmethod
    def _only_one(cls, count: int) -> int:
        if count > 1:
            raise ValueError("only 1 is supported")
        return count


class DrafterConfig(WorkerConfig):
    precision: Precision = Precision.W8A8
    placement: Literal["replica", "colocated"] = "replica"

    @property
    def is_self(self) -> bool:
        return self.model == "self"

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_self_drafter(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("model") != "self":
            return fields
        return fields | {
            "precision": fields.get("precision") or "w4a8",
            "placement": fields.get("placement") or "colocated",
        }

    @model_validator(mode="after")
    def _shares_the_verifiers_hardware(self) -> Self:
        own_hardware = self.device != "auto" or self.threads or self.instruction_set
        if self.placement == "colocated" and own_hardware:
            raise ValueError("a colocated drafter uses the verifier's device, threads and instruction_set")
        if self.is_self and (self.placement != "colocated" or self.cache_tokens):
            raise ValueError("a self-drafter uses the verifier's KV cache, so it is colocated and has no cache_tokens")
        return self


class ConditionalThreshold(Schema):
    """A token from the prompt is accepted when its probability reaches `alpha * entropy + beta`."""

    alpha: float = Field(0.1, ge=0)
    beta: float = Field(0.1, gt=0, le=1)


class ModelConfig(Schema):
    name: str = Field(min_length=1)
    verifier: WorkerConfig
    drafter: DrafterConfig | None = None
    speculation: Speculation = "auto"
    draft_tokens: DraftTokens | None = None
    alignment_sampling: bool | None = None  # by default, whenever retrieval is the only source
    conditional_threshold: ConditionalThreshold = ConditionalThreshold()
    prefix_cache: bool = True
    context_length: Annotated[Count, Field(ge=2)] | None = None
    max_sequences: Count = 64
    max_rows: Count | None = None

    @field_validator("speculation", mode="before")
    @classmethod
    def _unquoted_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # as YAML reads it

    @model_validator(mode="after")
    def _has_its_drafter(self) -> Self:
        if self.speculation == "drafter" and not self.drafter:
            raise ValueError("speculation is 'drafter', but no drafter is set")
        if self.verifier.precision is Precision.W4A4:
            raise ValueError("verifier.precision: w4a4 is for drafters only")
        return self

    def drafter_at(self, placement: str) -> DrafterConfig | None:
        return self.drafter if self.drafter and self.drafter.placement == placement else None

    def memory_share(self, role: str) -> float:
        """The verifier's or the drafter's part of the memory for KV caches, on a device that both use."""
        drafter_share = 0.2 if self.drafter_at("replica") else 0
        return drafter_share if role == "drafter" else 1 - drafter_share


class Limits(Schema):
    max_request_bytes: Count = 256 << 20
    max_queued_requests: Count = 1024


class ServerConfig(Schema):
    error_type = ConfigError

    models: list[ModelConfig] = Field(min_length=1)
    limits: Limits = Limits()
    allow_remote_clients_without_api_key: bool = False

    @field_validator("models")
    @classmethod
    def _distinct_names(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        names = [model.name for model in models]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {repeated[0]!r} is used twice")
        return models
