"""What whole rounds cost, with the host's work, beside the time that reading or multiplying their weights takes."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from specdec.checkpoints.configs import describe
from specdec.config import ModelConfig
from specdec.doctor.limits import BESIDE_THE_LIMIT, Limits, Row
from specdec.doctor.random_weights import RandomWeights, save_numbering_tokenizer
from specdec.doctor.sizes import Sizes
from specdec.kernels.interface import Kernels
from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import NewSequence, Step

_DEPTH = 3


def time_rounds(kernels: Kernels, sizes: Sizes) -> Iterator[Row]:
    """A bf16 model after a short prompt, which drafts for itself in 4 bits."""
    # The other sections do without these modules' libraries.
    from specdec.worker.loaded_model import LoadedModel
    from specdec.worker.loading import verifier_of

    limits = Limits.measure(kernels, sizes)
    architecture = describe(sizes.model)
    stream_counts = sizes.timed_rows[:: len(sizes.timed_rows) - 1]
    length = (_DEPTH + 1) * (sizes.repeats + 4)
    with tempfile.TemporaryDirectory() as folder:
        sizes.model.save_pretrained(folder)
        save_numbering_tokenizer(Path(folder), architecture.vocab_size)
        worker = {"model": folder, "cache_tokens": max(stream_counts) * 2 * length}
        max_rows = (_DEPTH + 1) * max(stream_counts)
        config = ModelConfig.parse(
            {"name": "random", "verifier": worker, "drafter": {"model": "self"}, "max_rows": max_rows}
        )
        assert config.drafter
        sharing = architecture.sharing(config.verifier.precision, config.drafter.precision)
        model = LoadedModel(
            config.verifier, architecture, RandomWeights(architecture, kernels.device), kernels, None, sharing
        )
        verifier = verifier_of(model, config, {})
    assert verifier.drafter
    ours, drafters = verifier.runner.decoder.weights, verifier.drafter.decoder.weights

    yield ["round", "streams", *BESIDE_THE_LIMIT]
    for streams in stream_counts:
        for name, depth in ("plain", 0), (f"a chain of {_DEPTH}", _DEPTH):
            verifier.reset()
            drafting = DraftSettings("drafter", depth) if depth else DraftSettings()
            requests = [TokenizedRequest(Prompt([each]), Sampling(), drafting, length) for each in range(streams)]
            admitted = [NewSequence(each, each, request) for each, request in enumerate(requests)]
            verifier.step(Step(admitted=admitted, prefills=dict.fromkeys(range(streams), 1)))
            ends = []  # a GPU's step ends with the round before its own
            for _ in range(sizes.repeats + 2):
                verifier.step(Step(spare_rows=max_rows))
                ends.append(time.perf_counter())
            num_bytes = ours.bytes_read() + depth * drafters.bytes_read()
            num_products = streams * ((depth + 1) * ours.num_products + depth * drafters.num_products)
            yield [name, str(streams), *limits.beside((ends[-1] - ends[1]) / sizes.repeats, num_bytes, num_products)]
    verifier.close()
