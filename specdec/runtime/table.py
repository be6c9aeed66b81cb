"""The table of a worker's running sequences. A row is written once, and from then on the device changes it.

The host keeps columns of what it has to plan with. On a GPU they are a round behind.
"""

import hashlib
import struct
from array import array
from itertools import accumulate, count
from typing import get_args
from weakref import WeakValueDictionary

import numpy as np
import torch

from specdec.config import Speculation
from specdec.kernels.interface import LANES, Draw
from specdec.kernels.round.structs import HISTORY_ROWS, NGRAM_SIZES, NUM_FEATURES, NUM_PREDICTIONS
from specdec.models.decoder import Decoder
from specdec.protocol.requests import Outline, Prompt, TokenizedRequest
from specdec.protocol.steps import NewSequence
from specdec.runtime.records import Records
from specdec.runtime.sequences import Sequence

SPECULATIONS: dict[Speculation, int] = {name: code for code, name in enumerate(get_args(Speculation))}

_INDEXED_OUTPUT = 4096  # tokens of a reply for which the n-grams' buckets are sized


class SequenceTable:
    def __init__(self, decoder: Decoder, vocab_size: int, context_length: int, *, verifies: bool) -> None:
        """For the worker whose first model this is. The vocabulary and the context are the verifier's."""
        self.kernels = kernels = decoder.kernels
        self.size = size = decoder.max_sequences
        self.vocab_size = vocab_size
        self.by_id: dict[int, Sequence] = {}
        self.by_row: dict[int, Sequence] = {}
        self._context_length = context_length
        self._short_length = decoder.architecture.short_length
        self._verifies = verifies
        self._requests = WeakValueDictionary[int, TokenizedRequest]()
        self._admissions = count(1)

        self.ids = np.zeros(size, np.int64)
        self.admissions = np.zeros(size, np.int64)  # tells a row's sequences apart, and is 0 while it is free
        self.prompt_lengths = np.zeros(size, np.int64)
        self.num_outputs = np.zeros(size, np.int64)
        self.max_lengths = np.zeros(size, np.int64)
        self.speculations = np.zeros(size, np.int64)
        self.draft_tokens = np.zeros(size, np.int64)  # 0 unless the request fixes them
        self.is_chain = np.zeros(size, bool)
        self.top_logprobs = np.zeros(size, np.int64)  # -1 for no logprobs at all
        self.has_grammar = np.zeros(size, bool)
        self.is_conditional = np.zeros(size, bool)
        self.output_token_ids = np.empty((size, context_length), np.int32)

        self.sequences, self.trees, self.drafts, self.grants, self.shares, self.reports = (
            Records(kernels, name, size) for name in ("Sequence", "Tree", "Draft", "Grant", "Share", "Report")
        )
        self._weights = Records(kernels, "Weight", NUM_FEATURES)
        self._history = torch.zeros(HISTORY_ROWS, 4, dtype=torch.int32, device=kernels.device)
        # By cache slot, so that a cached prefix keeps them.
        self.predictions = self._history.new_empty(decoder.cache.sizes.slots if verifies else 0, NUM_PREDICTIONS)
        lists = decoder.workspace.slot_lists
        self.verifier_slots = lists.pools[0][lists.first_list :].view(-1, lists.list_size)
        self._own = Records(kernels, "Table")
        self.address = self._own.address
        self.record = self._own.blank(
            **{name: getattr(self, name).address for name in ("sequences", "trees", "drafts", "grants", "shares")},
            reports=self.reports.address,
            weights=self._weights.address,
            history=self._history.data_ptr(),
            predictions=self.predictions.data_ptr() if verifies else 0,
            verifier_slots=self.verifier_slots.data_ptr(),
            list_size=lists.list_size,
            vocab_size=vocab_size,
        )
        self._own.write(0, self.record)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.prompt_lengths[rows] + self.num_outputs[rows]

    def request_of(self, new: NewSequence) -> TokenizedRequest:
        """The choices of a prompt share one copy."""
        if new.request:
            self._requests[new.request_id] = new.request
        return self._requests[new.request_id]

    def admit(self, new: NewSequence) -> Sequence:
        request = self.request_of(new)
        prompt, sampling, drafting = request.prompt, request.sampling, request.drafting
        max_length = min(request.max_length, self._context_length)
        # transformers computes all keys anew once a sequence turns long. Here it ends, and the router admits it again.
        if 0 < self._short_length < len(prompt) + len(new.output_token_ids):
            prompt = prompt.as_long()
        elif self._short_length and self._verifies:
            max_length = min(max_length, self._short_length + 1)

        row = int(self.admissions.argmin())
        assert not self.admissions[row]
        page_hashes = [] if prompt.is_long else new.page_hashes
        outputs = self.output_token_ids[row]
        sequence = Sequence(new.id, row, request, prompt, outputs, self.num_outputs, page_hashes, request.num_choices)
        sequence.wants_prompt_logprobs = new.wants_prompt_logprobs
        sequence.scored_from = new.scored_from
        sequence.visible = new.visible
        self.by_id[new.id] = self.by_row[row] = sequence

        outputs[: len(new.output_token_ids)] = new.output_token_ids
        self.ids[row] = new.id
        self.admissions[row] = next(self._admissions)
        self.prompt_lengths[row] = len(prompt)
        self.num_outputs[row] = len(new.output_token_ids)
        self.max_lengths[row] = max_length
        self.speculations[row] = SPECULATIONS[drafting.speculation]
        self.draft_tokens[row] = drafting.draft_tokens or 0
        self.is_chain[row] = bool(drafting.draft_tokens) and drafting.draft_shape == "chain"
        self.top_logprobs[row] = -1 if sampling.top_logprobs is None else sampling.top_logprobs
        self.has_grammar[row] = bool(sampling.grammar)
        self.is_conditional[row] = bool(sampling.conditional)
        self.sequences.write(row, self._record_of(sequence, new, max_length))
        self.kernels.launch("admit", 1, self.address, row, lanes=LANES)
        return sequence

    def release(self, sequence: Sequence) -> None:
        del self.by_id[sequence.id], self.by_row[sequence.row]
        self.admissions[sequence.row] = 0
        if sequence.request.drafting.uses_history:
            self.kernels.launch("remember", 1, self.address, sequence.row, lanes=LANES)

    def append(self, rows: np.ndarray, counts: np.ndarray, token_ids: np.ndarray) -> None:
        """Notes tokens that the device has. They come one sequence after another."""
        firsts = self.num_outputs[rows] - (counts.cumsum() - counts)
        self.output_token_ids[rows.repeat(counts), firsts.repeat(counts) + np.arange(len(token_ids))] = token_ids
        self.num_outputs[rows] += counts

    def grant(self, rows: np.ndarray, **fields: object) -> None:
        """Makes these sequences the batch of the operators that follow."""
        self.grants.write(0, self.grants.blank(len(rows), row=rows, batch_size=len(rows), **fields))

    def grant_nothing(self) -> None:
        """The passes that follow hold only padding."""
        self.grants.write(0, self.grants.blank())

    def launch(self, operator: str, *arguments: int) -> None:
        """One that takes each sequence of the batch."""
        self.kernels.launch(operator, self.size, *arguments)

    def _record_of(self, sequence: Sequence, new: NewSequence, max_length: int) -> np.ndarray:
        """Also makes the arrays that it points to, in one allocation and one upload."""
        prompt, sampling, drafting = sequence.prompt, sequence.request.sampling, sequence.request.drafting
        penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        num_buckets = 1 << min(max_length, len(prompt) + _INDEXED_OUTPUT).bit_length()
        given: dict[str, array] = {
            "stops": array("i", sampling.stop_token_ids),
            "biased": array("i", sampling.logit_bias),
            "biases": array("f", sampling.logit_bias.values()),
            "outlines": array("i", _flat_outlines(drafting.outlines)),
            "tokens": array("i", prompt.token_ids + new.output_token_ids),
        }
        sizes = {name: len(values) for name, values in given.items()} | {"tokens": max_length + 1}
        if drafting.speculation in ("auto", "retrieval"):
            sizes |= {"earlier": NGRAM_SIZES * (max_length + 1), "latest": NGRAM_SIZES * num_buckets}
        if penalties != (1, 0, 0):
            sizes |= {"seen": min(max_length + 1, self.vocab_size), "counts": self.vocab_size}
        starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))

        memory = self._history.new_empty(sum(sizes.values()))
        values = np.frombuffer(bytearray().join(given.values()), np.int32)
        memory[: len(values)] = self.kernels.upload(values)
        for name in sizes.keys() & {"latest", "counts"}:
            memory[starts[name] : starts[name] + sizes[name]].zero_()
        sequence.memory.append(memory)

        key = _first_noise_key(sampling.seed, new.choice, prompt)
        return self.sequences.blank(
            **{name: memory.data_ptr() + 4 * start for name, start in starts.items() if sizes[name]},
            length=sequence.length,
            prompt_length=len(prompt),
            min_length=len(prompt) + min(sampling.min_tokens, max_length),
            max_length=max_length,
            draw=Draw(sampling.temperature, min(sampling.top_k, self.vocab_size), sampling.top_p, sampling.min_p, key),
            num_stops=sizes["stops"],
            num_biases=sizes["biased"],
            repetition_penalty=penalties[0],
            frequency_penalty=penalties[1],
            presence_penalty=penalties[2],
            is_conditional=self.is_conditional[sequence.row],
            is_chain=self.is_chain[sequence.row],
            aligns=drafting.aligns,
            uses_history=drafting.uses_history,
            tenant=_hash(prompt.tenant),
            num_buckets=num_buckets,
        )


def _first_noise_key(seed: int, choice: int, prompt: Prompt) -> int:
    """The device then takes in each token. Those of media are placeholders, so their digests stand in for them."""
    return _hash(struct.pack("<QQ", seed % 2**64, choice), *(placed.content.digest for placed in prompt.encoder_inputs))


def _hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def _flat_outlines(outlines: list[Outline]) -> list[int]:
    flat = [len(outlines)] if outlines else []
    for outline in outlines:
        flat.append(len(outline))
        for part in outline:
            flat += [len(part), *part]
    return flat
