from benchmarks import worst_cases
from tests.tiny_models import save_checkpoint


def test_every_worst_case_has_a_line_and_the_same_text(tmp_path, capsys):
    model = save_checkpoint(tmp_path, max_position_embeddings=4096)
    worst_cases.main(model, model, count=1)
    _, *table = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in table] == ["2/2", "1/1", "1/1", "1/1", "4/4", "1/1"]
