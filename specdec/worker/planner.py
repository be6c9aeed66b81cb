"""Decides each round which sources draft and at what price, from measured costs and running acceptance."""

from dataclasses import dataclass

import numpy as np

from specdec.protocol.costs import CostModel
from specdec.protocol.steps import DrafterInfo, DraftRequest, StepResult
from specdec.protocol.trees import Prices
from specdec.router.scheduler import Sequence

_MAX_NODES = 16
_FORECAST_DEPTHS = (1, 2, 4)
_HOPEFUL_ACCEPTANCE = 0.8
_BEST_RETRIEVAL = 0.85  # about the chance of the surest retrieved token
_EXPECTED_TOKENS = 128  # still to come, plus as many as have come, unless `max_tokens` says fewer
_RETRIEVAL_YIELD = 1.3  # tokens a pass that a drafter has to beat
_PROBE_SHARE = 0.01  # of the time may go to retrying a drafter that does not pay
_MARGIN = 1.1  # on every price: of many estimates, those that look best are the likeliest to be too high
_RATE = 0.05
_PROBE_RATE = 0.25  # probes are rare, so each has to count


@dataclass
class _Average:
    value: float
    count: int = 3  # samples so far; the first value stands for a few

    def add(self, sample: float, rate: float = _RATE) -> None:
        self.count += 1
        self.value += max(rate, 1 / self.count) * (sample - self.value)


