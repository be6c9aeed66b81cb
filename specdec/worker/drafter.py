"""The worker that runs a draft model apart from its verifier."""

import time
from dataclasses import replace
from functools import cached_property

import numpy as np

from specdec.protocol.drafts import DraftPlan, RemoteDrafts
from specdec.protocol.steps import DrafterInfo, DraftStep, NewSequence
from specdec.runtime.drafters import DraftRunner
from specdec.worker.drafting import Drafting
from specdec.worker.profiling import describe_drafter


class Drafter:
    def __init__(self, runner: DraftRunner) -> None:
        self.runner = runner
        self.table = runner.table
        self._drafting = Drafting(self.table, runner)
        self._waiting: dict[int, NewSequence] = {}  # for a row, since several verifiers may share this drafter

    def reset(self) -> DrafterInfo:
        """Forgets every sequence, for a new router. The first call times the model."""
        self._release_all()
        return self._info

    def close(self) -> None:
        self._release_all()
        self.runner.forget_programs()  # its graphs refer back to it

    def step(self, step: DraftStep) -> RemoteDrafts:
        started = time.perf_counter()
        self._release(step.released)
        self._waiting |= {new.id: replace(new, request=self.table.request_of(new)) for new in step.admitted}
        drafts = self._draft(step.plan, step.new_token_ids) if step.plan else RemoteDrafts()
        drafts.timings = self.runner.take_timings()
        drafts.busy_seconds = time.perf_counter() - started
        return drafts

    @cached_property
    def _info(self) -> DrafterInfo:
        return describe_drafter(self.runner)

    def _draft(self, plan: DraftPlan, new_token_ids: list[list[int]]) -> RemoteDrafts:
        table = self.table
        rows, counts, token_ids = [], [], []
        for sequence_id, own in zip(plan.requests["id"].tolist(), new_token_ids, strict=True):
            if sequence_id in self._waiting:
                new = self._waiting.pop(sequence_id)
                new, own = replace(new, output_token_ids=new.output_token_ids + own), []
                if len(table.by_id) < table.size:
                    table.admit(new)
                else:
                    self._waiting[sequence_id] = new
            rows += [table.by_id[sequence_id].row if sequence_id in table.by_id else -1]
            counts += [len(own)]
            token_ids += own
        has_row = np.array(rows) >= 0
        if not has_row.any():
            return RemoteDrafts()
        requests = plan.requests[has_row]
        own_requests = requests.copy()
        own_requests["row"] = own_rows = np.array(rows)[has_row]
        self._follow(own_rows, np.array(counts)[has_row], np.array(token_ids, np.int32))
        self._drafting.draft(plan, own_requests, np.zeros(table.size, np.int64))

        # The verifier does better at the rest, since it has the prefill's predictions.
        drafts = table.drafts.read(0, own_rows.max() + 1)[own_rows]
        is_drafted = (drafts["is_from_model"] > 0) & (drafts["root_length"] == table.lengths(own_rows))
        return RemoteDrafts(requests[is_drafted], drafts[is_drafted].tobytes())

    def _follow(self, rows: np.ndarray, counts: np.ndarray, token_ids: np.ndarray) -> None:
        """Takes in the verifier's tokens, and keeps the keys of the nodes that had them."""
        table = self.table
        table.append(rows, counts, token_ids)
        table.grant(rows, start=counts.cumsum() - counts, num_tokens=counts)
        uploaded = table.kernels.upload(token_ids)
        table.launch("follow", self.runner.address, uploaded.data_ptr())
        self._drafting.keep_keys()
        self._drafting.observe(rows, table.reports.read(0, len(rows)))

    def _release_all(self) -> None:
        self._release([*self._waiting, *self.table.by_id])
        self.runner.forget_moves()

    def _release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if not self._waiting.pop(sequence_id, None):
                sequence = self.table.by_id[sequence_id]
                self._drafting.release(sequence)
                self.table.release(sequence)
