import numpy as np
import pytest

from benchmarks import cores


@pytest.mark.parametrize(
    ("tasks", "threads", "seconds"),
    [([1] * 8, 4, 2), ([1] * 9, 4, 3), ([1, 5], 32, 5), ([1, 1, 1, 3, 3, 3], 2, 6), ([3, 3, 3, 1, 1, 1], 2, 6)],
)
def test_a_stage_lasts_until_the_last_thread_has_nothing_to_steal(tasks, threads, seconds):
    assert cores.stage_seconds(tasks, threads) == seconds


def test_serial_work_and_barriers_do_not_shrink():
    recording = cores.Recording(7, 3, [np.ones(8), np.ones(4)])
    assert (recording.total, recording.predict(4, barrier=0.5)) == (22, 14)


def test_the_benchmark_says_that_it_predicts(verifier, capsys):
    cores.main(verifier, rows=[1], context=[1000], threads=[2, 32], repeats=1)
    title, _, _, *table = capsys.readouterr().out.splitlines()
    assert title.startswith("A prediction")
    assert [line.split()[:4] for line in table] == [["bf16", "1000", "1", "2"], ["bf16", "1000", "1", "32"]]
