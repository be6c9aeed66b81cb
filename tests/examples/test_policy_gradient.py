import re

from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import policy_gradient


def test_two_runs_end_with_the_same_new_weights(capsys, monkeypatch, tmp_path):
    """With the model's first two layers."""
    AutoModelForCausalLM.from_pretrained(policy_gradient.MODEL, num_hidden_layers=2).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(policy_gradient.MODEL).save_pretrained(tmp_path)
    monkeypatch.setattr(policy_gradient, "MODEL", str(tmp_path))
    outputs = []
    for speculation in "retrieval", "off":
        policy_gradient.main(steps=2, prompts=1, group_size=3, max_tokens=12, speculation=speculation)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    digests = re.findall(r"weights (\w+)", outputs[0])
    assert len(set(digests)) == 2
    # An engine that had kept its first weights would be further from the trainer's second.
    assert max(map(float, re.findall(r"logprobs (\S+) apart", outputs[0]))) < 0.03
