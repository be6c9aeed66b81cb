"""The memory that a reply takes until its client has read it."""

from typing import NamedTuple

from specdec.api.request import Request
from specdec.ingress.admission import Admitted

_TOKEN_BYTES = 128  # its id and its text
_ID_BYTES = 8  # of a prompt's token, as JSON
_ENTRY_BYTES = 256  # of a logprob or an origin


class ReplySize(NamedTuple):
    echo_bytes: int  # of all that it tells of its prompts
    token_bytes: int  # of each that is generated
    num_expected_tokens: int  # that the request has asked for

    @classmethod
    def of(cls, request: Request, prompts: list[Admitted]) -> "ReplySize":
        """`request` is any of those that the prompts came from."""
        logprob_bytes = _ENTRY_BYTES * (1 + request.top_logprobs) if request.logprobs else 0
        scoring_bytes = 0 if request.prompt_top_logprobs is None else _ENTRY_BYTES * (1 + request.prompt_top_logprobs)
        is_length_given = request.max_tokens is not None or request.ignore_eos
        echo_bytes = 0
        num_tokens = 0
        for admitted in prompts:
            num_prompt_tokens = len(admitted.tokenized.prompt)
            echo_bytes += len(admitted.echo or "")
            echo_bytes += (scoring_bytes + _ID_BYTES * request.return_token_ids) * num_prompt_tokens
            most = admitted.tokenized.max_length - num_prompt_tokens
            num_tokens += most if is_length_given else min(most, request.min_tokens)
        token_bytes = _TOKEN_BYTES + logprob_bytes + _ENTRY_BYTES * request.token_origins
        return cls(request.n * echo_bytes, token_bytes, request.n * num_tokens)

    def bytes_with(self, num_tokens: int) -> int:
        return self.echo_bytes + num_tokens * self.token_bytes

    def tokens_within(self, num_bytes: int) -> int:
        return (num_bytes - self.echo_bytes) // self.token_bytes
