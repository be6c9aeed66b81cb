"""Has a draft model read the tokens that it has not seen, a bounded amount each round."""

import time
from collections.abc import Sequence

from specdec.protocol.costs import SHARED_STEP_SECONDS
from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.batch import BatchEntry
from specdec.runtime.runner import ModelRunner
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.caches import DraftCache
from specdec.worker.proposers.draft import Draft


def views_that_fit(runner: ModelRunner, cache: DraftCache, drafts: Sequence[Draft]) -> dict[Draft, SequenceState]:
    """Leaves out a sequence that is past the model's window, or does not fit its cache."""
    views = {}
    for draft in drafts:
        view = cache.view(draft.sequence)
        cache.lag(view)  # claims its cached pages, before anyone's fresh ones can evict them
        if len(view.token_ids) <= runner.context_length and cache.has_room_for(view):
            views[draft] = view
        else:
            cache.release(view.id)
    return views


def catch_up(
    runner: ModelRunner, cache: DraftCache, views: Sequence[SequenceState], max_rows: int, max_lag: int = PAGE_SIZE
) -> set[int]:
    """Runs at most `max_rows`. Returns the sequences whose remaining tokens fit the first drafting pass."""
    usual_lag = max(1, min(max_lag, runner.max_rows // max(1, len(views))))
    tower_deadline = time.perf_counter() + SHARED_STEP_SECONDS

    def is_behind(view: SequenceState) -> bool:
        lag = cache.lag(view)
        has_unseen_media = bool(view.prompt.encoder_inputs) and lag > view.num_output_tokens
        return lag > usual_lag or has_unseen_media

    behind = [view for view in views if is_behind(view)]
    while behind and max_rows > 0:
        batch = _next_batch(runner, cache, behind, min(max_rows, runner.max_rows), tower_deadline)
        if not batch:
            break
        runner.catch_up(batch)
        for entry in batch:
            cache.keep(entry.sequence, [])
            max_rows -= entry.num_tokens
        behind = [view for view in behind if is_behind(view)]
    ready = [view.id for view in views if view not in behind]
    return set(ready[: runner.max_rows])


def _next_batch(
    runner: ModelRunner, cache: DraftCache, views: Sequence[SequenceState], rows: int, tower_deadline: float
) -> list[BatchEntry]:
    batch: list[BatchEntry] = []
    for view in sorted(views, key=cache.lag):
        start = len(view.token_ids) - cache.lag(view)
        stop = min(start + rows, len(view.token_ids) - 1)
        # One choice reads the prompt, and the others find it in the prefix cache.
        is_reading_prompt = start < view.num_prompt_tokens - PAGE_SIZE
        if is_reading_prompt and any(entry.sequence.prompt.token_ids == view.prompt.token_ids for entry in batch):
            continue
        if runner.vision and start < stop:
            stop = runner.vision.encode_until(view, start, stop, tower_deadline)
        table = cache.table(view, stop) if start < stop else None
        if table:
            batch.append(BatchEntry(view, table, stop - start))
            rows -= stop - start
    return batch
