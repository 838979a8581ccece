"""A real MinIO, behind a proxy that counts requests and can fail them.

In tests/, `python -m cluster.storage [COMMAND...]` runs it for as long as the command does, or until Ctrl-C. The
store is s3://bucket, and `GET $AWS_ENDPOINT_URL/_counts` gives the requests so far, by method.
"""

import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import minio_server
from minio_server import KEY, SECRET

ERRORS = {500: "InternalError", 503: "SlowDown"}


@dataclass
class Trouble:
    """What happens to a share of the requests.

    error: a 5xx. delay: a wait. dropped: the connection closes. lost reply: it closes once the request is carried out.
    late: it closes, and the request is carried out a while later. swallowed: a 200 for nothing, which no store may do.
    """

    kind: str
    share: float
    methods: tuple[str, ...]
    random: random.Random
    hits: int = 0


class Storage(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, minio_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.minio_port, self.counts, self._troubles, self._lock = minio_port, Counter(), [], threading.Lock()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @contextmanager
    def failing(self, kind, share=1.0, methods=("GET", "HEAD", "PUT", "POST", "DELETE"), seed=0):
        self._troubles.append(trouble := Trouble(kind, share, methods, random.Random(seed)))
        try:
            yield trouble
        finally:
            with self._lock:
                self._troubles.remove(trouble)

    def fate(self, method):
        """Count a request. Returns its trouble, if any, and a number from 0 to 1 that says how bad."""
        with self._lock:
            self.counts[method] += 1
            for trouble in self._troubles:
                if method in trouble.methods and trouble.random.random() < trouble.share:
                    trouble.hits += 1
                    return trouble.kind, trouble.random.random()
        return None, 0


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        self._minio = http.client.HTTPConnection("127.0.0.1", self.server.minio_port)
        with closing(self._minio), suppress(OSError, http.client.HTTPException):  # Clients are killed at any moment.
            super().handle()

    def do_GET(self):
        if self.path == "/_counts":
            return self._reply(200, json.dumps(self.server.counts).encode())
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        trouble, severity = self.server.fate(self.command)
        if trouble == "error":
            status = 500 if severity < 0.5 else 503
            return self._reply(status, f"<Error><Code>{ERRORS[status]}</Code><Message>No.</Message></Error>".encode())
        if trouble == "swallowed":
            return self._reply(200, b"")
        if trouble in ("dropped", "late"):
            self.connection.shutdown(socket.SHUT_RDWR)
        if trouble in ("delay", "late"):
            time.sleep(3 * severity)
        if trouble != "dropped":
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            self._minio.request(self.command, self.path, body, headers)  # With the client's Host, which it signed.
            reply = self._minio.getresponse()
            content = reply.read()
        if trouble in ("dropped", "late", "lost reply"):
            raise ConnectionAbortedError
        self._reply(reply.status, content, reply.getheaders())

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _reply(self, status, content, headers=()):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)


@contextmanager
def minio(folder):
    """Yields the proxy. Its `env` is all that a client needs."""
    Path(folder, "minio", "bucket").mkdir(parents=True, exist_ok=True)
    with minio_server.minio(Path(folder)) as env, Storage(urlsplit(env["AWS_ENDPOINT_URL"]).port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, minio(scratch) as storage, suppress(KeyboardInterrupt):
        try:
            if sys.argv[1:]:
                sys.exit(subprocess.call(sys.argv[1:], env=os.environ | storage.env))
            print("export", *(f"{name}={value}" for name, value in storage.env.items()), flush=True)
            threading.Event().wait()
        finally:
            print("S3 requests:", dict(storage.counts), file=sys.stderr)
