"""One request's reply as it grows. It takes tokens one by one, so it cannot tell how they were found."""

import asyncio
from dataclasses import replace

from specdec.api.reply import Reply, Statistics, TokenLogprob, TokenOrigin, Usage, join
from specdec.engine.messages import Logprobs, Outcome
from specdec.engine.scheduler import Sequence
from specdec.engine.text import Detokenizer, StopStrings
from specdec.models.tokenizer import ModelTokenizer


class Generation:
    def __init__(
        self,
        sequence: Sequence,
        tokenizer: ModelTokenizer,
        *,
        stops: list[str],
        continues_prompt: bool,
        reports_origins: bool,
        model: str,
        fingerprint: str,
    ) -> None:
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, sequence.token_ids[-4:] if continues_prompt else ())
        self._stops = StopStrings(stops)
        self._reports_origins = reports_origins
        self._blank = Reply(model, fingerprint, "", [], [])
        self._statistics = Statistics(sequence.sampling.seed)
        self._num_tokens = 0
        self._unread: list[Reply] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def accept(self, outcome: Outcome) -> bool:
        pieces: list[str] = []
        for token_id in outcome.token_ids:
            piece, finish_reason = self._add(token_id)
            pieces.append(piece)
            if finish_reason:
                break
        count = len(pieces)
        self._statistics.cached_tokens = self._sequence.num_cached_tokens or 0
        self._statistics.verifier_passes += 1
        self._statistics.drafted_tokens += outcome.num_drafted_tokens
        self._statistics.accepted_tokens += min(count, len(outcome.token_ids) - 1)

        token_ids = outcome.token_ids[:count]
        logprobs = list(map(self._describe, token_ids, outcome.logprobs))
        chunk = replace(self._blank, text="".join(pieces), token_ids=token_ids, logprobs=logprobs)
        if self._reports_origins:
            chunk = replace(chunk, token_origins=list(map(TokenOrigin, [*outcome.sources, "verifier"], pieces)))
        if finish_reason:
            prompt_tokens = self._sequence.num_prompt_tokens
            usage = Usage(prompt_tokens, self._num_tokens, prompt_tokens + self._num_tokens)
            chunk = replace(chunk, finish_reason=finish_reason, usage=usage, specdec=self._statistics)
        self._unread.append(chunk)
        self._changed.set()
        return finish_reason is not None

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def read(self) -> Reply:
        """All that is new, as one chunk: a slow reader gets fewer, larger ones."""
        while not self._unread:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        chunks, self._unread = self._unread, []
        return join(chunks)

    def _add(self, token_id: int) -> tuple[str, str | None]:
        """The text that this token lets out, and the reason to finish, if there is one."""
        sequence = self._sequence
        self._num_tokens += 1
        is_stop = token_id in sequence.sampling.stop_token_ids
        is_last = is_stop or sequence.num_prompt_tokens + self._num_tokens == sequence.max_length
        text = ("" if is_stop else self._detokenizer.add(token_id)) + (self._detokenizer.flush() if is_last else "")
        if self._num_tokens >= sequence.sampling.min_tokens:
            text = self._stops.add(text)
        if is_last or self._stops.found:
            return text + self._stops.flush(), "stop" if is_stop or self._stops.found else "length"
        return text, None

    def _describe(self, token_id: int, logprobs: Logprobs) -> TokenLogprob:
        top = [TokenLogprob(other, self._tokenizer.spell(other), logprob) for other, logprob in logprobs.top]
        return TokenLogprob(token_id, self._tokenizer.spell(token_id), logprobs.chosen, top)
