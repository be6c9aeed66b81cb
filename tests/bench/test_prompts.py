import json

import pytest

from benchmarks import long_prompts
from specdec.bench.prompts import BUILT_IN, Prompt, by_category, read_prompts
from specdec.errors import InvalidRequestError


def test_prompts_are_spread_over_spec_benchs_tasks(tmp_path):
    questions = [{"category": "writing" if n < 5 else "math", "turns": [str(n)]} for n in range(10)]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, questions)))
    assert by_category(read_prompts(path), 2) == {"conversation": [Prompt("conversation", text) for text in "27"]}
    path.write_text('\n{"category": "qa", "turns": "Why?"}')
    with pytest.raises(InvalidRequestError, match="line 2: expected"):
        read_prompts(path)


def test_long_prompts_have_their_length_and_share_no_text(verifier, tmp_path, capsys):
    long_prompts.main(verifier, BUILT_IN, tokens=200, count=3)
    (tmp_path / "long.jsonl").write_text(capsys.readouterr().out)
    texts = [prompt.text for prompt in read_prompts(tmp_path / "long.jsonl")]
    assert [len(text.encode()) for text in texts] == [200] * 3  # a token is a byte
    articles = "\n\n".join(prompt.text for prompt in read_prompts(BUILT_IN) if prompt.category == "summarization")
    assert articles.startswith("".join(text.rpartition("\n\n")[0] for text in texts))
    with pytest.raises(InvalidRequestError, match="have only"):
        long_prompts.main(verifier, BUILT_IN, tokens=8000, count=1)
