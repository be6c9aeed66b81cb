"""The bodies of the routes that change weights and adapters, in SGLang's and vLLM's forms."""

from typing import Annotated

from pydantic import Field

from specdec.validation import Schema

Location = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]


class WeightsUpdate(Schema):
    model_path: Location
    model: str | None = None
    flush_cache: bool = True  # it always is
    weight_version: str | None = None  # the fingerprint serves as one
