"""Which parts of the cache belong to which sequence, and which prefixes they hold."""

from specdec.models.cache_layout import SPARE_STATES, STATES_PER_SEQUENCE
from specdec.models.kv_cache import Move
from specdec.protocol.pages import PAGE_SIZE, page_hash, pages_for
from specdec.runtime.page_table import PageTable
from specdec.runtime.pool import Pool
from specdec.runtime.sequences import SequenceState
from specdec.runtime.states import RecurrentStates
from specdec.runtime.windows import WindowPages

_MIN_SCORED_ROWS = 32


class PageAllocator:
    """The router counts only its `num_pages`. A verifier's other pools are sized never to run out before them."""

    def __init__(self, num_pages: int, windows: WindowPages | None = None, num_states: int = 0) -> None:
        self.num_pages = num_pages
        self.windows = windows
        self.states = RecurrentStates(num_states) if num_states else None
        self._max_sequences = (num_states - SPARE_STATES) // STATES_PER_SEQUENCE
        self._pool = Pool(num_pages)
        self._tables: dict[int, PageTable] = {}

    @property
    def num_free_pages(self) -> int:
        return self._pool.num_free

    def table(self, sequence: SequenceState) -> PageTable:
        if sequence.id not in self._tables:
            self._tables[sequence.id] = PageTable()
        return self._tables[sequence.id]

    def claim_cached_pages(self, sequence: SequenceState) -> None:
        """Skips ahead over the full pages that others have computed, as far as the sequence can do without rows."""
        table = self.table(sequence)
        hashes = self._cached_hashes(sequence, table)
        if not (hashes and self.has_room_for_states(table)):
            return
        while len(table.pages) > len(table.hashes):  # it had only begun this one
            self._pool.drop(table.pages.pop())
        for cached_hash in hashes[len(table.hashes) :]:
            table.append(self._pool.share(cached_hash))
        table.hashes = hashes
        table.length = len(hashes) * PAGE_SIZE
        if self.windows:
            resumed = self.windows.resume(hashes)
            self.windows.resize(table.window, 0)
            table.window = resumed
        if self.states:
            self.states.resume(table)

    def claim_end_of_prompt(self, sequence: SequenceState) -> list[Move]:
        """Takes a copy of the page in which another choice's prompt ends. The caller has to make the moves."""
        table = self.table(sequence)
        start = len(table.hashes) * PAGE_SIZE
        stop = sequence.num_prompt_tokens - 1
        is_next = table.length == start < stop < start + PAGE_SIZE
        if not (is_next and self._shares_end_of_prompt(sequence) and stop <= _reusable_length(sequence)):
            return []
        page = self._pool.find(_next_hash(sequence, table.hashes, stop))
        if page is None or not self.reserve(table, stop):
            return []
        table.length = stop
        return [(page * PAGE_SIZE + offset, int(slot)) for offset, slot in enumerate(table.slots[start:stop])]

    def has_room_for_states(self, table: PageTable) -> bool:
        """Whether there are recurrent states for it. Only a drafter is offered more sequences than that."""
        if table.pages or not self.states:
            return True
        return sum(bool(other.pages) for other in self._tables.values()) < self._max_sequences

    def reserve(self, table: PageTable, num_tokens: int) -> bool:
        """Holds just the pages for this many tokens. False, and no change, if too few are free."""
        num_pages = pages_for(num_tokens)
        num_missing = num_pages - len(table.pages)
        pools = [self._pool, self.windows.pool] if self.windows else [self._pool]
        if num_missing > 0 and not (
            self.has_room_for_states(table) and all(num_missing <= pool.num_free for pool in pools)
        ):
            return False
        while len(table.pages) < num_pages:
            table.append(self._pool.take())
        # The last first: a page is of no use without those before it.
        while len(table.pages) > num_pages:
            self._pool.drop(table.pages.pop())
        if self.windows:
            self.windows.resize(table.window, num_pages)
        return True

    def publish(self, sequence: SequenceState) -> None:
        """Offers the committed tokens to later sequences, and frees what lies behind the window.

        Their keys must be in place.
        """
        table = self._tables[sequence.id]
        if sequence.prompt.cache_key is not None:
            self._publish_pages(sequence, table)
        if self._shares_end_of_prompt(sequence) and not table.has_published_prompt:
            self._publish_end_of_prompt(sequence, table)
        if self.windows:
            self.windows.expire(table.window, table.state_length if self.states else table.length)

    def release(self, sequence_id: int) -> None:
        if table := self._tables.pop(sequence_id, None):
            self.reserve(table, 0)
            if self.states:
                self.states.release(table)

    def _cached_hashes(self, sequence: SequenceState, table: PageTable) -> list[bytes]:
        """Of the longest prefix that every pool can go on from. Empty unless that is longer than the table's."""
        if sequence.prompt.cache_key is None or (len(table.hashes) + 1) * PAGE_SIZE > _reusable_length(sequence):
            return []
        hashes = table.hashes.copy()
        while (stop := (len(hashes) + 1) * PAGE_SIZE) <= _reusable_length(sequence):
            next_hash = _next_hash(sequence, hashes, stop)
            if self._pool.find(next_hash) is None:
                break
            hashes.append(next_hash)
        while len(hashes) > len(table.hashes):
            has_state = not self.states or self.states.pool.find(hashes[-1]) is not None
            if has_state and (not self.windows or self.windows.can_resume(hashes)):
                return hashes
            hashes.pop()
        return []

    def _publish_pages(self, sequence: SequenceState, table: PageTable) -> None:
        num_published = len(table.hashes)
        while (stop := (len(table.hashes) + 1) * PAGE_SIZE) <= table.length:
            table.hashes.append(_next_hash(sequence, table.hashes, stop))
            self._pool.publish(table.hashes[-1], table.pages[len(table.hashes) - 1])
        if not self.windows:
            return
        if not self.states:
            self.windows.publish(table.window, table.hashes, range(num_published, len(table.hashes)))
        elif table.is_snapshot:  # without one, these pages would be of no use
            self.states.publish(table)
            self.windows.publish(table.window, table.hashes, self.windows.needed_after(table.state_length))

    def _shares_end_of_prompt(self, sequence: SequenceState) -> bool:
        """With windows, each choice runs the prompt's last few tokens itself."""
        return sequence.request.num_choices > 1 and sequence.prompt.cache_key is not None and not self.windows

    def _publish_end_of_prompt(self, sequence: SequenceState, table: PageTable) -> None:
        """All but the last token, which each choice runs for its logits. The page's later slots may still change."""
        stop = sequence.num_prompt_tokens - 1
        table.has_published_prompt = table.length >= stop
        if table.has_published_prompt and stop % PAGE_SIZE:
            self._pool.publish(_next_hash(sequence, table.hashes, stop), table.pages[stop // PAGE_SIZE])


def _reusable_length(sequence: SequenceState) -> int:
    """How many tokens may come from the cache. The rest are run for their logits or their attention."""
    if sequence.num_output_tokens == 0 and sequence.wants_prompt_logprobs:
        return sequence.num_scored_tokens
    if sequence.num_output_tokens == 0 and sequence.scored_from is not None:
        return max(sequence.scored_from, len(sequence.token_ids) - _MIN_SCORED_ROWS)
    return len(sequence.token_ids) - 1


def _next_hash(sequence: SequenceState, hashes: list[bytes], stop: int) -> bytes:
    """Of the page that `stop` ends or cuts, up to there. `hashes` must have those before it."""
    index = (stop - 1) // PAGE_SIZE
    previous_hash = hashes[index - 1] if index else sequence.prompt.cache_key
    assert previous_hash is not None
    return page_hash(sequence.prompt, sequence.token_ids, index * PAGE_SIZE, stop, previous_hash)
