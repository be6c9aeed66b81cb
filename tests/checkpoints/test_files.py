"""Which files of a folder or a hub repository are read."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.checkpoints.tensors import Checkpoint
from specdec.errors import ConfigError
from tests.tiny_models import edit_json

INDEX = "model.safetensors.index.json"
COMMIT = "c0ffee00" * 5
FETCH = """
from specdec.checkpoints.files import weight_files
print(*(path.name for path in weight_files("owner/tiny")))
"""


def save_shards(model, folder, size):
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder, max_shard_size=size)
    return folder


def shards(folder, index=INDEX):
    return sorted(set(json.loads((folder / index).read_text())["weight_map"].values()))


def point_index(folder, old_name, new_name):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(old_name, new_name))


@pytest.fixture
def folder(verifier, drafter, tmp_path):
    """The verifier in two shards, beside more shards of other weights from an earlier save."""
    current = save_shards(verifier, tmp_path / "current", "250KB")
    for path in save_shards(drafter, tmp_path / "stale", "80KB").glob("*.safetensors"):
        assert not (current / path.name).exists()
        shutil.copy(path, current)
    return current


def arrange(layout, folder, other_model):
    if layout == "other names":
        for number, name in enumerate(shards(folder)):
            new_name = f"parts/weights[{number}].safetensors"
            (folder / "parts").mkdir(exist_ok=True)
            (folder / name).rename(folder / new_name)
            point_index(folder, name, new_name)
    elif layout == "a single file too":
        shutil.copy(f"{other_model}/model.safetensors", folder)
    elif layout == "a file that the config names":
        shutil.copy(f"{other_model}/model.safetensors", folder / "tuned.safetensors")
        edit_json(folder / "config.json", {"transformers_weights": "tuned.safetensors"})
    elif layout == "an index that the config names":
        shutil.copy(f"{other_model}/model.safetensors", folder)
        (folder / INDEX).rename(folder / "tuned.safetensors.index.json")
        edit_json(folder / "config.json", {"transformers_weights": "tuned.safetensors.index.json"})


LAYOUTS = [
    "stale shards",
    "other names",
    "a single file too",
    "a file that the config names",
    "an index that the config names",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_those_that_transformers_loads(folder, drafter, layout):
    arrange(layout, folder, drafter)
    expected = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    checkpoint = Checkpoint(str(folder))
    assert checkpoint.names() == expected.keys()
    assert all(torch.equal(checkpoint.read(name, *tensor.shape), tensor) for name, tensor in expected.items())


def test_stale_shards_stay_out_of_the_digest(folder, verifier, tmp_path):
    clean = save_shards(verifier, tmp_path / "clean", "250KB")
    assert Checkpoint(str(folder)).digest() == Checkpoint(str(clean)).digest()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gone.safetensors", "is missing"),
        ("../stale/{}", "outside the model's folder"),
        ("{tmp}/stale/{}", "outside the model's folder"),
        ("pytorch_model.bin", "not a safetensors file"),
    ],
)
def test_a_bad_shard_is_named(folder, tmp_path, name, problem):
    name = name.format(shards(tmp_path / "stale")[0], tmp=tmp_path)
    point_index(folder, shards(folder)[0], name)
    with pytest.raises(ConfigError, match=problem) as caught:
        Checkpoint(str(folder))
    assert name in str(caught.value)


def test_shards_without_a_sound_index_are_refused(folder):
    (folder / INDEX).write_text("{}")
    with pytest.raises(ConfigError, match="has no weight_map"):
        Checkpoint(str(folder))
    (folder / INDEX).unlink()
    with pytest.raises(ConfigError, match=f"no {INDEX}"):
        Checkpoint(str(folder))


class HubHandler(BaseHTTPRequestHandler):
    """Serves one folder as the repository owner/tiny. Like the hub, it lists a gated one's files to anybody."""

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        files = {str(file.relative_to(hub.folder)): file for file in hub.folder.rglob("*") if file.is_file()}
        kind, revision, name = re.search(r"/(revision|tree|resolve)/([^/]+)/?(.*)|$", path).groups()
        commit = hub.branches.get(revision or "main", revision)
        if hub.access == "private":
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.branches.values():
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            entries = [
                {"type": "file", "path": name, "size": f.stat().st_size, "oid": etag(f)} for name, f in files.items()
            ]
            self.reply(200, {}, json.dumps(entries).encode())
        elif kind != "resolve":
            self.reply(200, {}, json.dumps({"id": "owner/tiny", "sha": hub.misnamed_commit or commit}).encode())
        elif hub.access == "gated" and self.headers["Authorization"] != "Bearer granted":
            self.reply(403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            hub.requested.add(name)
            self.reply(200, {"X-Repo-Commit": commit, "ETag": etag(files[name])}, files[name].read_bytes())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def etag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@pytest.fixture
def hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.folder = folder
        server.branches = {"main": COMMIT}
        server.access = "public"
        server.misnamed_commit = None
        server.requested = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(hub, script=FETCH, **variables):
    """In a process of its own, since huggingface_hub reads its environment on import."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    mock = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder.parent / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    return subprocess.run(
        [sys.executable, "-c", script], env=inherited | mock | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_weights_that_count_are_downloaded(hub, folder, drafter, layout):
    arrange(layout, folder, drafter)
    if layout == "a single file too":
        expected = ["model.safetensors"]
    elif layout == "a file that the config names":
        expected = ["tuned.safetensors"]
    else:
        expected = shards(folder, next(folder.glob("*.index.json")).name)

    online = fetch(hub)
    assert (online.stdout.split(), online.stderr) == ([os.path.basename(name) for name in expected], "")
    assert sorted(name for name in hub.requested if name.endswith(".safetensors")) == expected
    assert fetch(hub, HF_HUB_OFFLINE="1").stdout == online.stdout


def test_offline_only_the_files_that_count_must_be_there(hub, folder):
    (folder / "trainer_state.json").write_text("{}")
    online = fetch(hub).stdout
    next((folder.parent / "hub").rglob("snapshots/*/trainer_state.json")).unlink()
    assert fetch(hub, HF_HUB_OFFLINE="1").stdout == online != ""
    next((folder.parent / "hub").rglob("snapshots/*/generation_config.json")).unlink()
    assert "missing (generation_config.json)" in fetch(hub, HF_HUB_OFFLINE="1").stderr


def test_a_mirror_may_name_a_commit_that_it_cannot_list(hub, folder):
    hub.misnamed_commit = "dead" * 10
    assert fetch(hub).stdout.split() == fetch(hub, HF_HUB_OFFLINE="1").stdout.split() == shards(folder)


def test_an_adapter_needs_no_config(hub, folder):
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_text("weights")
    script = "from specdec.checkpoints.files import adapter_weights; print(adapter_weights('owner/tiny').read_text())"
    assert fetch(hub, script).stdout == fetch(hub, script, HF_HUB_OFFLINE="1").stdout == "weights\n"


def test_a_shard_that_the_repository_lacks_is_named(hub, folder):
    name = shards(folder)[-1]
    (folder / name).unlink()
    assert f"ConfigError: owner/tiny: the weights file {name} is missing" in fetch(hub).stderr


def test_a_gated_repository_says_so_and_what_to_do(hub, folder):
    hub.access = "gated"
    advice = "request access at https://huggingface.co/owner/tiny, then set HF_TOKEN"
    assert f"ConfigError: owner/tiny is gated, and no token is set: {advice}" in fetch(hub).stderr
    assert f"is gated, and the token in use has no access to it: {advice}" in fetch(hub, HF_TOKEN="other").stderr
    assert fetch(hub, HF_TOKEN="granted").stdout.split() == shards(folder)


def test_a_gguf_file_is_picked_by_its_quant(hub, folder):
    def files_of(quant, **variables):
        script = FETCH.replace("weight_files", "gguf_files").replace("owner/tiny", f"owner/tiny:{quant}")
        result = fetch(hub, script, **variables)
        return result.stdout.split() or result.stderr

    parts = ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]
    for name in (
        "tiny.f16.gguf",
        "tiny-BF16.gguf",
        "mmproj-tiny-F16.gguf",
        "tiny-UD-Q2_K_XL.gguf",
        ".gitattributes",
        *parts,
    ):
        (folder / name).write_text(name)
    assert files_of("F16") == files_of("F16", HF_HUB_OFFLINE="1") == ["tiny.f16.gguf"]
    assert hub.requested == {"tiny.f16.gguf", ".gitattributes"}
    next((folder.parent / "hub").rglob(".gitattributes")).unlink()  # which llama.cpp does not download
    assert files_of("F16", HF_HUB_OFFLINE="1") == ["tiny.f16.gguf"]
    assert "the GGUF type 'Q2_K' is not supported" in files_of("ud-q2_k_xl")
    assert "tiny-UD-Q2_K_XL.gguf" not in hub.requested
    assert files_of("q8_0") == parts
    assert "owner/tiny has no GGUF file whose name ends in Q4_K_M" in files_of("Q4_K_M")


def test_a_private_repository_asks_for_a_token(hub):
    hub.access = "private"
    assert "no such repository; if it is private, set HF_TOKEN" in fetch(hub).stderr


PIN = """
from specdec.config import ServerConfig
from specdec.plan.revisions import pin_revisions
config = ServerConfig.parse({"models": [{"name": "tiny", "verifier": %r}]})
print(pin_revisions(config).models[0].verifier.checkpoint)
"""


def test_a_replacement_loads_the_commit_that_was_deployed(hub):
    pinned = fetch(hub, PIN % {"model": "owner/tiny"}).stdout.strip()
    assert pinned == f"owner/tiny@{COMMIT}"
    hub.branches = {"main": "beef" * 10, "v1": COMMIT}
    script = FETCH.replace("path.name", "path.parent.name")
    assert set(fetch(hub, script.replace("owner/tiny", pinned)).stdout.split()) == {COMMIT}
    assert set(fetch(hub, script).stdout.split()) == {"beef" * 10}


def test_a_revision_is_a_branch_tag_or_commit(hub, folder):
    hub.branches = {"main": "beef" * 10, "v1": COMMIT}
    (folder / "tiny-Q8_0.gguf").write_text("weights")
    for model in "owner/tiny", "owner/tiny:Q8_0":
        assert fetch(hub, PIN % {"model": model, "revision": "v1"}).stdout.strip() == f"{model}@{COMMIT}"
    assert "owner/tiny has no revision 'v2'" in fetch(hub, PIN % {"model": "owner/tiny@v2"}).stderr
    with pytest.raises(ConfigError, match="leave out `revision`"):
        Engine({"model": str(folder), "revision": "v1"})
