"""Token ids and logprobs as JSON. What OpenAI's API lacks has vLLM's form."""

from typing import Any

from specdec.api.reply import Reply, TokenLogprob
from specdec.api.request import Request


class TokenFields:
    """Those that a request has asked for."""

    def __init__(self, request: Request) -> None:
        self.has_ids = request.return_token_ids
        self.has_logprobs = request.logprobs
        self._has_prompt_logprobs = request.prompt_logprobs is not None

    def of_prompt(self, reply: Reply) -> dict[str, Any]:
        """Empty for the chunks after a choice's first."""
        fields: dict[str, Any] = {"prompt_token_ids": reply.prompt_token_ids} if reply.prompt_token_ids else {}
        if self._has_prompt_logprobs and reply.prompt_logprobs:
            fields["prompt_logprobs"] = list(map(_by_id, reply.prompt_logprobs))
        return fields

    def ids(self, reply: Reply) -> dict[str, Any]:
        return {"token_ids": reply.token_ids} if self.has_ids else {}

    def all(self, reply: Reply) -> dict[str, Any]:
        logprobs = {"logprobs": spelled_logprobs(reply)} if self.has_logprobs else {}
        return self.of_prompt(reply) | self.ids(reply) | logprobs


def spelled_logprobs(reply: Reply) -> list[dict[str, Any]]:
    return [_spelled(entry) | {"top_logprobs": list(map(_spelled, entry.top_logprobs))} for entry in reply.logprobs]


def _spelled(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes}


def _by_id(entry: TokenLogprob) -> dict[int, Any] | None:
    """The prompt's own token comes first."""
    if entry.logprob is None:
        return None
    return {
        each.token_id: {"logprob": each.logprob, "rank": each.rank, "decoded_token": each.token}
        for each in (entry, *entry.top_logprobs)
    }
