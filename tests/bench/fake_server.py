"""Run as `fake_server.py PORT FOLDER`. It logs for each request whether the other such servers are all asleep."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, folder = int(sys.argv[1]), Path(sys.argv[2])


def is_awake(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] not in "TZ"


class Handler(BaseHTTPRequestHandler):
    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": f"model {port}"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        awake = {int(path.name) for path in folder.glob("[0-9]*") if is_awake(path.name)}
        with (folder / "requests").open("a") as log:
            print(json.dumps([request["model"], request.get("tag"), awake == own]), file=log)
        chunk = {"choices": [{"delta": {"content": "x"}}], "usage": {"completion_tokens": 1}}
        self.reply(f"data: {json.dumps(chunk)}\n\n")


# Like Ray's processes, it is in another process group, and outlives its parent.
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
own = {os.getpid(), child.pid}
for pid in own:
    (folder / str(pid)).touch()
HTTPServer(("127.0.0.1", port), Handler).serve_forever()
