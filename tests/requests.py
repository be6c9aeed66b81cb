"""Requests and sequences as the router and the workers see them."""

from functools import cache

from specdec.checkpoints.configs import describe
from specdec.doctor.decoders import random_decoder
from specdec.doctor.sizes import TINY
from specdec.kernels.cpu.backend import CpuKernels
from specdec.precision import Precision
from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import NewSequence
from specdec.runtime.table import SequenceTable


def tokenized(token_ids, max_length=10**6, *, n=1, cache_key=None, tenant=b"", stops=(), **drafting):
    prompt = Prompt(list(token_ids), cache_key, tenant=tenant)
    return TokenizedRequest(prompt, Sampling(stop_token_ids=frozenset(stops)), DraftSettings(**drafting), max_length, n)


def new_table(context_length=1000, vocab_size=1000):
    """Of 64 rows, with no model that runs."""
    return SequenceTable(_decoder(), vocab_size, context_length, verifies=True)


def admit(table, token_ids, max_length=10**6, outputs=(), **options):
    number = int(table.admissions.max()) + 1
    return table.admit(NewSequence(number, number, tokenized(token_ids, max_length, **options), 0, list(outputs)))


@cache
def _decoder():
    decoder = random_decoder(CpuKernels(1), describe(TINY.model), Precision.FP32, rows=4, slots=1000)
    decoder.max_sequences = 64
    return decoder
