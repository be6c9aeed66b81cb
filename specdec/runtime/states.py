"""The states of recurrent layers.

A state only ever takes in committed tokens, and stays at least one behind them. The kernel steps over the rest from
the window's pages. A pass writes the new state beside the old one, so a state that has been shared never changes.
"""

from specdec.models.batch import StateUpdate
from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.page_table import PageTable
from specdec.runtime.pool import Pool
from specdec.runtime.sequences import SequenceState

_SNAPSHOT_INTERVAL = 256  # tokens


class RecurrentStates:
    """A *snapshot* is a state at a page's border, which is published under that page's hash."""

    def __init__(self, num_states: int) -> None:
        self.pool = Pool(num_states)

    def begin_pass(self, sequence: SequenceState, table: PageTable, stop: int) -> StateUpdate:
        """For a pass that runs the committed tokens up to `stop`."""
        source = table.state or 0
        length = stop - 1
        if table.is_borrowed or length <= table.state_length:
            return StateUpdate(source, table.state_length)
        border = _border_below(length)
        table.is_snapshot = border > table.state_length and _wants_snapshot(sequence, table.state_length, border)
        return StateUpdate(source, table.state_length, self.pool.take(), border if table.is_snapshot else length)

    def end_pass(self, table: PageTable, update: StateUpdate) -> None:
        if update.target >= 0:
            self.release(table)
            table.state = update.target
            table.state_length = update.store_length

    def publish(self, table: PageTable) -> None:
        assert table.state is not None
        self.pool.publish(table.hashes[table.state_length // PAGE_SIZE - 1], table.state)

    def resume(self, table: PageTable) -> None:
        """From the snapshot after the table's hashed pages."""
        snapshot = self.pool.share(table.hashes[-1])
        self.release(table)
        table.state = snapshot
        table.is_snapshot = True
        table.state_length = len(table.hashes) * PAGE_SIZE

    def release(self, table: PageTable) -> None:
        if table.state is not None:
            self.pool.drop(table.state)


def end_of_media(sequence: SequenceState) -> int:
    """The last border up to which another question about the same clips has the same prompt."""
    inputs = sequence.prompt.encoder_inputs
    return _border_below(inputs[-1].stop) if inputs and sequence.prompt.origins is None else 0


def _wants_snapshot(sequence: SequenceState, previous_length: int, border: int) -> bool:
    """A state is as large as hundreds of tokens' keys, so one is kept only where a later prompt is likely to part."""
    if sequence.prompt.cache_key is None:
        return False
    is_due = border // _SNAPSHOT_INTERVAL > previous_length // _SNAPSHOT_INTERVAL
    return is_due or border in (_border_below(sequence.num_prompt_tokens - 1), end_of_media(sequence))


def _border_below(length: int) -> int:
    return length // PAGE_SIZE * PAGE_SIZE
