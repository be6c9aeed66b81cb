"""Prometheus metrics. The one router sees everything, so it keeps them itself."""

from collections import Counter as Tally
from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from specdec.protocol.steps import Step, StepResult
from specdec.router.scheduler import Sequence

_SECONDS = [round(0.001 * 2**power, 3) for power in range(19)]
_SIZES = [2**power for power in range(12)]
_DEEPEST_LABEL = 8


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}
        self.requests = self.family(Counter, "requests", "Requests by how they ended.", ["status"])

    def family(self, kind: Any, name: str, description: str, labels: list[str], **options: Any) -> Any:
        if name not in self._families:
            self._families[name] = kind(f"specdec_{name}", description, labels, registry=self._registry, **options)
        return self._families[name]

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class ModelMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        def plain(kind: Any, name: str, description: str, **options: Any) -> Any:
            return metrics.family(kind, name, description, ["model"], **options).labels(model)

        def counter(name: str, description: str, *labels: str) -> Any:
            return metrics.family(Counter, name, description, ["model", *labels])

        self._model = model
        self.first_token = plain(Histogram, "first_token_seconds", "From arrival to the first token.", buckets=_SECONDS)
        self.between_tokens = plain(
            Histogram, "inter_token_seconds", "A round's time over its tokens.", buckets=_SECONDS
        )
        self.prompt_tokens = plain(Counter, "prompt_tokens", "Tokens of the prompts.")
        self.cached_tokens = plain(Counter, "cached_tokens", "Prompt tokens that the prefix cache held.")
        self.moves = plain(Counter, "moved_sequences", "Sequences that lost their verifier.")
        self.waiting = plain(Gauge, "waiting_sequences", "Sequences in the queue.")
        self.running = plain(Gauge, "running_sequences", "Sequences on the verifiers.")
        self.cache_use = plain(Gauge, "cache_use_ratio", "The share of KV pages that sequences hold.")
        self.verifiers = plain(Gauge, "verifiers", "Connected verifier replicas.")
        self.drafters = plain(Gauge, "drafters", "Connected drafter replicas.")
        self._generated = plain(Counter, "generated_tokens", "Tokens that the verifiers chose.")
        self._drafter_pass = plain(Histogram, "drafter_pass_seconds", "One pass of the draft model.", buckets=_SECONDS)
        self._batch = plain(Histogram, "batch_sequences", "Sequences in a verifier pass.", buckets=_SIZES)
        self._rows = plain(Histogram, "batch_rows", "Rows in a verifier pass, drafts included.", buckets=_SIZES)
        self._drafted = counter("drafted_tokens", "Draft tokens that were verified.", "source", "depth")
        self._accepted = counter("accepted_tokens", "Draft tokens that were right.", "source", "depth")
        self._choices = counter("auto_rounds", "What `auto` chose, for each sequence and round.", "choice")

    def observe_round(self, step: Step, result: StepResult, sequences: Mapping[int, Sequence]) -> None:
        outcomes = result.outcomes.values()
        drafted = Tally(node for outcome in outcomes for node in outcome.drafted)
        accepted = Tally((source, depth) for outcome in outcomes for depth, source in enumerate(outcome.sources, 1))
        for family, tally in (self._drafted, drafted), (self._accepted, accepted):
            for (source, depth), count in tally.items():
                family.labels(self._model, source, min(depth, _DEEPEST_LABEL)).inc(count)
        chosen = {r.sequence_id: "drafter" if r.uses_model else "retrieval" for r in step.draft_requests}
        automatic = (key for key in result.outcomes if key in sequences and sequences[key].speculation == "auto")
        for choice, count in Tally(chosen.get(key, "off") for key in automatic).items():
            self._choices.labels(self._model, choice).inc(count)
        for timing in result.drafter_timings:
            self._drafter_pass.observe(timing.seconds)
        if step.rows:
            self._generated.inc(len(outcomes) + accepted.total())
            self._batch.observe(len(step.rows))
            self._rows.observe(sum(step.rows.values()) + drafted.total())
