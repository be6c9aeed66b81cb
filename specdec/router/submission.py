"""One call of the API in the router: its jobs, and the way back to its ingress."""

import itertools
import time
from collections.abc import Callable

from specdec.errors import SpecdecError
from specdec.protocol.channel import Channel
from specdec.protocol.outputs import LogprobTable, Output
from specdec.protocol.submissions import Failed, Started, Submit, SubmittedPrompt, Tokens
from specdec.router.jobs import Job, Sequence
from specdec.router.model import RoutedModel
from specdec.router.pruning import Pruning

_ids = itertools.count()


class Submission:
    def __init__(self, message: Submit, model: RoutedModel, channel: Channel, on_end: Callable[[int], object]) -> None:
        self._id = message.id
        self._model = model
        self._channel = channel
        self._on_end = on_end
        self._arrived = time.monotonic() - message.waited_seconds
        self._open: dict[int, Sequence] = {}  # by index
        self._indices: dict[int, int] = {}  # by sequence id
        self._last_token_times: dict[int, float] = {}  # of those that have started
        self.jobs = [self._make_job(number, prompt) for number, prompt in enumerate(message.prompts) if prompt.outputs]

    def deliver(self, sequence: Sequence, output: Output, prompt_logprobs: LogprobTable | None) -> None:
        index = self._indices[sequence.id]
        now = time.monotonic()
        if index in self._last_token_times:
            self._model.metrics.between_tokens.observe((now - self._last_token_times[index]) / len(output.token_ids))
        else:
            self._announce(index, sequence, prompt_logprobs)
        self._last_token_times[index] = now
        self._channel.send(Tokens(self._id, index, output))
        if output.finish_reason:
            self._close(index)

    def fail(self, error: SpecdecError) -> None:
        self._channel.send(Failed(self._id, error))
        self.cancel()

    def cancel(self, index: int | None = None) -> None:
        """One choice, or all."""
        for open_index in list(self._open):
            if index in (None, open_index):
                self._model.placement.remove(self._close(open_index))
        self._model.placement.dispatch()

    def _make_job(self, number: int, prompt: SubmittedPrompt) -> Job:
        request = prompt.request
        pruning = Pruning(request, self._model.scores, has_output=prompt.fingerprint is not None)
        job = Job(
            id=next(_ids),
            client=self,
            request=request,
            pruning=pruning,
            page_hashes=prompt.page_hashes,
            fingerprint=prompt.fingerprint,
            wants_prompt_logprobs=prompt.wants_logprobs,
        )
        for choice, token_ids in prompt.outputs.items():
            index = number * request.num_choices + choice
            sequence = Sequence(next(_ids), job, choice, token_ids.copy())
            job.sequences.append(sequence)
            self._open[index] = sequence
            self._indices[sequence.id] = index
            if token_ids:
                self._last_token_times[index] = time.monotonic()
        return job

    def _announce(self, index: int, sequence: Sequence, prompt_logprobs: LogprobTable | None) -> None:
        job = sequence.job
        metrics = self._model.metrics
        metrics.first_token.observe(time.monotonic() - self._arrived)
        if sequence.choice == 0:
            metrics.prompt_tokens.inc(len(job.request.prompt))
            metrics.cached_tokens.inc(sequence.num_cached_tokens)
        assert job.fingerprint
        num_pruned = job.pruning.num_pruned_tokens
        started = Started(self._id, index, job.fingerprint, sequence.num_cached_tokens, num_pruned, prompt_logprobs)
        self._channel.send(started)

    def _close(self, index: int) -> Sequence:
        sequence = self._open.pop(index)
        if not self._open:
            self._on_end(self._id)
        return sequence
