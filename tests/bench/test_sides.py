import json
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from specdec.bench.sides import open_sides
from specdec.errors import SpecdecError

TEXT = [{"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"content": "a: "}, {"content": "b"})]


def measure(chunks):
    """Of a server that streams these."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            events = [": keep-alive", *(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]"]
            self.wfile.write("\n\n".join(events).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as resources:
        Thread(target=server.handle_request, daemon=True).start()
        [side] = open_sides([f"http://127.0.0.1:{server.server_port}?model=m"], [], None, resources)
        return side.measure("Hi", {})


def test_another_servers_stream_is_measured():
    measurement = measure([*TEXT, {"choices": [], "usage": {"completion_tokens": 3}}])
    assert (measurement.text, measurement.num_tokens, measurement.statistics) == ("a: b", 3, {})


@pytest.mark.parametrize(
    ("chunks", "message"), [(TEXT, "did not report its usage"), ([*TEXT, {"error": "full"}], "in mid-stream: full")]
)
def test_a_stream_that_cannot_be_counted_is_refused(chunks, message):
    with pytest.raises(SpecdecError, match=message):
        measure(chunks)
