from benchmarks import adapters


def test_the_adapters_benchmark_has_a_line_for_each_mode(roomy, capsys):
    adapters.main(roomy, streams=2, rank=2, max_tokens=2, repeats=1)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["the", "off", "auto"]
