import json

import pytest

from specdec.bench.prompts import Prompt, by_category, read_prompts
from specdec.errors import InvalidRequestError


def test_prompts_are_spread_over_spec_benchs_tasks(tmp_path):
    questions = [{"category": "writing" if n < 5 else "math", "turns": [str(n)]} for n in range(10)]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, questions)))
    assert by_category(read_prompts(path), 2) == {"conversation": [Prompt("conversation", text) for text in "27"]}
    path.write_text('\n{"category": "qa", "turns": "Why?"}')
    with pytest.raises(InvalidRequestError, match="line 2: expected"):
        read_prompts(path)
