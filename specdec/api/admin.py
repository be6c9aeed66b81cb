"""The bodies of the routes that change weights and adapters, in SGLang's and vLLM's forms."""

from typing import Annotated

from pydantic import Field

from specdec.validation import Schema

Text = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]


class WeightsUpdate(Schema):
    model_path: Text
    model: str | None = None
    flush_cache: bool = True  # it always is
    weight_version: str | None = None  # the fingerprint serves as one


class AdapterUnload(Schema):
    lora_name: Text
    model: str | None = None
    lora_int_id: int | None = None  # the name is enough


class AdapterLoad(Schema):
    lora_name: Text
    lora_path: Text
    model: str | None = None
    load_inplace: bool = True  # it always replaces one of the same name
