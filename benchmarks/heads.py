"""What a round with a draft head costs over a plain pass, on random weights. It says nothing about acceptance.

Run as `python -m benchmarks.heads`. It takes 10 GB of temporary files, and 13 GB of memory.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import typer

from benchmarks.random_heads import HEADS, QWEN3_4B, TINY, save_head, save_verifier
from specdec.config import DraftShape, ModelConfig
from specdec.plan.checks import read_architectures
from specdec.precision import Precision
from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import NewSequence, Step
from specdec.worker.loaded_model import LoadedModel
from specdec.worker.loading import verifier_of, worker_kernels
from specdec.worker.verifier import Verifier

_PRECISIONS = [Precision.BF16, Precision.W8A8, Precision.W4A8]
_MAX_NODES = 32
_AUX_ROUNDS = 5


class _Stream:
    """One greedy request, run a round at a time."""

    def __init__(self, verifier: Verifier, sequence_id: int, prompt: Prompt, drafting: DraftSettings) -> None:
        self.seconds: list[float] = []
        self._verifier = verifier
        self._id = sequence_id
        request = TokenizedRequest(prompt, Sampling(), drafting, verifier.runner.context_length)
        step = Step(admitted=[NewSequence(sequence_id, sequence_id, request)], resting=list(verifier.table.by_id))
        step.prefills = {sequence_id: verifier.runner.max_rows}
        while sequence_id not in verifier.step(step).prefills:
            step.admitted = []
        self.time_round()  # the head reads the prompt

    def time_round(self) -> float:
        started = time.perf_counter()
        self._verifier.step(Step(resting=list(self._verifier.table.by_id.keys() - {self._id}), spare_rows=_MAX_NODES))
        return time.perf_counter() - started

    def times(self, other: "_Stream") -> float:
        """The median over pairs of neighbouring rounds, which share the machine's load."""
        return statistics.median(ours / theirs for ours, theirs in zip(self.seconds, other.seconds, strict=True))


def _aux_share(verifier: Verifier, stream: _Stream) -> float:
    """Of a plain round, what storing the head's features takes. Whole rounds differ by more from noise alone."""
    aux_states = verifier.runner.decoder.aux_states
    assert aux_states
    store = aux_states.store
    seconds = []

    def timed_store(*arguments: Any) -> None:
        started = time.perf_counter()
        store(*arguments)
        seconds.append(time.perf_counter() - started)

    without_graphs = patch.object(verifier.runner, "replay", lambda stage, *shape: stage(*shape))
    with patch.object(aux_states, "store", timed_store), without_graphs:
        totals = [stream.time_round() for _ in range(_AUX_ROUNDS)]
    return statistics.median(own / total for own, total in zip(seconds, totals, strict=True))


def main(
    precision: Annotated[Precision, typer.Option(help="The verifier's.")] = Precision.BF16,
    head: Annotated[list[str] | None, typer.Option(help=f"Some of {', '.join(HEADS)}.")] = None,
    head_precision: list[Precision] | None = None,
    nodes: Annotated[list[int] | None, typer.Option(min=1, max=_MAX_NODES, help="By default 4, 8 and 16.")] = None,
    chains: Annotated[bool, typer.Option(help="For EAGLE-3. Random weights make trees of only two levels.")] = True,
    context: int = 128,
    rounds: int = 7,
    tiny: Annotated[bool, typer.Option(help="A small shape, to try the benchmark itself.")] = False,
) -> None:
    """A chain takes the most passes of EAGLE-3 that a tree of its size can."""
    shape = TINY if tiny else QWEN3_4B
    sizes = nodes or [4, 8, 16]
    token_ids = np.random.default_rng(0).integers(shape["vocab_size"], size=context + 1).tolist()
    prompt = Prompt(token_ids, cache_key=b"shared")
    with tempfile.TemporaryDirectory() as folder:
        worker = {"model": save_verifier(Path(folder, "verifier"), shape), "precision": precision}
        settings = {"name": "random", "verifier": worker | {"cache_tokens": 8 * (context + 512)}}
        config = ModelConfig.parse(settings)
        model = LoadedModel.load(config.verifier, read_architectures(config), worker_kernels(config.verifier), None)
        untapped = verifier_of(model, config, {})
        untapped.reset()
        plain = _Stream(untapped, 0, prompt, DraftSettings("off"))
        print(f"{'over a plain pass':18} plain ms  aux %  no drafts", *(f"{size:3} nodes" for size in sizes))

        for name in head or HEADS:
            saved = save_head(Path(folder, name), name, shape)
            for drafting_precision in head_precision or _PRECISIONS:
                drafter = {"model": saved, "precision": drafting_precision, "placement": "colocated"}
                config = ModelConfig.parse(settings | {"drafter": drafter})
                verifier = verifier_of(model, config, read_architectures(config))
                verifier.reset()
                form: DraftShape = "chain" if chains and name == "EAGLE-3" else "tree"
                ways = [DraftSettings("drafter", size, form) for size in sizes]
                streams = [_Stream(verifier, i, prompt, way) for i, way in enumerate([DraftSettings("off"), *ways])]
                plain.seconds.clear()
                for _ in range(rounds):
                    for stream in plain, *streams:
                        stream.seconds.append(stream.time_round())
                label = f"{name}, {drafting_precision}"
                costs = f"{1000 * statistics.median(plain.seconds):8.1f} {100 * _aux_share(verifier, streams[0]):6.2f}"
                print(f"{label:18} {costs}", *(f"{stream.times(plain):9.3f}" for stream in streams), flush=True)
                verifier.close()


if __name__ == "__main__":
    typer.run(main)
