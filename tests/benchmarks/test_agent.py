import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from benchmarks import agent

USAGE = {"prompt_tokens": 10, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}


def test_each_request_is_sent_once_and_counted(capsys):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": "m"}]})

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.answer({"usage": USAGE, "choices": [{"message": {"tool_calls": [{}]}}]})

        def answer(self, reply):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        agent.main(f"http://127.0.0.1:{server.server_port}?speculation=off", conversations=6)
        server.shutdown()

    totals = json.loads(capsys.readouterr().out)
    counts = [totals[key] for key in ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "tool_calls")]
    assert counts == [24, 240, 96, 72, 24]
    assert len({json.dumps(body["messages"]) for body in bodies}) == 24
    assert {(body["model"], body["speculation"]) for body in bodies} == {("m", "off")}
    assert len({body["prompt_cache_key"] for body in bodies}) == 1
