"""A model's description, and the cache that spares other processes transformers."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, GenerationConfig

from specdec import Engine
from specdec.checkpoints import disk_cache
from specdec.checkpoints.configs import describe
from specdec.checkpoints.files import model_folder
from specdec.errors import ConfigError
from specdec.protocol import fingerprint
from specdec.text import introspection
from specdec.text.description import describe_model
from tests.checkpoints.formats.writers import save_gguf
from tests.servers import write_config
from tests.tiny_models import byte_tokenizer, edit_json, save_checkpoint
from tests.video.checkpoints import MEDIA_TOKENS

WITHOUT_TORCH = """
import sys
from specdec.cli import main
try:
    main()
except SystemExit as stop:
    assert not stop.code, stop.code
assert not {"torch", "transformers", "ray"} & sys.modules.keys()

from specdec.text.tokenizer import ModelTokenizer
print(ModelTokenizer(sys.stdin.read()).encode_chat([{"role": "user", "content": "Hi"}]))
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "specdec"


@pytest.fixture
def computed(monkeypatch):
    """The models that transformers was asked about."""
    models = []
    introspect = introspection.introspect

    def record(model):
        models.append(model)
        return introspect(model)

    monkeypatch.setattr(introspection, "introspect", record)
    return models


def test_a_second_plan_and_the_tokenizer_import_no_torch(run, verifier, drafter, video_model, tmp_path):
    video = video_model("smolvlm")
    models = [
        {"name": "text", "verifier": {"model": verifier}, "drafter": {"model": drafter}},
        {"name": "video", "verifier": {"model": video}, "drafter": {"model": video}},
        {"name": "blind", "verifier": {"model": video}, "drafter": {"model": drafter}},
    ]
    config = write_config(tmp_path, {"models": models})
    status, first_plan = run("plan", config)
    assert not status

    command = [sys.executable, "-c", WITHOUT_TORCH, "plan", config]
    second = subprocess.run(command, input=verifier, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    expected = byte_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert second.stdout == f"{first_plan}{expected.input_ids}\n"


def test_a_cached_architecture_has_the_same_bits(tmp_path, computed):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 3.0, "original_max_position_embeddings": 64}
    folder = save_checkpoint(tmp_path / "model", "qwen2", rope_parameters=rope)
    assert describe_model(folder) == describe_model(folder)
    assert describe_model(folder).architecture == describe(AutoConfig.from_pretrained(folder))
    assert computed == [folder]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"hidden_size": 64', '"hidden_size": 65'),
    ],
    ids=["cut short", "another shape", "another number"],
)
def test_a_damaged_entry_is_replaced(verifier, cache_folder, computed, damage):
    expected = describe_model(verifier)
    for path in cache_folder.iterdir():
        path.write_text(damage(path.read_text()))
    assert describe_model(verifier) == describe_model(verifier) == expected
    assert len(computed) == 2


def test_an_unwritable_cache_only_costs_time(verifier, cache_folder, computed):
    cache_folder.parent.write_text("a file where the folder should be")
    assert describe_model(verifier) == describe_model(verifier)
    assert len(computed) == 2


@pytest.fixture
def gguf_file(verifier, tmp_path):
    return save_gguf(verifier, tmp_path / "tiny.gguf", lambda _: "F32")[0]


def read_all(model):
    return describe_model(model), {path.name: path.read_bytes() for path in model_folder(model).iterdir()}


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2")),
        lambda path: path.unlink(),
        lambda path: path.with_name("chat_template.jinja").touch(),
    ],
    ids=["emptied", "another number", "deleted", "a stray file"],
)
def test_a_gguf_files_damaged_cache_is_rebuilt(gguf_file, cache_folder, damage):
    expected = read_all(gguf_file)
    for path in [path for path in cache_folder.rglob("*") if path.is_file()]:
        damage(path)
        assert read_all(gguf_file) == expected
    assert model_folder(gguf_file).parent == cache_folder


def test_a_gguf_file_loads_although_its_cache_cannot_be_repaired(gguf_file):
    expected = read_all(gguf_file)
    entry = model_folder(gguf_file) / "config.json"
    entry.unlink()
    entry.mkdir()
    assert read_all(gguf_file) == expected


