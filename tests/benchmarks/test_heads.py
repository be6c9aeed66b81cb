from benchmarks import heads
from specdec.precision import Precision


def test_it_times_each_head(capsys):
    heads.main(head_precision=[Precision.W8A8], nodes=[3], context=20, rounds=1, tiny=True)
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.partition(",")[0] for row in rows] == ["EAGLE-3", "DFlash", "DSpark"]
    assert all(float(cell) > 0 for row in rows for cell in row.split()[2:])
