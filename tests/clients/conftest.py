import os
from typing import NamedTuple

import pytest
from conftest import Server
from gateway import ROOT_KEY
from remotes import serving

from viking_ray import SyncOpenViking

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


class Connection(NamedTuple):
    url: str
    api_key: str | None


@pytest.fixture(scope="session", params=["dev", "keyed"])
def connection(request, tmp_path_factory):
    keyed = request.param == "keyed"
    env = os.environ | {"VIKING_RAY_ALLOW_PRIVATE_NETWORKS": "true"}  # The repositories and pages are on loopback.
    with Server(tmp_path_factory.mktemp("server"), *["--root-key", ROOT_KEY] * keyed, env=env) as server:
        with SyncOpenViking(url=server.url, api_key=ROOT_KEY) as root:
            key = root.admin_create_account("acme", "alice").user_key if keyed else None
        yield Connection(server.url, key)


@pytest.fixture(autouse=True)
def offline(connection, monkeypatch, tmp_path):
    """A client has a home of its own, and reaches nothing beyond loopback."""
    with serving(lambda request: (403, {}, b"")) as proxy:
        for name, value in {"http": f"http://{proxy.host}", "https": f"http://{proxy.host}", "no": "127.0.0.1"}.items():
            monkeypatch.setenv(f"{name}_proxy", value)
            monkeypatch.setenv(f"{name}_proxy".upper(), value)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        yield
