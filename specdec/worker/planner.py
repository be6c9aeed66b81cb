"""Decides each round which sources draft and at what price, from measured costs and running acceptance."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specdec.protocol.costs import SHARED_STEP_SECONDS, CostModel, Timing
from specdec.protocol.prices import Prices
from specdec.protocol.steps import DrafterInfo, DraftPlan, DraftRequest
from specdec.runtime.sequences import SequenceState

_MAX_NODES = 16
_FORECAST_DEPTHS = (1, 2, 4)
_HOPEFUL_ACCEPTANCE = 0.8
_BEST_LOOKUP = 0.85  # about the chance of the surest retrieved token
_EXPECTED_TOKENS = 128  # still to come, plus as many as have come, unless `max_tokens` says fewer
_LOOKUP_YIELD = 1.3  # tokens a pass that a drafter has to beat
_PROBE_SHARE = 0.01  # of the time may go to retrying a drafter that does not pay
_MARGIN = 1.1  # on every price: of many estimates, those that look best are the likeliest to be too high
_RATE = 0.05
_PROBE_RATE = 0.25  # probes are rare, so each has to count
_CATCH_UP_PASSES = 8  # in one round, while no other client waits for it
_REMEMBERED_HOPS = 8


@dataclass(frozen=True)
class RoundReport:
    """What came of a round."""

    seconds: float  # since the round before it ended
    verifier_timings: list[Timing]
    drafter_timings: list[Timing]
    model_hits: list[bool]  # for each tree that the draft model grew, whether a token of its own was accepted
    num_tokens: list[int]  # that each sequence gained
    num_drafted: list[int]


@dataclass
class _Average:
    value: float
    count: int = 3  # samples so far; the first value stands for a few

    def add(self, sample: float, rate: float = _RATE) -> None:
        self.count += 1
        self.value += max(rate, 1 / self.count) * (sample - self.value)


@dataclass
class _Backlog:
    """What a drafter has to do for a sequence before its next draft."""

    num_seen_tokens: int = 0
    tower_products: int = 0


class Planner:
    """Prices are in tokens: a draft is worth its time if it yields more than that time yields on average."""

    def __init__(self, costs: CostModel, max_rows: int, context_length: int) -> None:
        self.drafter: DrafterInfo | None = None
        self._costs = costs
        self._max_rows = max_rows
        self._context_length = context_length
        self._backlogs: dict[int, _Backlog] = {}
        self._acceptance = _Average(_HOPEFUL_ACCEPTANCE)  # how often the drafter is right where lookups are not
        self._hops = deque([0.0], _REMEMBERED_HOPS)
        self._yield = _Average(1)  # a drafting round's tokens, and its time, over a plain round's
        self._slowdown = _Average(1)
        self._drafting_seconds = _Average(0)
        self._rows_per_sequence = _Average(1)
        self._probe_credit_seconds = 0.0
        self._is_probing = False
        self._plain_seconds: float | None = None  # of the round in progress, if it drafts and has no prefill

    @property
    def hop_seconds(self) -> float:
        """The least of the latest, so that a stall is forgotten with the first call that goes well."""
        return min(self._hops)

    def plan(
        self,
        decoding: Sequence[SequenceState],
        rows: int,
        *,
        model_requests: Sequence[DraftRequest] | None = None,
        is_shared: bool = False,
    ) -> DraftPlan | None:
        """The drafts to ask for, in a round whose `rows` include one for each decoding sequence.

        `model_requests` are those that a draft model has answered already, if it cannot be asked for more.
        """
        self._plain_seconds = None
        willing = [s for s in decoding if s.drafting.speculation != "off" and self._tokens_left(s) > 1]
        if not willing:
            return None
        keys = sum(len(sequence.token_ids) for sequence in decoding)
        plain_seconds = self._costs.seconds(len(decoding), keys, keys)
        plain_rate = _MARGIN * len(decoding) / plain_seconds
        prices = self._prices_in_seconds(decoding, rows, keys).times(plain_rate)
        has_prefill = rows > len(decoding)

        if model_requests is None:
            model_requests = self._ask_drafter(willing, prices, plain_rate, has_prefill)
        answered = {request.sequence_id: request for request in model_requests}
        requests = []
        for sequence in willing:
            speculation = sequence.drafting.speculation
            if sequence.id in answered:
                requests.append(answered[sequence.id])
            # A lookup costs next to nothing, so `auto` asks whenever one of its tokens could pay for a row.
            elif speculation != "auto" or prices.cheapest_row < _BEST_LOOKUP:
                requests.append(self._request(sequence, uses_model=False))
        if not requests:
            return None

        self._plain_seconds = None if has_prefill else plain_seconds
        speed_up = max(1, self._yield.value / self._slowdown.value)
        return DraftPlan(requests, prices.times(speed_up), self._max_catch_up_rows(willing, is_shared))

    def prefers_halves(self, decoding: Sequence[SequenceState]) -> bool:
        """Whether two half batches, each drafted while the other is verified, beat one whole batch in turn."""
        rows = len(decoding) * self._rows_per_sequence.value
        keys = sum(len(sequence.token_ids) for sequence in decoding)
        whole = self._costs.seconds(rows, keys)
        half = self._costs.seconds(rows / 2, keys / 2)
        drafting = self._drafting_seconds.value + self.hop_seconds
        return len(decoding) > 1 and 2 * max(half, drafting) < whole + drafting

    def observe(self, report: RoundReport) -> None:
        for timing in report.verifier_timings:
            self._costs.observe(timing)
        if self.drafter:
            for timing in report.drafter_timings:
                self.drafter.costs.observe(timing)
        for is_hit in report.model_hits:
            self._acceptance.add(is_hit, _PROBE_RATE if self._is_probing else _RATE)
        self._is_probing = False
        if not report.num_tokens:
            return
        self._probe_credit_seconds += _PROBE_SHARE * report.seconds

        # A round in which the drafter reads a prompt says nothing about the usual one.
        num_sequences = len(report.num_tokens)
        usual_rows = max(_MAX_NODES, self.drafter.block_size if self.drafter else 0)
        is_usual = all(timing.rows <= usual_rows * num_sequences for timing in report.drafter_timings)
        if self._plain_seconds and is_usual:
            self._yield.add(sum(report.num_tokens) / num_sequences)
            self._slowdown.add(report.seconds / self._plain_seconds)
            self._drafting_seconds.add(sum(timing.seconds for timing in report.drafter_timings))
            self._rows_per_sequence.add(1 + sum(report.num_drafted) / num_sequences)

    def observe_hop(self, seconds: float) -> None:
        """Learns what a call to the drafter's replica costs beyond its own work."""
        self._hops.append(seconds)

    def observe_prefill(self, sequence: SequenceState, num_cached_tokens: int, tower_products: int) -> None:
        # What the verifier had cached, the drafter has most likely seen too.
        num_seen_tokens = 0 if sequence.prompt.encoder_inputs else num_cached_tokens
        self._backlogs[sequence.id] = _Backlog(num_seen_tokens, tower_products)

    def release(self, sequence_id: int) -> None:
        self._backlogs.pop(sequence_id, None)

    def _prices_in_seconds(self, decoding: Sequence[SequenceState], rows: int, keys: int) -> Prices:
        most_rows = max(rows, min(self._max_rows, rows + _MAX_NODES * len(decoding)))
        verifier_rows = self._costs.added_seconds(rows, most_rows, keys / len(decoding))
        if not self.drafter:
            return Prices(verifier_rows)
        keys -= sum(map(self._num_skipped_tokens, decoding))
        costs = self.drafter.costs
        rows_each = self.drafter.block_size or 1
        return Prices(verifier_rows, costs.seconds(rows_each, keys, rows_each * keys), rows_each * costs.row_seconds())

    def _ask_drafter(
        self, willing: list[SequenceState], prices: Prices, plain_rate: float, has_prefill: bool
    ) -> list[DraftRequest]:
        if not self.drafter:
            return []
        chosen = [sequence for sequence in willing if sequence.drafting.speculation == "drafter"]
        automatic = [sequence for sequence in willing if sequence.drafting.speculation == "auto"]
        paying = self._worth_drafting(automatic, prices, plain_rate, has_prefill) if automatic else []
        requests = [self._request(sequence, uses_model=True) for sequence in chosen + paying]
        if paying:
            self._probe_credit_seconds = 0
        elif automatic and (probed := self._worth_probing(automatic, prices, plain_rate)):
            self._probe_credit_seconds = 0
            self._is_probing = True
            chosen.append(probed)
            requests.append(DraftRequest(probed.id, max_nodes=1, max_depth=1, min_nodes=1))
        # Once it has begun to catch up, it may as well go on.
        self._backlogs |= {sequence.id: _Backlog(len(sequence.token_ids)) for sequence in chosen + paying}
        return requests

    def _worth_drafting(
        self, sequences: list[SequenceState], prices: Prices, plain_rate: float, has_prefill: bool
    ) -> list[SequenceState]:
        """Those whose remaining tokens repay the drafter's catching up."""
        gain = self._forecast(prices, len(sequences), self._acceptance.value) - self.hop_seconds * plain_rate
        gain_each = max(0, gain) / len(sequences)
        saved_rounds = 1 / _LOOKUP_YIELD - 1 / (_LOOKUP_YIELD + gain_each)  # for each token to come
        paying = []
        for sequence in sequences:
            # While prompts are being read, the batch is about to grow, and today's gain says little of the reply's.
            expected_tokens = 1 if has_prefill else _EXPECTED_TOKENS + sequence.num_output_tokens
            horizon = min(expected_tokens, self._tokens_left(sequence))
            if self._catch_up_seconds(sequence) * plain_rate < saved_rounds * horizon:
                paying.append(sequence)
        return paying

    def _worth_probing(self, sequences: list[SequenceState], prices: Prices, plain_rate: float) -> SequenceState | None:
        """The text may have become easier, or the drafter quicker to answer, and only a try can tell."""
        nearest = min(sequences, key=self._catch_up_seconds)
        passes_price = prices.drafter_pass + sum(prices.verifier_rows[:2])
        seconds = self.hop_seconds + self._catch_up_seconds(nearest) + passes_price / plain_rate
        if seconds > self._probe_credit_seconds or self._forecast(prices, len(sequences), _HOPEFUL_ACCEPTANCE) <= 0:
            return None
        return nearest

    def _forecast(self, prices: Prices, num_sequences: int, acceptance: float) -> float:
        """The tokens that a round gains with chains of the best depth."""
        assert self.drafter
        pass_price = prices.drafter_pass + (num_sequences - 1) * prices.drafter_row
        gains = []
        for depth in _FORECAST_DEPTHS:
            chain = [acceptance**level for level in range(1, depth + 1)]
            num_passes = 1 if self.drafter.block_size else depth
            gains.append(prices.best_deal(chain * num_sequences).gain - num_passes * pass_price)
        return max(gains)

    def _catch_up_seconds(self, sequence: SequenceState) -> float:
        assert self.drafter
        costs = self.drafter.costs
        if self.drafter.shares_cache:
            return costs.row_seconds()
        backlog = self._backlogs.get(sequence.id, _Backlog())
        lag = len(sequence.token_ids) - max(backlog.num_seen_tokens, self._num_skipped_tokens(sequence))
        tower_products = backlog.tower_products if self.drafter.has_tower else 0
        return lag * self.drafter.catch_up_share * costs.row_seconds() + tower_products * costs.product_seconds

    def _max_catch_up_rows(self, sequences: list[SequenceState], is_shared: bool) -> int:
        most_rows = _CATCH_UP_PASSES * self._max_rows
        if not (is_shared and self.drafter):
            return most_rows
        longest = max(len(sequence.token_ids) - self._num_skipped_tokens(sequence) for sequence in sequences)
        affordable = int(SHARED_STEP_SECONDS / self.drafter.costs.row_seconds(longest) / self.drafter.catch_up_share)
        return min(most_rows, max(2 * _MAX_NODES, affordable))

    def _num_skipped_tokens(self, sequence: SequenceState) -> int:
        """Of its prompt, that the drafter never reads."""
        assert self.drafter
        return sequence.num_pruned_tokens + (len(sequence.prompt.middle) if self.drafter.skips_middles else 0)

    def _tokens_left(self, sequence: SequenceState) -> int:
        return min(sequence.max_length, self._context_length) - len(sequence.token_ids)

    def _request(self, sequence: SequenceState, *, uses_model: bool) -> DraftRequest:
        settings = sequence.drafting
        request = DraftRequest(
            sequence.id,
            max_nodes=_MAX_NODES,
            max_depth=self._tokens_left(sequence) - 1,  # the verifier adds a token of its own
            min_nodes=0 if settings.speculation == "auto" else 1,
            uses_model=uses_model,
            uses_lookups=settings.speculation != "drafter",
        )
        if not settings.draft_tokens:
            return request
        if settings.draft_shape == "tree":
            return replace(request, max_nodes=settings.draft_tokens, min_nodes=settings.draft_tokens)
        length = min(settings.draft_tokens, request.max_depth)
        return replace(request, max_nodes=length, min_nodes=length, max_depth=length, is_chain=True)
