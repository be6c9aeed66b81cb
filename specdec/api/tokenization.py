"""`/tokenize` and `/detokenize`, in vLLM's form."""

from specdec.api.exchange import Json, Translation, meaningful_fields
from specdec.api.request import Request, TokenIds
from specdec.validation import Schema


class TokenCount(Translation):
    """Takes any request, and gives the tokens of its prompt."""

    wants_spellings = False

    def __init__(self, body: Json, max_choices: int) -> None:
        fields = meaningful_fields(body)
        self.wants_spellings = bool(fields.pop("return_token_strs", False))
        self.request = Request.parse(fields)

    def answer(self, token_ids: list[int], context_length: int, spellings: list[str] | None) -> Json:
        return {"count": len(token_ids), "max_model_len": context_length, "tokens": token_ids, "token_strs": spellings}


class _Tokens(Schema):
    model: str | None = None
    tokens: TokenIds


class Detokenization(Translation):
    def __init__(self, body: Json, max_choices: int) -> None:
        self.request = _Tokens.parse(body)
