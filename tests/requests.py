"""Requests and sequences as the router and the workers see them."""

from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.runtime.sequences import SequenceState


def tokenized(token_ids, max_length=10**6, *, n=1, cache_key=None, **drafting):
    return TokenizedRequest(Prompt(list(token_ids), cache_key), Sampling(), DraftSettings(**drafting), max_length, n)


def new_sequence(token_ids, sequence_id=0, max_length=10**6, **drafting):
    return SequenceState(sequence_id, tokenized(token_ids, max_length, **drafting), list(token_ids))
