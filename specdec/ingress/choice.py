"""One choice of a reply as it grows. It takes tokens one by one, so it cannot tell how they were found."""

import hashlib
import json
from array import array
from dataclasses import replace

from specdec.api.reply import Reply, Statistics, TokenLogprob, TokenOrigin, ToolCall, Usage
from specdec.ingress.admission import Admission, Admitted
from specdec.ingress.detokenizer import Detokenizer, StopStrings
from specdec.ingress.dialects.reader import Delta, Start
from specdec.ingress.dialects.syntax import FunctionCall
from specdec.protocol.fingerprint import fingerprint
from specdec.protocol.outputs import VERIFIER, Output
from specdec.protocol.submissions import Started

_CONTEXT_TOKENS = 4  # of a prompt, from which a tokenizer knows how its continuation begins


class Choice:
    def __init__(self, index: int, admitted: Admitted, admission: Admission) -> None:
        request = admitted.tokenized
        self.index = index
        self.admitted = admitted
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.fingerprint = ""
        self.statistics = Statistics(admitted.seed, video=admitted.video)
        self._model = admitted.model
        self._speller = admission.speller
        self._min_tokens = request.sampling.min_tokens
        expected = admitted.expected
        is_new_message = expected and expected.start is not Start.MID_ANSWER
        preceding = () if is_new_message else request.prompt.token_ids[-_CONTEXT_TOKENS:]
        self._detokenizer = Detokenizer(
            admission.tokenizer, preceding, skip_control_tokens=admitted.skip_special_tokens
        )
        self._reader = admission.dialect.reader(expected) if expected else None
        self._markers = admission.dialect.markers
        self._num_calls = 0
        self._stops = StopStrings(admitted.stop)
        self._text_length = len(admitted.echo or "")
        # What the client has not read yet.
        self._num_read = 0
        self._is_end_read = False
        self._texts = [admitted.echo or ""]
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._logprobs: list[TokenLogprob] = []
        self._origins: list[TokenOrigin] = []

    @property
    def num_unread_tokens(self) -> int:
        """An ending that came with no token counts as one."""
        has_unread_end = bool(self.finish_reason) and not self._is_end_read
        return max(len(self.token_ids) - self._num_read, has_unread_end)

    def start(self, message: Started) -> None:
        self.fingerprint = fingerprint(message.fingerprint, self.admitted.fingerprint)
        self.statistics.cached_tokens = message.num_cached_tokens
        if video := self.statistics.video:
            self.statistics.video = replace(video, kept_tokens=video.tokens - message.num_pruned_tokens)

    def add(self, output: Output) -> None:
        """Tokens past a stop string are dropped."""
        if not self.admitted.wants_tokens:
            self.finish_reason = "length"
            return
        rounds = iter(output.num_drafted)
        for place, token_id in enumerate(output.token_ids):
            source = output.sources[place]
            if place == 0 or output.sources[place - 1] == VERIFIER:
                self.statistics.verifier_passes += 1
                self.statistics.drafted_tokens += next(rounds)
            if source != VERIFIER:
                self.statistics.accepted_tokens += 1

            self.token_ids.append(token_id)
            finish_reason = output.finish_reason if place == len(output.token_ids) - 1 else None
            text = "" if finish_reason == "stop" else self._detokenizer.add(token_id)
            if finish_reason:
                text += self._detokenizer.flush()
            if output.logprobs:
                shown = None if finish_reason == "stop" else text
                self._logprobs.append(
                    self._speller.describe(token_id, shown, self._text_length, output.logprobs[place])
                )
                self._text_length += len(text)

            delta = self._parse(token_id, text, finish_reason)
            self._reasoning.append(delta.reasoning)
            self._texts.append(self._emit(delta, finish_reason))
            if self.admitted.wants_origins:
                self._origins.append(TokenOrigin(source, delta.reasoning + self._texts[-1]))
            if self.finish_reason:
                return

    def read(self, prompt_logprobs: list[TokenLogprob]) -> Reply:
        """All that is new, as one chunk. The first has the prompt's ids and logprobs."""
        num_prompt_tokens = len(self.admitted.token_ids)
        usage = Usage(num_prompt_tokens, len(self.token_ids), num_prompt_tokens + len(self.token_ids))
        if (
            self.finish_reason == "length"
            and self.admitted.wants_tokens
            and usage.total_tokens < self.admitted.full_length
        ):
            # A larger cache would have let it go on, so here the cache's size has decided the reply.
            self.fingerprint = fingerprint(self.fingerprint, usage.total_tokens)
        chunk = Reply(
            model=self._model,
            system_fingerprint=self.fingerprint,
            text="".join(self._texts),
            token_ids=self.token_ids[self._num_read :],
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
            usage=usage if self.finish_reason else None,
            specdec=self.statistics if self.finish_reason else None,
            token_origins=self._origins,
            prompt_logprobs=[] if self._num_read else prompt_logprobs,
            index=self.index,
            reasoning_content="".join(self._reasoning),
            tool_calls=self._calls,
            stop_string=self._stops.found,
            prompt_token_ids=self.admitted.token_ids if self.admitted.wants_prompt_ids and not self._num_read else [],
        )
        self._num_read = len(self.token_ids)
        self._is_end_read = bool(self.finish_reason)
        self._texts = []
        self._reasoning = []
        self._calls = []
        self._logprobs = []
        self._origins = []
        return chunk

    def _parse(self, token_id: int, text: str, finish_reason: str | None) -> Delta:
        if not self._reader:
            return Delta(content=text)
        was_thinking = self._reader.is_thinking
        marked = text if finish_reason == "stop" else self._markers.mark(token_id, text)
        if finish_reason:
            delta = self._reader.finish(marked, is_cut_off=finish_reason == "length")
        else:
            delta = self._reader.add(marked)
        if was_thinking or self._reader.is_thinking:
            self.statistics.reasoning_tokens += 1
        return delta

    def _emit(self, delta: Delta, finish_reason: str | None) -> str:
        """Takes the calls, and returns the content that is safe to send now. Stop strings apply to that alone."""
        text = delta.content
        if self.admitted.stop and len(self.token_ids) >= self._min_tokens:
            text = self._stops.add(text)
        if not self._stops.found:
            calls = delta.calls if self.admitted.may_call_twice else delta.calls[:1]
            for call in calls:
                self._add_call(call)

        if self._stops.found or (self._num_calls and not self.admitted.may_call_twice):
            finish_reason = "stop"
        self.finish_reason = "tool_calls" if finish_reason == "stop" and self._num_calls else finish_reason
        return text + self._stops.flush() if self.finish_reason else text

    def _add_call(self, call: FunctionCall) -> None:
        """Its id follows from the conversation, like the rest of the reply, and so differs from turn to turn."""
        place = (self.index, self._num_calls)
        digest = hashlib.sha256(array("i", [*place, *self.admitted.token_ids, *self.token_ids]))
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        self._calls.append(ToolCall(f"call_{digest.hexdigest()[:24]}", call.name, arguments, self._num_calls))
        self._num_calls += 1
