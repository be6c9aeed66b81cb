from benchmarks import recurrent


def test_it_times_both_models_on_a_row_and_on_a_tree(capsys, monkeypatch):
    monkeypatch.setattr(recurrent, "_REPEATS", 1)
    recurrent.main(layers=4, vocab_size=64, context=8)
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["one row", "a tree of 8"]
    assert all(float(line.split()[-1]) > 0 for line in lines)
