"""Every source of drafts. Draft models run in this order."""

from specdec.worker.proposers import draft_model, history, outlines, retrieval
from specdec.worker.proposers.interface import Proposer

PROPOSERS: list[type[Proposer]] = [
    draft_model.DraftModelProposer,
    retrieval.RetrievalProposer,
    history.HistoryProposer,
    outlines.OutlineProposer,
]
