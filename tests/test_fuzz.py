"""Schemathesis over our OpenAPI: no request, well-formed or not, gets a 5xx.

Chance alone would never name an entry that exists, so most fields that name something are given such a name.
FUZZ_EXAMPLES and FUZZ_SEED make a longer or another run.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from unittest import SkipTest

import requests
import schemathesis
from gateway import ROOT_KEY, Gateway
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from hypothesis.internal.conjecture import providers
from schemathesis import GenerationMode
from viking_ray.serve.openapi import describe_api

from viking_ray.errors import PermissionDenied, VikingError
from viking_ray.ingest import guard
from viking_ray.routes import ROUTES, UPLOAD

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 12)), int(os.environ.get("FUZZ_SEED", 1))
TOP = "viking://resources/sea"
FILES, FOLDERS = [f"{TOP}/a.md", f"{TOP}/deep/b.py"], [TOP, f"{TOP}/deep"]
OTHERS = ["viking://", "viking://~/memories", "viking://user/other", f"{TOP}/.abstract.md", f"{TOP}/new"]
PLAIN = {
    **dict.fromkeys(("parent", "target", "ref", "temp_path", "expected_sha256"), ""),
    **dict.fromkeys(("since", "until", "image_url", "exclude_uri"), ""),
    "target_uri": [TOP],
    "root_uri": TOP,
    "to_uris": FOLDERS,
    "pattern": "a*",
    "query": "heron",
    "filter": {"op": "range", "field": "size", "gt": 1},
    "operations": [{"uri": FILES[0], "content": "heron"}],
    "account_id": "team",
    "user_id": "other",
    "category": "mail",
    "target_key": "work",
    "version": 1,
    "component": "queue",
    "session_id": "chat",
    "archive_id": "archive_001",
    "peer_id": "kim",
}


def is_as_stated(case, reply):
    """The only 5xx that a caller can ask for: a feature that is stated as unbuilt, or a timeout of their own."""
    body = case.body if isinstance(case.body, dict) else {}
    if reply.status_code == 501:
        return "preserve_structure=false" in reply.text
    return reply.status_code == 504 and float(body.get("timeout", "inf")) < 60


class Scene:
    """What the requests can name. They may destroy it, so it is mended for each operation."""

    def __init__(self, gateway, source):
        self.gateway, self.source, [self.admin] = gateway, source, gateway.account("team", "admin")
        self.user = gateway.client(self.admin.admin_register_user("team", "user").user_key)
        self.keys = {"user": self.user.key, "admin": self.admin.key, "root": ROOT_KEY}

    def names(self, operation):
        with suppress(VikingError):
            self.admin.admin_register_user("team", "other")
        self.user.rm(TOP, recursive=True)
        task = self.user.add_resource(self.source.as_uri(), to=TOP, watch_interval=60).task_id
        self.user.privacy_set("mail", "work", {"token": "a"})
        names = PLAIN | {"task_id": task, "from_uri": FILES[0], "to_uri": f"{TOP}/new", "to": f"{TOP}/added"}
        names["uri"] = FILES[0] if operation in ("read", "download", "write", "rm") else TOP
        if "session" in operation and operation != "create_session":
            self.user.add_message("chat", "user", "I prefer herons.")
            self.user.commit_session("chat")
            self.user.add_message("chat", "user", "Remember that the otter is brown.")
        if "skill" in operation:
            names |= {"name": "heron", "target_uri": "", "data": {"name": "heron", "description": "Finds herons."}}
            self.user.add_skill(names["data"])
        if operation == "add_message":
            names["content"] = "I prefer otters."
        if "ovpack" in operation:
            self.pack = self.user.export_ovpack(TOP if "import" in operation else "viking://", self.source.parent / "a")
            names |= {"to": "", "include_vectors": False, "parent": TOP, "on_conflict": "skip", "user_id": ""}
        if operation == "get_search":
            self.user.find("heron")
            names["search_id"] = self.user.list_searches()[0].id
        if operation == "convert":
            names["path"] = FILES[0]
        if operation == "mkdir":
            names["uri"] = f"{TOP}/new"
        if "watch" in operation:
            names |= {"task_id": self.user.list_watches(to_uri=TOP).task_id, "to_uri": TOP}
        if operation in ("admin_create_account", "admin_delete_account", "admin_set_quota"):
            names["account_id"] = operation
            if operation != "admin_create_account":
                self.gateway.account(operation, "admin")
        if operation == "admin_register_user":
            names["user_id"] = "new"
        return names

    def upload(self, content=b"otter"):
        files, headers = {"file": ("a.md", content)}, {"X-API-Key": self.user.key}
        return self.gateway.http.post(UPLOAD, files=files, headers=headers).json()["result"]["temp_file_id"]


def steer(case, names, chance, share):
    """Give real names to that share of the fields, and the name of something else to a few."""
    for fields in (case.path_parameters, case.query, case.body):
        for name in sorted(names.keys() & fields.keys()) if isinstance(fields, dict) else ():
            if chance.random() < share:
                other = name.endswith("uri") and chance.random() > share
                fields[name] = chance.choice(FILES + FOLDERS + OTHERS) if other else names[name]


def cases_of(operation):
    cases = []
    for mode in GenerationMode:

        @seed(SEED)
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(mode))
        def collect(case):
            cases.append(case)

        with suppress(Unsatisfiable, SkipTest):  # One that takes nothing cannot be called wrongly.
            collect()
    cases[0].as_transport_kwargs("http://127.0.0.1")  # It imports what sending needs.
    return cases


def test_no_request_gets_a_server_error(tmp_path, folder, monkeypatch):
    def nowhere(host):
        raise PermissionDenied("This test reaches no other host.")

    monkeypatch.setattr(guard, "resolve", nowhere)  # Every web or git address passes here first.
    # Hypothesis draws on the literals of whichever modules are loaded, so other tests would change this one.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    monkeypatch.chdir(tmp_path)
    # Before the gateway's threads start: in Python 3.11 they can upset pytest's rewriting of schemathesis's modules.
    schema = schemathesis.openapi.from_dict(describe_api() | {"security": []})  # It would send wrong keys.
    operations = [each.ok() for each in schema.get_all_operations()]
    generated = {operation.definition.raw["operationId"]: cases_of(operation) for operation in operations}

    source, faults = folder({"a.md": "# Heron\n\nA bird.", "deep/b.py": "def a(): ..."}), []
    statuses = defaultdict(Counter)
    with Gateway(tmp_path / "store", import_roots=[str(source)]) as gateway, requests.Session() as session:
        scene, session.trust_env = Scene(gateway, source), False
        for name, cases in generated.items():
            names, chance = scene.names(name), random.Random(SEED)
            for number, case in enumerate(cases):
                if name == "add_resource" and isinstance(case.body, dict) and number % 4 != 3:
                    case.body |= (
                        {"temp_file_id": "", "path": str(source)}
                        if number % 2
                        else {"temp_file_id": scene.upload(), "path": ""}
                    )
                if name in ("import_ovpack", "restore_ovpack") and isinstance(case.body, dict) and number % 4 != 3:
                    case.body |= {"temp_file_id": scene.upload(Path(scene.pack).read_bytes()), "on_conflict": "skip"}
                if name == "add_skill" and isinstance(case.body, dict) and number % 4 != 3:
                    case.body |= {"data": names["data"], "temp_file_id": "", "path": ""}  # It takes one source.
                steer(case, names, chance, (1, 1, 0.8, 0.3)[number % 4])
                for caller in ("user", "admin", "root") if number % 2 else ("root", "user"):
                    reply = case.call(gateway.url, session, {"X-API-Key": scene.keys[caller]}, timeout=300)
                    statuses[name][reply.status_code] += 1
                    if reply.status_code >= 500 and not is_as_stated(case, reply):
                        faults.append(f"{caller}: {reply.request.url} {str(reply.request.body)[:500]}: {reply.text}")
    print(len(statuses), "operations:", sum(statuses.values(), Counter()))
    assert not faults, "\n".join(faults[:20])
    served = {name for name, seen in statuses.items() if seen.keys() & {200, 202}}
    assert {*ROUTES, "upload"} - served == {"scale"}  # Only a cluster can be scaled.
