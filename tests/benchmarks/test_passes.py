from benchmarks import passes


def test_the_passes_benchmark_has_a_line_for_each_row_count(verifier, capsys):
    passes.main(verifier, rows=[1, 3], context=20, probe_mebibytes=1)
    _, _, *table = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in table] == [["bf16", "1"], ["bf16", "3"]]
