"""A service on loopback that takes Apprise's `json://` messages."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "s3cr3t-t0ken"


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages = []
        self.before_answering = lambda: None
        self.url = f"json://127.0.0.1:{self.server_port}/{TOKEN}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.before_answering()
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def assert_keeps_the_secret(directory, *printed):
    files = [file.read_bytes() for file in directory.rglob("*") if file.is_file()]
    assert not [data for data in (*files, *map(str.encode, printed)) if TOKEN.encode() in data]
