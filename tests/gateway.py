"""A gateway with keys on a real port, with its hosts in this process. Two on one store share nothing else."""

import socket
import threading
from contextlib import ExitStack

import httpx
import uvicorn
from conftest import eventually
from viking_ray.serve.app import create_app

from viking_ray import SyncOpenViking
from viking_ray.assembly import embedded
from viking_ray.config import parse_config

ROOT_KEY = "a-root-key-for-the-tests"


class Gateway(ExitStack):
    def __init__(self, data, **settings):
        super().__init__()
        quick = {"embedding": {"provider": "static"}, "upkeep": {"interval_seconds": 1}}
        self.data, config = data, parse_config({"data": str(data), "root_key": ROOT_KEY, **quick, **settings}, "")
        self.engine = self.enter_context(embedded(config))
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(create_app(self.engine, config), lifespan="off", log_config=None))
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        eventually(lambda: server.started)
        self.http = self.enter_context(httpx.Client(base_url=self.url + "/api/v1/", trust_env=False, timeout=120))
        self.root = self.client(ROOT_KEY)

    def client(self, key, **options):
        client = self.enter_context(SyncOpenViking(url=self.url, api_key=key, **options))
        client.key = key
        return client

    def account(self, name, *users):
        """A client for each user. The first is the admin."""
        admin = self.client(self.root.admin_create_account(name, users[0]).user_key)
        return [admin, *(self.client(admin.admin_register_user(name, user).user_key) for user in users[1:])]
