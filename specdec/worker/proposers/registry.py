"""Every source of drafts. Draft models run in this order."""

from specdec.worker.proposers import dflash, draft_model, dspark, eagle, history, outlines, retrieval
from specdec.worker.proposers.interface import Proposer

PROPOSERS: list[type[Proposer]] = [
    draft_model.DraftModelProposer,
    eagle.EagleProposer,
    dflash.DFlashProposer,
    dspark.DSparkProposer,
    retrieval.RetrievalProposer,
    history.HistoryProposer,
    outlines.OutlineProposer,
]
