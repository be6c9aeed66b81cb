from benchmarks import updates


def test_the_updates_benchmark_sets_each_way_beside_loading_alone(verifier, capsys):
    updates.main(verifier, repeats=1)
    alone, *others = capsys.readouterr().out.splitlines()
    assert (alone.split()[-1], len(others)) == ("1.00x", 3)
