import getpass
import socket

from specdec.doctor import report
from specdec.kernels.cpu.backend import CpuKernels


def test_this_machine_passes(run, monkeypatch):
    monkeypatch.setenv("SPECDEC_API_KEY", "secret-key")
    status, printed = run("doctor")
    assert (status, printed.splitlines()[-1]) == (0, "Nothing failed.")
    for line in "- processor: ", "ok: linear in w4a8", "ok: logits in bf16", "ok: replies", "ok: a clip", " add up ":
        assert line in printed
    assert "secret-key" not in printed
    assert not {socket.gethostname(), getpass.getuser()} & set(printed.split())


def test_a_kernel_that_depends_on_the_row_count_fails(run, monkeypatch):
    top_tokens = CpuKernels.top_tokens
    monkeypatch.setattr(CpuKernels, "top_tokens", lambda self, x, *rest: top_tokens(self, x * len(x), *rest))
    monkeypatch.setattr(report, "check_interconnect", lambda num_gpus: 1 / 0)
    status, printed = run("doctor")
    assert (status, printed.splitlines()[-1]) == (1, "Failed: CPU kernels, CPU replies, interconnect.")
    assert "ZeroDivisionError" in printed
    assert 'File "test_doctor.py"' in printed and 'File "/' not in printed
