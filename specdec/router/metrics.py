"""Prometheus metrics. The one router sees everything, so it keeps them itself."""

import collections
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from specdec.protocol.outputs import MAX_NODES, SOURCES
from specdec.protocol.steps import StepStatistics

_SECONDS = [round(0.001 * 2**power, 3) for power in range(19)]
_SIZES = [2**power for power in range(12)]
_DEEPEST_LABEL = 8
_CHOICES = ("off", "retrieval", "drafter")


class BulkHistogram:
    """Of seconds, by model. prometheus_client's own takes eight calls for each value."""

    def __init__(self, name: str, description: str, labels: list[str], registry: CollectorRegistry) -> None:
        self._family = name, description
        self._labels = labels
        self._by_model: dict[str, _Buckets] = {}
        registry.register(self)

    def labels(self, model: str) -> "_Buckets":
        return self._by_model.setdefault(model, _Buckets())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(*self._family, labels=self._labels)
        bounds = list(map(floatToGoString, [*_SECONDS, math.inf]))
        for model, buckets in self._by_model.items():
            totals = accumulate(buckets.counts[index] for index in range(len(bounds)))
            family.add_metric([model], list(zip(bounds, totals, strict=True)), buckets.total)
        yield family


class _Buckets:
    def __init__(self) -> None:
        self.counts = collections.Counter[int]()
        self.total = 0.0

    def observe_all(self, values: list[float]) -> None:
        for value, count in collections.Counter(values).items():  # those of one step have few values
            self.counts[bisect_left(_SECONDS, value)] += count
        self.total += sum(values)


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

        def seconds(name: str, description: str) -> Any:
            return plain(Histogram, name, description, buckets=_SECONDS)

        def counters(name: str, description: str, *labels: str) -> Any:
            """A function from the labels' values to their counter."""
            family = metrics.family(Counter, name, description, ["model", *labels])
            return cache(lambda *values: family.labels(model, *values))

        self.first_token = seconds("first_token_seconds", "From arrival to the first token.")
        self.between_tokens = plain(BulkHistogram, "inter_token_seconds", "A time slice's length over its tokens.")
        self.prompt_tokens = plain(Counter, "prompt_tokens", "Tokens of the prompts.")
        self.cached_tokens = plain(Counter, "cached_tokens", "Prompt tokens that the prefix cache held.")
        self.moves = plain(Counter, "moved_sequences", "Sequences that lost their verifier.")
        self.waiting = plain(Gauge, "waiting_sequences", "Sequences in the queue.")
        self.running = plain(Gauge, "running_sequences", "Sequences on the verifiers.")
        self.cache_use = plain(Gauge, "cache_use_ratio", "The share of KV pages that sequences hold.")
        self.verifiers = plain(Gauge, "verifiers", "Connected verifier replicas.")
        self.drafters = plain(Gauge, "drafters", "Connected drafter replicas.")
        self._generated = plain(Counter, "generated_tokens", "Tokens that the verifiers chose.")
        self._steps = plain(Counter, "steps", "Time slices that the verifiers ran, each of one round or more.")
        self._verifier_pass = seconds("verifier_pass_seconds", "One pass of the verifier.")
        self._drafter_pass = seconds("drafter_pass_seconds", "One pass of the draft model.")
        self._batch = plain(Histogram, "batch_sequences", "Sequences in a verifier pass.", buckets=_SIZES)
        self._rows = plain(Histogram, "batch_rows", "Rows in a verifier pass, drafts included.", buckets=_SIZES)
        self._drafted = counters("drafted_tokens", "Draft tokens that were verified.", "source", "depth")
        self._accepted = counters("accepted_tokens", "Draft tokens that were right.", "source", "depth")
        self._choices = counters("auto_rounds", "What `auto` chose, for each sequence and round.", "choice")

    def observe_step(self, statistics: StepStatistics) -> None:
        self._steps.inc()
        self._generated.inc(statistics.num_tokens)
        for counters, nodes in (self._drafted, statistics.drafted), (self._accepted, statistics.accepted):
            for node, count in collections.Counter(nodes).items():
                source, depth = divmod(node, MAX_NODES)
                counters(SOURCES[source], min(depth + 1, _DEEPEST_LABEL)).inc(count)
        for choice in set(statistics.auto_choices):
            self._choices(_CHOICES[choice]).inc(statistics.auto_choices.count(choice))
        for seconds in statistics.verifier_seconds:
            self._verifier_pass.observe(seconds)
        for seconds in statistics.drafter_seconds:
            self._drafter_pass.observe(seconds)
        for num_sequences, num_rows in statistics.batches:
            self._batch.observe(num_sequences)
            self._rows.observe(num_rows)
