"""What requests can make sampling hold on a device, counted by PyTorch's allocations on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specdec import Engine
from specdec.kernels.cpu.backend import CpuKernels
from specdec.worker.round import Rounds
from tests.tiny_models import save_checkpoint

ROWS = 32
VOCAB_SIZE = 8192
SETTINGS = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5, "logit_bias": {8: 1.5}}
SETTINGS |= {"logprobs": True, "top_logprobs": 20, "top_k": 50, "top_p": 0.9, "seed": 0, "max_tokens": 6}


class Allocations(TorchDispatchMode):
    """Of tensors with a column for each token. A tensor counts until it is freed, inside the mode or outside."""

    def __init__(self):
        super().__init__()
        self.held = {}
        self.peak = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] in ((VOCAB_SIZE,), (VOCAB_SIZE + 1,)):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self.held:
                    self.held[storage.data_ptr()] = storage.nbytes()
                    weakref.finalize(storage, self.held.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.held.values()))
        return result


def test_a_full_batch_of_the_costliest_settings_holds_no_more_than_is_reserved(tmp_path, monkeypatch):
    reserved, used, rows = Allocations(), Allocations(), []
    top_tokens, verify = CpuKernels.top_tokens, Rounds._verify

    def budget_as_on_a_gpu(kernels, warm_up):
        with reserved:
            warm_up()
        return 1 << 26

    def top_tokens_as_on_a_gpu(kernels, logits, *arguments):
        _scores = torch.empty_like(logits)
        return top_tokens(kernels, logits, *arguments)

    def counted_verify(rounds, pass_rows, logit_rows, *arguments):
        rows.append(logit_rows)
        with used:
            verify(rounds, pass_rows, logit_rows, *arguments)

    monkeypatch.setattr(CpuKernels, "cache_budget", budget_as_on_a_gpu)
    monkeypatch.setattr(CpuKernels, "top_tokens", top_tokens_as_on_a_gpu)
    monkeypatch.setattr(Rounds, "_verify", counted_verify)
    model = {"model": save_checkpoint(tmp_path, vocab_size=VOCAB_SIZE), "device": "cpu"}
    with Engine(model, max_rows=ROWS, max_sequences=ROWS) as engine:
        for constraint in {"min_tokens": 6, "verification": "conditional"}, {"structured_outputs": {"regex": ".{9}"}}:
            rows.clear()
            engine.generate(prompt="Once", n=ROWS, **SETTINGS, **constraint)
            assert max(rows) == ROWS
    copy = 4 * ROWS * VOCAB_SIZE
    assert 3 <= used.peak / copy <= reserved.peak / copy
