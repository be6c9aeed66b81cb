import httpx
import openai
import pytest

from specdec import Client
from tests.deployments.serving.bystander import Bystander
from tests.servers import KEY, MAX_BUFFERED_BYTES, MAX_REQUEST_BYTES, serve_run
from tests.video.checkpoints import save_video_checkpoint

ONE_CORE = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="session")
def watcher(tmp_path_factory):
    """A video model, served by two ranks."""
    return {
        "model": save_video_checkpoint(tmp_path_factory.mktemp("watcher"), "smolvlm"),
        "tensor_parallel": 2,
        "device": "cpu",
    }


@pytest.fixture(scope="package")
def server(tmp_path_factory, verifier, roomy, drafter, watcher):
    folder = tmp_path_factory.mktemp("server")
    models = [
        {"name": "tiny", "verifier": {"model": verifier, **ONE_CORE}, "drafter": {"model": drafter, **ONE_CORE}},
        {
            "name": "single",
            "verifier": {"model": roomy, **ONE_CORE},
            "drafter": {"model": drafter, "placement": "colocated"},
            "max_sequences": 1,
        },
        {"name": "video", "verifier": watcher, "drafter": {"model": "self"}},
    ]
    limits = {
        "max_request_bytes": MAX_REQUEST_BYTES,
        "max_buffered_bytes": MAX_BUFFERED_BYTES,
        "max_upload_pause_seconds": 8,
        "max_queued_requests": 16,
    }
    with serve_run(folder, {"models": models, "limits": limits}, KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, api_key=KEY, timeout=120) as client:
        yield client


@pytest.fixture(scope="package")
def plain_tokens():
    """As much of the bystanders' reply as plain decoding has confirmed."""
    return []


@pytest.fixture
def start_bystander(client, plain_tokens):
    return lambda: Bystander(client, plain_tokens)


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


@pytest.fixture
def official(server):
    """OpenAI's own client."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client
