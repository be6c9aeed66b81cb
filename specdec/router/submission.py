"""One request in the router: its groups, and the way back to its ingress."""

import itertools
import time
from collections.abc import Callable

from specdec.errors import SpecdecError
from specdec.protocol.channel import Channel
from specdec.protocol.outputs import PrefillResult
from specdec.protocol.submissions import Failed, Started, Submit, SubmittedPrompt
from specdec.router.model import RoutedModel
from specdec.router.pruning import Pruning
from specdec.router.sequences import Sequence, SequenceGroup

_ids = itertools.count()


class Submission:
    def __init__(self, message: Submit, model: RoutedModel, channel: Channel, on_end: Callable[[int], object]) -> None:
        self.id = message.id
        self._model = model
        self.channel = channel
        self._on_end = on_end
        self._arrived = time.monotonic() - message.waited_seconds
        self._open: dict[int, Sequence] = {}  # by index
        self.groups = [
            self._make_group(number, prompt) for number, prompt in enumerate(message.prompts) if prompt.outputs
        ]

    def start(self, sequence: Sequence, prefill: PrefillResult) -> None:
        if sequence.last_token_time:  # it has only moved
            return
        group = sequence.group
        metrics = self._model.metrics
        metrics.first_token.observe(time.monotonic() - self._arrived)
        if sequence.choice == 0:
            metrics.prompt_tokens.inc(len(group.request.prompt))
            metrics.cached_tokens.inc(prefill.num_cached_tokens)
        assert group.fingerprint
        counts = prefill.num_cached_tokens, group.pruning.num_pruned_tokens
        self.channel.send(Started(self.id, sequence.index, group.fingerprint, *counts, prefill.logprobs))

    def finish(self, sequence: Sequence) -> None:
        self._close(sequence.index)

    def fail(self, error: SpecdecError) -> None:
        self.channel.send(Failed(self.id, error))
        self.cancel()

    def cancel(self, index: int | None = None) -> None:
        """One choice, or all."""
        for open_index in list(self._open):
            if index in (None, open_index):
                self._model.placement.remove(self._close(open_index))
        self._model.placement.dispatch()

    def _make_group(self, number: int, prompt: SubmittedPrompt) -> SequenceGroup:
        request = prompt.request
        pruning = Pruning(request, self._model.scores, has_output=prompt.fingerprint is not None)
        group = SequenceGroup(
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
            self._open[index] = Sequence(
                next(_ids), group, choice, index, time.monotonic() if token_ids else 0, [*token_ids]
            )
            group.sequences.append(self._open[index])
        return group

    def _close(self, index: int) -> Sequence:
        sequence = self._open.pop(index)
        if not self._open:
            self._on_end(self.id)
        return sequence
