"""Gathers a time slice's result from the reports of its rounds."""

import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.waiting import Download
from specdec.protocol.outputs import FinishReason, Logprobs
from specdec.protocol.steps import StepResult, StepStatistics
from specdec.runtime import logprobs
from specdec.runtime.table import SPECULATIONS, SequenceTable

_FINISH_REASONS: dict[int, FinishReason] = {1: "stop", 2: "length"}  # as in kernels/round/table.h


class Results:
    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._begin()

    def _begin(self) -> None:
        self.result = StepResult()
        self.is_urgent = False  # whether the router should hear of it now
        self._rounds: list[tuple[np.ndarray, ...]] = []  # for each token: its sequence, id, source and the nodes tried

    @property
    def statistics(self) -> StepStatistics:
        return self.result.statistics

    def add(self, rows: np.ndarray, reports: np.ndarray, has_draft: np.ndarray, scores: Download | None) -> None:
        """Also notes the tokens in the table."""
        table, statistics = self._table, self.statistics
        counts, ids = reports["num_tokens"], table.ids[rows]
        is_token = reports["tokens"] >= 0
        token_ids = reports["tokens"][is_token]
        table.append(rows, counts, token_ids)
        num_drafted = reports["num_drafted"].astype(np.uint8).repeat(counts)
        self._rounds.append((ids.repeat(counts), token_ids, reports["sources"][is_token], num_drafted))
        for place in reports["finish"].nonzero()[0].tolist():
            self.result.outputs.finish_reasons[int(ids[place])] = _FINISH_REASONS[reports["finish"][place]]
            self.is_urgent = True
        if scores:
            self._add_logprobs(rows, reports, scores.result())

        statistics.num_tokens += len(token_ids)
        statistics.drafted += reports["drafted"].tobytes().translate(None, b"\0")
        statistics.accepted += reports["accepted"].tobytes().translate(None, b"\0")
        choices = has_draft.view(np.uint8) << (reports["is_model_right"] >= 0)
        statistics.auto_choices += choices[table.speculations[rows] == SPECULATIONS["auto"]].tobytes()

    def fail(self, row: int, error: SpecdecError) -> None:
        self.result.errors[int(self._table.ids[row])] = error
        self.is_urgent = True

    def take(self) -> StepResult:
        result = self.result
        if self._rounds:
            owners, token_ids, sources, num_drafted = map(np.concatenate, zip(*self._rounds, strict=True))
            order = owners.argsort(kind="stable")
            owners, outputs = owners[order], result.outputs
            starts = [0, *((owners[1:] != owners[:-1]).nonzero()[0] + 1).tolist()][: len(owners)]
            outputs.ids, outputs.offsets = owners[starts].tolist(), [*starts, len(owners)]
            outputs.token_ids = token_ids[order].tolist()
            outputs.sources, outputs.num_drafted = sources[order].tobytes(), num_drafted[order].tobytes()
        self._begin()
        return result

    def _add_logprobs(self, rows: np.ndarray, reports: np.ndarray, scores: np.ndarray) -> None:
        table = self._table
        for place in np.flatnonzero(table.top_logprobs[rows] >= 0).tolist():
            row, report = rows[place], reports[place]
            own = logprobs.read(scores[report["logit_rows"][: report["num_tokens"]]], table.top_logprobs[row])
            entries: list[Logprobs] = self.result.outputs.logprobs.setdefault(int(table.ids[row]), [])
            entries += map(own.row, range(len(own.chosen)))
