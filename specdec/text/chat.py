"""All that a chat template is given."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any

from specdec.text.template_date import utc_today


@dataclass(frozen=True)
class Chat:
    """Its texts are escaped with `mark`, so whatever control tokens they spell are meant as such."""

    mark: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    endings: dict[str, str] = field(default_factory=dict)  # what to add to a prompt that ends with the key
    today: date = field(default_factory=utc_today)
