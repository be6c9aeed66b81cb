"""Images and clips in the forms that clients send. URLs lead only to servers of this test's own, on loopback."""

import base64
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from specdec import Engine
from specdec.api.anthropic import MessagesExchange
from specdec.api.protobuf import decode_request, encode_request
from specdec.api.request import make_request
from specdec.api.responses import ResponsesExchange
from specdec.config import ServerConfig
from specdec.errors import ConfigError, InvalidRequestError
from tests.replies import content
from tests.video.clips import make_clip, make_image
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("decoding_in_process")

FRAMES = [make_image(seed=seed) for seed in range(3)]
FILES = {"/clip": make_clip(4)} | {f"/{index}": frame for index, frame in enumerate(FRAMES)}
MAX_BYTES = 1 << 20


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Cookie"]))
        path, _, target = self.path.partition("?")
        with suppress(ConnectionError):
            if path in ("/to", "/loop"):
                self.reply(302, {"Location": unquote(target) or path, "Set-Cookie": "tenant=one"})
            elif path == "/slow":
                self.reply(200, {}, FRAMES[0][:10])
                self.server.may_go_on.wait(60)
                self.wfile.write(FRAMES[0][10:])
            elif path == "/endless":
                self.reply(200)
                while True:
                    self.wfile.write(bytes(1 << 16))
            elif path in ("/huge", "/cut"):
                self.reply(200, {"Content-Length": 1 << 40 if path == "/huge" else 99}, b"short")
            elif path == "/gzip":
                self.reply(200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(9 * MAX_BYTES)))
            else:
                self.reply(200 if path in FILES else 404, {}, FILES.get(path, b""))

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def running_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.may_go_on = [], threading.Event()
        server.name = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_go_on.set()
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    """One that is listed, and one that is not."""
    with running_host() as listed, running_host() as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="module")
def engine(video_model, hosts):
    limits = {"max_request_bytes": MAX_BYTES}
    with Engine(video_model("qwen2_5_vl"), media_hosts=[hosts[0].name], limits=limits) as engine:
        yield engine


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def ask(engine, *parts):
    return engine.generate(chat(*parts), max_tokens=3, seed=0, logprobs=True)


def image(source, **options):
    return {"type": "image_url", "image_url": {"url": source, **options}}