def test_a_gguf_file_needs_no_cache_folder(gguf_file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert describe_model(gguf_file).tokenizer.end_token_ids == (1,)


@pytest.mark.parametrize("holds_temporary_folder", [False, True])
def test_a_full_disk_only_costs_time(gguf_file, verifier, cache_folder, monkeypatch, holds_temporary_folder):
    disk = tempfile.gettempdir() if holds_temporary_folder else cache_folder
    real_open = Path.open

    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if "w" in mode and (path.is_relative_to(disk) or path.is_relative_to(cache_folder)):
            path.touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    with Engine(gguf_file) as from_file, Engine(verifier) as from_folder:
        replies = [engine.generate("Hi", temperature=0, max_tokens=3) for engine in (from_file, from_folder)]
    assert replies[0].token_ids == replies[1].token_ids
    assert not list(cache_folder.iterdir())


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_an_upgrade_is_not_served_from_the_cache(verifier, computed, monkeypatch, library):
    describe_model(verifier)
    installed = fingerprint.version
    monkeypatch.setattr(disk_cache, "software", fingerprint.software.__wrapped__)
    describe_model(verifier)
    assert len(computed) == 1
    monkeypatch.setattr(fingerprint, "version", lambda name: "99" if name == library else installed(name))
    describe_model(verifier)
    assert len(computed) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: byte_tokenizer(reverse=True).save_pretrained(folder),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
        lambda folder: edit_json(folder / "tokenizer_config.json", {"bos_token": "<|start|>"}),
        lambda folder: edit_json(folder / "generation_config.json", {"eos_token_id": [1, 7]}),
        lambda folder: edit_json(folder / "generation_config.json", {"repetition_penalty": 1.1}),
        lambda folder: edit_json(folder / "generation_config.json", {"do_sample": False}),
        lambda folder: edit_json(folder / "generation_config.json", {"suppress_tokens": [7]}),
    ],
    ids=["tokenizer", "template", "template's variable", "end tokens", "penalty", "greedy", "suppressed tokens"],
)
def test_the_digest_follows_what_shapes_the_prompt_or_the_sampling(copy, change):
    before = describe_model(str(copy)).digest
    change(copy)
    assert describe_model(str(copy)).digest != before


def test_the_digest_leaves_the_architecture_out(copy):
    before = describe_model(str(copy))
    edit_json(copy / "config.json", {"rms_norm_eps": 0.5})
    after = describe_model(str(copy))
    assert after.architecture.norm_eps == 0.5
    assert after.digest == before.digest


def test_a_video_models_digest_follows_its_processor_and_not_its_path(video_model, family, tmp_path, cache_folder):
    original = describe_model(video_model(family)).digest
    folder = shutil.copytree(video_model(family), tmp_path / "elsewhere")
    shutil.rmtree(cache_folder)
    assert describe_model(str(folder)).digest == original

    settings = json.loads((folder / "processor_config.json").read_text())["video_processor"]
    edit_json(folder / "processor_config.json", {"video_processor": settings | {"image_mean": [0.1] * 3}})
    assert describe_model(str(folder)).digest != original


def test_only_a_video_model_has_markers_and_a_tower(video_model, family, verifier):
    text = describe_model(verifier)
    assert (text.markers, text.input_shape, text.num_tower_weights) == ((), None, 0)

    video = describe_model(video_model(family))
    tensors = load_file(f"{video_model(family)}/model.safetensors")
    tower_modules = ("vision", "visual", "connector", "projector", "image_newline")
    sizes = [tensor.numel() for name, tensor in tensors.items() if any(module in name for module in tower_modules)]
    assert video.num_tower_weights == sum(sizes)
    assert set(MEDIA_TOKENS[family]) <= set(video.markers)


@pytest.mark.parametrize(
    ("saved", "defaults"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "min_p": None}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"stop_strings": "END"}, {"stop": ["END"]}),
        ({"max_new_tokens": 9, "cache_implementation": "hybrid", "chat_format": "chatml", "num_beams": 1}, {}),
        (
            GenerationConfig._get_default_generation_params(),
            {"temperature": 0, "top_k": 50, "top_p": 1, "repetition_penalty": 1},
        ),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
    ],
)
def test_generation_defaults(copy, saved, defaults):
    edit_json(copy / "generation_config.json", saved)
    assert describe_model(str(copy)).generation_defaults == defaults


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("forced_bos_token_id", 0),
        ("begin_suppress_tokens", [5]),
        ("bad_words_ids", [[5, 6]]),
        ("sequence_bias", [[[5], 2.0]]),
        ("min_new_tokens", 4),
        ("num_beams", 4),
    ],
)
def test_a_generation_setting_that_we_cannot_follow_is_refused_by_name(copy, key, value):
    edit_json(copy / "generation_config.json", {key: value})
    with pytest.raises(ConfigError, match=key):
        describe_model(str(copy))


def test_no_reply_holds_a_suppressed_token(copy):
    edit_json(copy / "generation_config.json", {"suppress_tokens": [50, 9999], "bad_words_ids": [[51]]})
    with Engine(str(copy)) as engine:
        for temperature in 0, 1:
            bias = {50: 100, 51: 100, 52: 50}
            assert engine.generate("Hi", logit_bias=bias, temperature=temperature, max_tokens=3).token_ids == [52] * 3


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("generation_config.json", '{"temperature": "hot"}', "temperature is 'hot'"),
        ("generation_config.json", "{", r"generation_config\.json cannot be read"),
        ("tokenizer.json", '{"added_tokens": []}', "the tokenizer does not load"),
        ("config.json", "{", r"config\.json"),
        ("config.json", "[]", r"config\.json"),
    ],
)
def test_a_damaged_small_file_is_named(copy, name, text, named):
    (copy / name).write_text(text)
    with pytest.raises(ConfigError, match=named):
        describe_model(str(copy))