class Controller:
    """Prices are in tokens: a draft is worth its time if it yields more than that time yields on average."""

    def __init__(self, verifier: CostModel, drafter: DrafterInfo | None, max_rows: int) -> None:
        self._verifier = verifier
        self._drafter = drafter.costs if drafter else None
        self._drafter_shares_cache = bool(drafter and drafter.shares_cache)
        self._max_rows = max_rows
        self._acceptance = _Average(_HOPEFUL_ACCEPTANCE)  # how often the drafter is right where retrieval is not
        self._hop_seconds = _Average(0)
        self._yield = _Average(1)  # a drafting round's tokens, and its time, over a plain round's
        self._slowdown = _Average(1)
        self._drafting_seconds = _Average(0)
        self._rows_per_sequence = _Average(1)
        self._probe_seconds = 0.0
        self._is_probing = False
        self._plain_seconds: float | None = None  # of the round in progress, if it only decodes

    def plan(self, decoding: list[Sequence], rows: int) -> tuple[list[DraftRequest], Prices | None]:
        """The drafts to ask for, in a round whose `rows` include one for each decoding sequence."""
        willing = [s for s in decoding if s.speculation != "off" and s.max_length - len(s.token_ids) > 1]
        if not willing:
            return [], None
        keys = sum(len(sequence.token_ids) for sequence in decoding)
        plain_seconds = float(self._verifier.seconds(len(decoding), keys, keys))
        self._plain_seconds = plain_seconds if rows == len(decoding) else None
        plain_rate = _MARGIN * len(decoding) / plain_seconds
        in_seconds = self._costs(rows, keys, decoding)

        wishes = [
            _wish(s, uses_model=s.speculation == "drafter", retrieves=s.speculation == "retrieval", min_nodes=1)
            for s in willing
            if s.speculation != "auto"
        ]
        if automatic := [sequence for sequence in willing if sequence.speculation == "auto"]:
            wishes += self._choose(automatic, in_seconds.times(plain_rate), plain_rate)
        if not wishes:
            return [], None
        return wishes, in_seconds.times(plain_rate * max(1, self._yield.value / self._slowdown.value))

    def prefers_halves(self, decoding: list[Sequence]) -> bool:
        """Whether two half batches, each drafted while the other is verified, beat one whole batch in turn."""
        rows, keys = len(decoding) * self._rows_per_sequence.value, sum(len(s.token_ids) for s in decoding)
        whole, half = (float(self._verifier.seconds(rows * share, keys * share)) for share in (1, 0.5))
        drafting = self._drafting_seconds.value + self._hop_seconds.value
        return 2 * max(half, drafting) < whole + drafting

    def observe(self, requests: list[DraftRequest], result: StepResult, seconds: float) -> None:
        """Learns from a round that took `seconds` in all."""
        for timing in result.timings:
            self._verifier.observe(timing)
        if self._drafter:
            for timing in result.drafter_timings:
                self._drafter.observe(timing)
        self._probe_seconds += _PROBE_SHARE * seconds
        for request in (request for request in requests if request.uses_model):
            rate = _PROBE_RATE if self._is_probing else _RATE
            self._acceptance.add("drafter" in result.outcomes[request.sequence_id].sources, rate)
        self._is_probing = False
        # A round in which the drafter reads a prompt says nothing about the usual one.
        is_usual = all(timing.rows <= 2 * _MAX_NODES * len(requests) for timing in result.drafter_timings)
        if requests and self._plain_seconds and is_usual:
            self._yield.add(float(np.mean([len(outcome.token_ids) for outcome in result.outcomes.values()])))
            self._slowdown.add(seconds / self._plain_seconds)
            self._drafting_seconds.add(sum(timing.seconds for timing in result.drafter_timings))
            self._rows_per_sequence.add(1 + float(np.mean([len(o.drafted) for o in result.outcomes.values()])))

    def observe_hop(self, seconds: float) -> None:
        """Learns what a call to the drafter's replica costs beyond its passes."""
        self._hop_seconds.add(seconds)

    def _costs(self, rows: int, keys: int, decoding: list[Sequence]) -> Prices:
        """The prices at one token a second."""
        totals = np.arange(rows, min(self._max_rows, rows + _MAX_NODES * len(decoding)) + 1)
        seconds = self._verifier.seconds(totals, keys, totals * keys / len(decoding))
        verifier_rows = (seconds - seconds[0]).tolist()
        if not self._drafter:
            return Prices(verifier_rows)
        keys -= sum(sequence.num_pruned_tokens for sequence in decoding)
        return Prices(verifier_rows, float(self._drafter.seconds(1, keys, keys)), self._drafter.row_seconds)

    def _choose(self, sequences: list[Sequence], prices: Prices, plain_rate: float) -> list[DraftRequest]:
        """A lookup costs next to nothing, so retrieval is asked whenever one of its tokens could pay for a row."""
        wishes = self._ask_drafter(sequences, prices, plain_rate) if self._drafter else []
        if prices.cheapest_row < _BEST_RETRIEVAL:
            served = {wish.sequence_id for wish in wishes}
            wishes += [_wish(s, uses_model=False, retrieves=True) for s in sequences if s.id not in served]
        return wishes

    def _ask_drafter(self, sequences: list[Sequence], prices: Prices, plain_rate: float) -> list[DraftRequest]:
        def catch_up(sequence: Sequence) -> float:
            if self._drafter_shares_cache or not self._drafter:
                return prices.drafter_row
            lag = len(sequence.token_ids) - max(sequence.num_drafter_tokens, sequence.num_pruned_tokens)
            return lag * prices.drafter_row + sequence.drafter_products * self._drafter.product_seconds * plain_rate

        hop = self._hop_seconds.value * plain_rate
        gain = max(0, _forecast(prices, len(sequences), self._acceptance.value) - hop) / len(sequences)
        saved_rounds = 1 / _RETRIEVAL_YIELD - 1 / (_RETRIEVAL_YIELD + gain)  # for each token to come
        # While prompts are being read, the batch is about to grow, and today's gain says little of the reply's.
        horizon = _tokens_to_come if self._plain_seconds else lambda _: 1
        if chosen := [s for s in sequences if catch_up(s) < saved_rounds * horizon(s)]:
            self._probe_seconds = 0
            return [_wish(sequence, uses_model=True, retrieves=True) for sequence in chosen]

        # The text may have become easier, and only a try can tell.
        nearest = min(sequences, key=catch_up)
        cost = hop + prices.drafter_pass + catch_up(nearest) + sum(prices.verifier_rows[:2])
        if self._probe_seconds < cost / plain_rate or _forecast(prices, len(sequences), _HOPEFUL_ACCEPTANCE) <= hop:
            return []
        self._probe_seconds, self._is_probing = 0, True
        return [DraftRequest(nearest.id, max_nodes=1, max_depth=1, min_nodes=1)]


def _forecast(prices: Prices, num_sequences: int, acceptance: float) -> float:
    """The tokens that a round gains with chains of the best depth."""
    pass_price = prices.drafter_pass + (num_sequences - 1) * prices.drafter_row
    return max(
        prices.best_deal([acceptance**level for level in range(1, depth + 1)] * num_sequences)[1] - depth * pass_price
        for depth in _FORECAST_DEPTHS
    )


def _tokens_to_come(sequence: Sequence) -> int:
    return min(sequence.max_length - len(sequence.token_ids), _EXPECTED_TOKENS + sequence.num_output_tokens)


def _wish(sequence: Sequence, *, uses_model: bool, retrieves: bool, min_nodes: int = 0) -> DraftRequest:
    max_depth = sequence.max_length - len(sequence.token_ids) - 1  # the verifier adds a token of its own
    if not (size := sequence.draft_tokens):
        return DraftRequest(sequence.id, _MAX_NODES, max_depth, min_nodes, False, uses_model, retrieves)
    if is_chain := sequence.draft_shape == "chain":
        size = max_depth = min(size, max_depth)
    return DraftRequest(sequence.id, size, max_depth, size, is_chain, uses_model, retrieves)
