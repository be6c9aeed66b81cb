"""One choice of a reply as it grows. It takes tokens one by one, so it cannot tell how they were found."""

from dataclasses import replace

from specdec.api.reply import Reply, Statistics, TokenLogprob, TokenOrigin, Usage
from specdec.ingress.admission import Admission, Admitted
from specdec.ingress.detokenizer import Detokenizer, StopStrings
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
        self.statistics = Statistics(request.sampling.seed, video=admitted.video)
        self._model = admission.config.name
        self._speller = admission.speller
        self._sampling = request.sampling
        preceding = () if admitted.is_chat else request.prompt.token_ids[-_CONTEXT_TOKENS:]
        self._detokenizer = Detokenizer(admission.tokenizer, preceding)
        self._stops = StopStrings(admitted.stop)
        self._text_length = len(admitted.echo or "")
        # What the client has not read yet.
        self._num_read = 0
        self._texts = [admitted.echo or ""]
        self._logprobs: list[TokenLogprob] = []
        self._origins: list[TokenOrigin] = []

    @property
    def num_unread_tokens(self) -> int:
        return len(self.token_ids) - self._num_read

    def start(self, message: Started) -> None:
        self.fingerprint = message.fingerprint
        self.statistics.cached_tokens = message.num_cached_tokens
        if video := self.statistics.video:
            self.statistics.video = replace(video, kept_tokens=video.tokens - message.num_pruned_tokens)

    def add(self, output: Output) -> None:
        """Tokens past a stop string are dropped."""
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

            self._texts.append(self._let_out(text, finish_reason))
            if self.admitted.wants_origins:
                self._origins.append(TokenOrigin(source, self._texts[-1]))
            if self.finish_reason:
                return

    def read(self, prompt_logprobs: list[TokenLogprob]) -> Reply:
        """All that is new, as one chunk. The first has the prompt's logprobs."""
        num_prompt_tokens = len(self.admitted.tokenized.prompt)
        usage = Usage(num_prompt_tokens, len(self.token_ids), num_prompt_tokens + len(self.token_ids))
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
        )
        self._num_read = len(self.token_ids)
        self._texts = []
        self._logprobs = []
        self._origins = []
        return chunk

    def _let_out(self, text: str, finish_reason: str | None) -> str:
        """The text that is safe to send, now that this has been added."""
        if self.admitted.stop and len(self.token_ids) >= self._sampling.min_tokens:
            text = self._stops.add(text)
        self.finish_reason = "stop" if self._stops.found else finish_reason
        return text + self._stops.flush() if self.finish_reason else text