def test_each_way_to_send_frames_gives_one_reply(engine, hosts):
    digits = [base64.b64encode(frame).decode() for frame in FRAMES]
    expected = ask(engine, {"type": "video", "video": FRAMES, "fps": 4})
    assert expected.specdec.video.timestamps == [0, 0.25, 0.5]
    for part in (
        {"type": "video", "video": [f"data:image/png;base64,{each}" for each in digits], "fps": 4},
        {"type": "video", "video": [f"{hosts[0].url}/0", FRAMES[1], f"{hosts[0].url}/2"], "fps": 4},
        {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{','.join(digits)}", "fps": 4}},
    ):
        assert content(ask(engine, part)) == content(expected)
    assert ask(engine, {"type": "video", "video": FRAMES}).specdec.video.timestamps == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "video", "video": []}, "from 1 to"),
        ({"type": "video", "video": [FRAMES[0], "frame.png"]}, "frame 1: send the file itself"),
        ({"type": "video", "video": [FRAMES[0], b"junk"]}, "frame 1: the data is in none of the formats"),
        ({"type": "video", "video": FRAMES, "fps": 1e-5}, "lasts more than"),
        ({"type": "image", "image": FRAMES}, "send the file itself"),
        (image(FRAMES[0], detail="tiny"), "detail"),
        (image(FRAMES[0], max_pixels=0), "max_pixels"),
    ],
)
def test_a_bad_part_is_named(engine, part, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ask(engine, part)


def test_sizes_reach_the_model_and_are_cached_apart(engine):
    options = {"detail": "low"}, {"max_pixels": 80 * 80}, {"detail": "high"}, {}
    low, bounded, high, usual = (
        ask(engine, image(make_image(width=160, height=160), **each)).usage.prompt_tokens for each in options
    )
    assert (high, usual - bounded, usual - low) == (usual, 100 - 25, 100 - 4)


def test_every_protocol_carries_them():
    url = "http://127.0.0.1/a.png"
    parts = [image(url, detail="low"), {"type": "video", "video": [url, b"a"], "fps": 3, "max_pixels": 9}]
    request = make_request(chat(*parts, {"type": "video", "video": url, "end": 2}), {"video": {"max_pixels": 5}})
    decoded = decode_request(encode_request(request).SerializeToString())
    assert (decoded.media, decoded.video) == (request.media, request.video)

    block = {"type": "image", "source": {"type": "url", "url": url}}
    [anthropic] = MessagesExchange({"max_tokens": 1, "messages": chat(block)}, 1).take_requests()
    assert anthropic.media[0].data == url
    block = {"type": "input_image", "image_url": url, "detail": "low", "file_id": None}
    [responses] = ResponsesExchange({"input": chat(block)}, 1).take_requests()
    assert responses.media == request.media[:1]


def test_a_url_gives_the_reply_of_its_file(engine, hosts):
    listed, _ = hosts
    assert content(ask(engine, image(f"{listed.url}/to?/1"))) == content(ask(engine, image(FRAMES[1])))
    fetched, sent = (ask(engine, {"type": "video", "video": each}) for each in (f"{listed.url}/clip", FILES["/clip"]))
    assert content(fetched) == content(sent)
    assert not any(cookie for _, cookie in listed.seen)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{other}/0", "names '127.0.0.1:.*not among the server's media_hosts"),
        ("http://{name}@{other_name}/0", "not among"),
        ("{own}/to?{other}/0", "redirects to '127.0.0.1:.*not among"),
        ("{own}/to?/to?//{other_name}/0", "redirects to"),
        ("{own}/to?ftp://{name}/0", "not http"),
        ("{own}/loop", "redirects more than 5 times"),
        ("{own}/gone", "status 404"),
        ("{own}/endless", "max_request_bytes"),
        ("{own}/huge", "max_request_bytes"),
        ("{own}/cut", "failed: .*complete message body"),
        ("{own}/gzip", "none of the formats"),
        ("https://{name}/0", "failed: .*SSL"),
        ("{own}x/0", "not valid"),
    ],
)
def test_a_fetch_that_fails_says_why_and_keeps_nothing(engine, hosts, url, cause):
    listed, unlisted = hosts
    url = url.format(own=listed.url, name=listed.name, other=unlisted.url, other_name=unlisted.name)
    with pytest.raises(InvalidRequestError, match=cause):
        ask(engine, image(url))
    assert not unlisted.seen
    assert engine._service.budget.num_bytes == 0


def test_a_slow_host_stalls_nobody(engine, hosts, monkeypatch):
    listed, _ = hosts
    slow = image(f"{listed.url}/slow")
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(ask, engine, slow) for _ in range(4)]  # more than there are decoders
        eventually(lambda: listed.seen.count(("/slow", None)) == 4)
        expected = ask(engine, image(f"{listed.url}/0"))
        service = engine._service
        monkeypatch.setattr(service, "limits", service.limits.model_copy(update={"max_fetch_seconds": 0.1}))
        with pytest.raises(InvalidRequestError, match=r"max_fetch_seconds \(0.1\)"):
            ask(engine, slow)
        assert not any(each.done() for each in waiting)
        listed.may_go_on.set()
        assert [content(each.result()) for each in waiting] == 4 * [content(expected)]


@pytest.mark.parametrize("host", ["https://example.com", "*.example.com", "example.com/images", ""])
def test_a_host_is_a_bare_name(host):
    with pytest.raises(ConfigError, match=r"media_hosts\.0: expected HOST or HOST:PORT"):
        ServerConfig.parse({"models": [{"name": "m", "verifier": {"model": "m"}}], "media_hosts": [host]})
