"""Spells the tokens of logprobs, so that those of a text join to that text."""

from functools import cache

from specdec.api.reply import TokenLogprob
from specdec.ingress.detokenizer import Detokenizer
from specdec.protocol.outputs import Logprobs, LogprobTable
from specdec.text.tokenizer import ModelTokenizer


class Speller:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._alone = cache(self._spell_alone)

    def describe(self, token_id: int, text: str | None, offset: int, logprobs: Logprobs | None) -> TokenLogprob:
        """`text` is what the token added at `offset`. A control or stop token adds none, and keeps its spelling."""
        spelling, own_bytes = self._alone(token_id)
        if text is not None and token_id not in self._tokenizer.control_token_ids:
            if spelling == f" {text}":  # some tokenizers drop the space before the first word
                own_bytes = own_bytes[1:]
            spelling = text
        if not logprobs:
            return TokenLogprob(token_id, spelling, None, [], own_bytes, offset)
        top = []
        for rank, (other_id, logprob) in enumerate(logprobs.top, 1):
            other_spelling, other_bytes = (spelling, own_bytes) if other_id == token_id else self._alone(other_id)
            top.append(TokenLogprob(other_id, other_spelling, logprob, [], other_bytes, offset, rank))
        # A token that ties with others still has a rank of its own beside the best.
        own_rank = next((each.rank for each in top if each.token_id == token_id), max(logprobs.rank, len(top) + 1))
        return TokenLogprob(token_id, spelling, logprobs.chosen, top, own_bytes, offset, own_rank)

    def describe_prompt(self, token_ids: list[int], echo: str | None, table: LogprobTable | None) -> list[TokenLogprob]:
        """The first token has no logprob, nor have those of media."""
        prompt = echo or self._tokenizer.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        detokenizer = Detokenizer(self._tokenizer)
        entries = []
        offset = 0
        for index, token_id in enumerate(token_ids):
            text = detokenizer.add(token_id)
            if index == len(token_ids) - 1:
                text += detokenizer.flush()
            is_control = token_id in self._tokenizer.control_token_ids
            if is_control:
                text = self._alone(token_id)[0]
            text = _as_written(text, prompt, offset, is_control=is_control)
            logprobs = table.row(index - 1) if table and index and table.ranks[index - 1] else None
            entries.append(self.describe(token_id, text, offset, logprobs))
            offset += len(text)
        return entries

    def _spell_alone(self, token_id: int) -> tuple[str, list[int]]:
        own_bytes = self._tokenizer.token_bytes(token_id)
        return own_bytes.decode(errors="replace"), list(own_bytes)


def _as_written(text: str, prompt: str, offset: int, *, is_control: bool) -> str:
    """A tokenizer may put a control token or a space of its own into a prompt, or swallow the first space."""
    for variant in text, text.removeprefix(" "), f" {text}":
        if prompt.startswith(variant, offset):
            return variant
    return "" if is_control else text
