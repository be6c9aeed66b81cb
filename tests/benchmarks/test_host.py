from benchmarks.host import main


def test_rounds_are_timed_with_drafts_that_are_mostly_right(capsys):
    main([2], context=50)
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(name, streams) for name, streams, *_ in rows] == [
        ("plain", "2"),
        ("a chain of 3", "2"),
        ("a tree of 8", "2"),
    ]
    plain, chain, tree = (float(tokens) for *_, tokens in rows)
    assert (plain, 2 < chain < 4, 2 < tree < 9) == (1, True, True)
