import pytest

from benchmarks import passes


def test_the_passes_benchmark_has_a_line_for_each_row_count(verifier, capsys):
    passes.main(verifier, rows=[1, 3], context=20, probe_mebibytes=1)
    _, _, *table = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in table] == [["bf16", "1"], ["bf16", "3"]]


def test_a_pass_is_held_to_the_longer_of_its_reading_and_its_arithmetic(verifier, capsys, monkeypatch):
    # The plain read is the slowest. A row's arithmetic takes 2 seconds, and the weights' reading 10.
    monkeypatch.setattr(passes, "time_in_turns", lambda *_: (1e9, [10, 11, 20, 96]))
    passes.main(verifier, rows=[1, 3, 8], probe_mebibytes=1)
    _, _, *table = capsys.readouterr().out.splitlines()
    assert [float(line.split()[-1]) for line in table] == pytest.approx([1, 1.1, 1.25])
