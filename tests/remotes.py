"""Servers on loopback, and a way to take everything from a location."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import PROTOCOL_TLS_SERVER, SSLContext

import pytest

from viking_ray.ingest import guard
from viking_ray.ingest.locations import open_location
from viking_ray.requests import Add

TOKEN = "s3cr3t/t0ken"
QUOTED = "s3cr3t%2Ft0ken"


def take(location, guarded=False, **fields):
    with open_location(str(location), Add.parse(fields), guarded) as source, ThreadPoolExecutor(4) as pool:
        contents = pool.map(lambda item: item.read(), source.items)
        return source, {item.path: content for item, content in zip(source.items, contents, strict=True)}


def refused(kind, message, location, guarded=False, **fields):
    with pytest.raises(kind, match=message) as caught:
        take(location, guarded, **fields)
    error = caught.value
    assert "s3cr3t" not in repr(error.to_wire()) and error.__context__ is None and error.__cause__ is None


def reasons(source):
    return {left.path: left.reason for left in source.skipped}


@contextmanager
def serving(answer, certificate=None):
    """`answer` takes the handler, and returns a status, headers, and a body or its chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            length = {"Content-Length": len(body)} if isinstance(body, bytes) else {}
            for header in (length | headers).items():
                self.send_header(*header)
            self.end_headers()
            with suppress(OSError):
                self.wfile.writelines([body] if isinstance(body, bytes) else body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        if certificate:
            context = SSLContext(PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def certificate_for(name, folder, monkeypatch):
    file = folder / "certificate.pem"
    command = f"openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"
    options = ["-addext", f"subjectAltName=DNS:{name}", "-keyout", "-"]
    file.write_bytes(subprocess.check_output([*command.split(), *options], stderr=subprocess.DEVNULL))
    for variable in ("SSL_CERT_FILE", "GIT_SSL_CAINFO"):
        monkeypatch.setenv(variable, str(file))
    return file


def pretend_public(monkeypatch):
    """The guard finds every name at loopback, and takes those that start with "public" for public."""
    asked = []
    monkeypatch.setattr(guard, "resolve", lambda host: asked.append(host) or ["127.0.0.1"])
    monkeypatch.setattr(guard, "is_public", lambda address: asked[-1].startswith("public"))
    return asked
