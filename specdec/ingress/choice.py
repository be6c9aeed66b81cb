"""A request's reply as it grows. It takes tokens one by one, so it cannot tell how they were found."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from specdec.api.reply import Reply, Statistics, TokenLogprob, TokenOrigin, Usage, VideoStatistics, join_by_choice
from specdec.api.request import Request
from specdec.errors import InvalidRequestError, QueueFullError
from specdec.ingress.detokenizer import Detokenizer, StopStrings
from specdec.models.tokenizer import ModelTokenizer
from specdec.protocol.steps import Logprobs, Outcome
from specdec.router.metrics import ModelMetrics
from specdec.router.scheduler import Sequence


class Inbox:
    """The chunks of all a request's choices, until its client reads them."""

    def __init__(self, max_unread_tokens: int) -> None:
        self.opened = time.monotonic()
        self._max_unread_tokens = max_unread_tokens
        self._unread: list[Reply] = []
        self._num_unread_tokens = 0
        self._changed = asyncio.Event()
        self._has_ending = asyncio.Event()
        self.error: Exception | None = None

    def put(self, chunk: Reply) -> None:
        if self._num_unread_tokens > self._max_unread_tokens:
            self.fail(QueueFullError(f"the client left more than {self._max_unread_tokens} tokens unread"))
        elif not self.error:
            self._unread.append(chunk)
            self._num_unread_tokens += len(chunk.token_ids)
            self._changed.set()
            if chunk.finish_reason:
                self._has_ending.set()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._changed.set()
        self._has_ending.set()

    async def gather(self, seconds: float) -> None:
        """Lets chunks pile up, but keeps no ending waiting."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_ending.wait()
        self._has_ending.clear()

    async def read(self) -> list[Reply]:
        """All that is new, as one chunk for each choice: a slow reader gets fewer, larger ones."""
        while not self._unread:
            if self.error:
                raise self.error
            self._changed.clear()
            await self._changed.wait()
        chunks, self._unread, self._num_unread_tokens = self._unread, [], 0
        return join_by_choice(chunks)


class Generation:
    """One choice."""

    def __init__(
        self,
        request: Request,
        sequence: Sequence,
        blank: Reply,
        video: VideoStatistics | None,
        tokenizer: ModelTokenizer,
        inbox: Inbox,
        metrics: ModelMetrics,
    ) -> None:
        self.sequence = sequence
        self.statistics = Statistics(sequence.sampling.seed, video=video)
        self.num_tokens = 0
        self.first_token_seconds: float | None = None
        self._request = request
        self._blank = blank
        self._tokenizer = tokenizer
        self._inbox = inbox
        self._metrics = metrics
        self._detokenizer = Detokenizer(tokenizer, () if request.messages else sequence.token_ids[-4:])
        self._stops = StopStrings(request.stop)
        self._last_time = inbox.opened

    def accept(self, outcome: Outcome) -> bool:
        if outcome.error:
            self.fail(InvalidRequestError(outcome.error))
            return True
        is_first, pieces = not self.num_tokens, []
        for token_id in outcome.token_ids:
            piece, finish_reason = self._add(token_id)
            pieces.append(piece)
            if finish_reason:
                break
        self._count(outcome, len(pieces), is_first)

        token_ids, sources = outcome.token_ids[: len(pieces)], [*outcome.sources, "verifier"]
        chunk = replace(
            self._blank,
            system_fingerprint=self.sequence.fingerprint or "",
            text="".join(pieces),
            token_ids=token_ids,
            logprobs=list(map(self._describe, token_ids, outcome.logprobs)),
            token_origins=list(map(TokenOrigin, sources, pieces)) if self._request.token_origins else [],
        )
        if is_first and self._request.echo:
            chunk = self._with_prompt(chunk, outcome.prefill.logprobs if outcome.prefill else [])
        if finish_reason:
            prompt_tokens = self.sequence.num_prompt_tokens
            usage = Usage(prompt_tokens, self.num_tokens, prompt_tokens + self.num_tokens)
            chunk = replace(chunk, finish_reason=finish_reason, usage=usage, specdec=self.statistics)
        self._inbox.put(chunk)
        return bool(finish_reason or self._inbox.error)

    def fail(self, error: Exception) -> None:
        self._inbox.fail(error)

    def _add(self, token_id: int) -> tuple[str, str | None]:
        """The text that this token lets out, and the reason to finish, if there is one."""
        sequence = self.sequence
        self.num_tokens += 1
        is_stop = token_id in sequence.sampling.stop_token_ids
        is_last = is_stop or sequence.num_prompt_tokens + self.num_tokens == sequence.max_length
        text = ("" if is_stop else self._detokenizer.add(token_id)) + (self._detokenizer.flush() if is_last else "")
        if self.num_tokens >= sequence.sampling.min_tokens:
            text = self._stops.add(text)
        if is_last or self._stops.found:
            return text + self._stops.flush(), "stop" if is_stop or self._stops.found else "length"
        return text, None

    def _count(self, outcome: Outcome, num_tokens: int, is_first: bool) -> None:
        statistics, sequence, now = self.statistics, self.sequence, time.monotonic()
        statistics.verifier_passes += 1
        statistics.drafted_tokens += len(outcome.drafted)
        statistics.accepted_tokens += min(num_tokens, len(outcome.sources))
        seconds, self._last_time = now - self._last_time, now
        if not is_first:
            self._metrics.between_tokens.observe(seconds / num_tokens)
            return
        self.first_token_seconds, statistics.cached_tokens = seconds, sequence.num_cached_tokens or 0
        if video := statistics.video:
            statistics.video = replace(video, kept_tokens=video.tokens - sequence.num_pruned_tokens)
        self._metrics.first_token.observe(seconds)
        self._metrics.prompt_tokens.inc(sequence.num_prompt_tokens)
        self._metrics.cached_tokens.inc(statistics.cached_tokens)

    def _with_prompt(self, chunk: Reply, logprobs: list[Logprobs]) -> Reply:
        first, *rest = prompt = self.sequence.token_ids[: self.sequence.num_prompt_tokens]
        text = self._request.prompt or self._tokenizer.backend.decode(prompt, skip_special_tokens=False)
        entries = [TokenLogprob(first, self._tokenizer.spell(first), None), *map(self._describe, rest, logprobs)]
        return replace(chunk, text=text + chunk.text, prompt_logprobs=entries if self._request.logprobs else [])

    def _describe(self, token_id: int, logprobs: Logprobs) -> TokenLogprob:
        top = [TokenLogprob(other, self._tokenizer.spell(other), logprob) for other, logprob in logprobs.top]
        return TokenLogprob(token_id, self._tokenizer.spell(token_id), logprobs.chosen, top)
