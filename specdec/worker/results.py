"""Gathers a time slice's result from the reports of its rounds."""

from collections import Counter

import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.waiting import Download
from specdec.protocol.outputs import SOURCES, FinishReason, Logprobs, Outputs
from specdec.protocol.steps import StepResult, StepStatistics
from specdec.runtime import logprobs
from specdec.runtime.table import SPECULATIONS, SequenceTable

_FINISH_REASONS: dict[int, FinishReason] = {1: "stop", 2: "length"}  # as in kernels/round/table.h
_DRAFTER = SOURCES.index("drafter")
_DEPTHS = 64


class Results:
    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._begin()

    def _begin(self) -> None:
        self.result = StepResult()
        self.is_urgent = False  # whether the router should hear of it now
        self._tokens: list[np.ndarray] = []  # of each round: every token's sequence, id, source and the round's nodes

    @property
    def statistics(self) -> StepStatistics:
        return self.result.statistics

    def add(
        self, rows: np.ndarray, reports: np.ndarray, has_drafted: np.ndarray, scores: Download | None
    ) -> np.ndarray:
        """Also notes the tokens in the table. For each draft of a model, returns whether a guess of it was right."""
        table, outputs, statistics = self._table, self.result.outputs, self.statistics
        counts, ids = reports["num_tokens"], table.ids[rows]
        places, steps = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
        token_ids, sources = reports["tokens"][places, steps], reports["sources"][places, steps]
        table.append(rows, counts, token_ids)
        self._tokens.append(np.stack([ids[places], token_ids, sources, reports["num_drafted"][places]]))

        for place in np.flatnonzero(reports["finish"]).tolist():
            outputs.finish_reasons[int(ids[place])] = _FINISH_REASONS[reports["finish"][place]]
            self.is_urgent = True
        if scores:
            self._add_logprobs(rows, reports, scores.result())

        statistics.num_tokens += len(token_ids)
        is_automatic = table.speculations[rows] == SPECULATIONS["auto"]
        is_from_model = reports["is_from_model"] > 0
        choices = np.bincount(np.where(is_from_model, 2, has_drafted)[is_automatic], minlength=3).tolist()
        statistics.auto_choices.update(
            {name: n for name, n in zip(("off", "retrieval", "drafter"), choices, strict=True) if n}
        )
        if has_drafted.any():
            is_drafted = np.arange(reports["drafted_sources"].shape[1]) < reports["num_drafted"][:, None]
            _count(statistics.drafted, reports["drafted_sources"][is_drafted], reports["drafted_depths"][is_drafted])
            _count(statistics.accepted, sources[sources > 0], steps[sources > 0] + 1)
        return np.bincount(places[sources == _DRAFTER], minlength=len(rows))[is_from_model] > 0

    def fail(self, row: int, error: SpecdecError) -> None:
        self.result.errors[int(self._table.ids[row])] = error
        self.is_urgent = True

    def take(self) -> StepResult:
        result = self.result
        if self._tokens:
            columns = np.concatenate(self._tokens, 1)
            owners, token_ids, sources, num_drafted = columns[:, columns[0].argsort(kind="stable")]
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            result.outputs = Outputs(
                owners[starts].tolist(),
                [*starts.tolist(), len(owners)],
                token_ids.tolist(),
                sources.astype(np.uint8).tobytes(),
                num_drafted.astype(np.uint8).tobytes(),
                result.outputs.logprobs,
                result.outputs.finish_reasons,
            )
        self._begin()
        return result

    def _add_logprobs(self, rows: np.ndarray, reports: np.ndarray, scores: np.ndarray) -> None:
        table = self._table
        for place in np.flatnonzero(table.top_logprobs[rows] >= 0).tolist():
            row, report = rows[place], reports[place]
            own = logprobs.read(scores[report["logit_rows"][: report["num_tokens"]]], table.top_logprobs[row])
            entries: list[Logprobs] = self.result.outputs.logprobs.setdefault(int(table.ids[row]), [])
            entries += map(own.row, range(len(own.chosen)))


def _count(counter: Counter[tuple[str, int]], sources: np.ndarray, depths: np.ndarray) -> None:
    counts = np.bincount(sources.astype(np.int64) * _DEPTHS + depths)
    for key in np.flatnonzero(counts).tolist():
        counter[SOURCES[key // _DEPTHS], key % _DEPTHS] += int(counts[key])
