"""How requests, configs and commands name adapters. tests/models/test_adapters.py has what they compute."""

import json
import shutil

import pytest

from specdec import Engine
from specdec.config import ServerConfig
from specdec.errors import ConfigError, InvalidRequestError, UnknownModelError
from tests.checkpoints.test_lora import save_adapter
from tests.replies import content
from tests.servers import write_config
from tests.tiny_models import save_checkpoint

FIELDS = {"prompt_token_ids": list(range(10, 60)), "max_tokens": 8, "logprobs": True, "seed": 1}


@pytest.fixture(scope="module")
def adapters(verifier, tmp_path_factory):
    modules = {"a": ["q_proj", "down_proj"], "b-2": ["v_proj", "up_proj"]}
    return {
        name: save_adapter(verifier, tmp_path_factory.mktemp("lora"), target_modules=each)
        for name, each in modules.items()
    }


def test_each_adapter_has_its_own_replies_fingerprint_and_cached_prefixes(verifier, engine, adapters):
    with Engine(verifier, name="tiny", device="cpu", adapters=adapters, tensor_parallel=2) as served:
        replies = [served.generate(model=name, **FIELDS) for name in ("tiny", *adapters)]
        assert [(reply.model, reply.specdec.cached_tokens) for reply in replies] == [("tiny", 0), ("a", 0), ("b-2", 0)]
        assert (
            len({reply.system_fingerprint for reply in replies}) == len({r.logprobs[0].logprob for r in replies}) == 3
        )
        assert (content(replies[0]), served.model_digest) == (content(engine.generate(**FIELDS)), engine.model_digest)

        assert served.load_adapter("c", adapters["a"]) == replies[1].system_fingerprint
        served.unload_adapter("a")
        again = served.generate(model="c", **FIELDS)
        assert (again.logprobs, again.specdec.cached_tokens) == (replies[1].logprobs, 48)
        for call in lambda: served.generate(model="a", **FIELDS), lambda: served.unload_adapter("tiny"):
            with pytest.raises(UnknownModelError):
                call()
        for name in "tiny", "", "two\nlines":
            with pytest.raises(InvalidRequestError, match="lora_name"):
                served.load_adapter(name, adapters["a"])


def test_an_adapter_that_cannot_be_served_is_refused_at_the_start_and_later(verifier, engine, adapters, tmp_path):
    wider = save_checkpoint(tmp_path / "wider", intermediate_size=128)
    alien = save_adapter(wider, tmp_path / "alien", target_modules=["up_proj"])
    for path, problem in (alien, "made for another model"), (verifier, "adapter_config.json"):
        with pytest.raises(ConfigError, match=problem):
            Engine(verifier, adapters={"a": path})
        with pytest.raises(ConfigError, match=problem):
            engine.load_adapter("a", path)
    models = [{"name": name, "verifier": {"model": verifier}, "adapters": {"a": adapters["a"]}} for name in "xy"]
    with pytest.raises(ConfigError, match="'a' is used twice"):
        ServerConfig.parse({"models": models})


def test_the_commands_take_an_adapters_name(run, verifier, adapters, tmp_path):
    own = shutil.copytree(adapters["a"], tmp_path / "a")
    model = {"name": "tiny", "verifier": {"model": verifier}, "adapters": adapters | {"a": str(own)}}
    config = write_config(tmp_path, {"models": [model]})
    assert f"adapter b-2: {adapters['b-2']}, 0.0 MiB" in run("plan", config)[1]
    with Engine.from_config(config, "a") as engine:
        texts = {name: engine.generate("Hi", model=name, max_tokens=8, seed=1).text for name in ("tiny", *adapters)}
    assert len(set(texts.values())) == 3
    options = "--max-tokens", 8, "--seed", 1
    assert run("generate", "Hi", "--config", config, "--model", "a", *options)[1].startswith(texts["a"])

    lines = [{"messages": [{"role": "user", "content": "Hi"}], "model": name} for name in (None, "b-2")]
    (questions := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = "generate", "--input", questions, "--output", (answers := tmp_path / "answers.jsonl"), *options

    def answered():
        return [json.loads(line)["text"] for line in answers.read_text().split("\n")[:-1]]

    assert run(*job, "--model", verifier, "--drafter", "none", "--set", f"adapters.b-2={adapters['b-2']}")[0] == 0
    assert answered() == [texts["tiny"], texts["b-2"]]
    job += "--config", config, "--model", "a"
    assert run(*job)[0] == run(*job, "--resume")[0] == 0
    assert answered() == [texts["a"], texts["b-2"]]
    shutil.copytree(adapters["b-2"], own, dirs_exist_ok=True)
    assert "line 1 was answered by another model of the name 'a'" in run(*job, "--resume")[0]
