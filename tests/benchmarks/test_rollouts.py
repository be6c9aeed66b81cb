import re

from benchmarks import rollouts


def test_later_steps_draft_from_earlier_replies_and_logprobs_follow_the_trainers(verifier, free_drafts, capsys):
    rollouts.main(steps=3, prompts=2, group_size=4, max_tokens=24, model=verifier, precision="fp32")
    printed = capsys.readouterr().out
    assert re.search(r"\d+ history", printed)
    assert float(re.search(r"most (\S+)", printed)[1]) < 2e-4
