from benchmarks import quality
from specdec.precision import Precision
from tests.checkpoints.formats.writers import save_gguf


def test_divergence_grows_as_the_weights_narrow(verifier, tmp_path, capsys):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"category": "qa", "turns": ["Why?"]}')
    copy, _ = save_gguf(verifier, tmp_path / "tiny.gguf", lambda _: "Q4_0")
    quality.main(verifier, [Precision.BF16, Precision.W8A8, Precision.W4A8], prompts, max_tokens=16, checkpoint=[copy])
    lines = capsys.readouterr().out.splitlines()
    bf16, w8a8, w4a8, q4_0 = (float(line.split("KL")[1].split()[0]) for line in lines)
    assert 0 == bf16 < w8a8 < min(w4a8, q4_0)
