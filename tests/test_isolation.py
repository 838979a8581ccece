"""F23. Whatever one user does in private, every route answers everyone else just as it did before."""

import re

import pytest
from conftest import eventually
from gateway import ROOT_KEY, Gateway

from viking_ray.engine import request_type
from viking_ray.errors import PermissionDenied
from viking_ray.routes import ALIASES, ROUTES, UPLOAD, has_body, parameters_of

SHARED = {f"{name}.md": f"The {name} nests by the river in spring." for name in ("heron", "otter", "stoat")}
PRIVATE = "The quokka nests by the river, and its heron is called zebrafinch."
WIDE = ["viking://", "viking://user", "viking://resources", "viking://~", "viking://agent"]
THEIRS = ["viking://user/alice", "viking://user/alice/memories", "viking://user/alice/memories/diary.md"]
# These change what they are aimed at, so the walk aims them only at what is not the caller's.
CHANGING = {"write", "batch_write", "reindex", "set_tags", "mkdir", "rm", "mv", "cp", "add_resource"}
CHANGING |= {"privacy_set", "privacy_update", "create_session", "delete_session", "configure_session", "add_message"}
CHANGING |= {
    "batch_add_messages",
    "commit_session",
    "extract_session",
    "session_used",
    "add_skill",
    "update_skill",
    "delete_skill",
    "link",
    "unlink",
}
CHANGING |= {"import_ovpack", "restore_ovpack"}


def calls(uris, task="none", upload="none", skip=()):
    """Every route, aimed at each URI. A new route with a new required field fails here until it has a value."""
    routes = [*ROUTES.items(), *((name, (ROUTES[name][0], route)) for name, route in ALIASES.items())]
    for name, (method, route) in routes:
        for uri in uris if name not in skip else ():
            values = dict.fromkeys(
                ("uri", "root_uri", "from_uri", "to_uri", "to_uris", "target_uri", "to", "why"), uri
            ) | {
                "query": "quokka heron river",
                "pattern": "**/*" if name == "glob" else "river|quokka",
                "content": "text",
                "operations": [{"uri": uri, "content": "text"}],
                "task_id": task,
                "search_id": task,
                "temp_file_id": upload,
                "account_id": "acme",
                "user_id": "alice",
                "admin_user_id": "alice",
                "role": "user",
                "category": "skill",
                "target_key": "weather",
                "version": 1,
                "component": "retrieval",
                "name": "weather",
                "data": {"name": "weather", "description": "Forecasts."},
                "session_id": "chat",
                "archive_id": "archive_001",
                "messages": [],
                "values": {},
                "level_limit": 20,
                "output": "agent",
                **dict.fromkeys(("recursive", "show_all_hidden", "include_overview", "include_provenance"), True),
                **dict.fromkeys(("read_content", "include_tags"), True),
                "extra_fields": ["count"],
            }
            if "skill" in name and name not in CHANGING and uri in WIDE:
                values["target_uri"] = ""
            if "skill" in name:  # It takes one source.
                del values["temp_file_id" if upload == "none" else "data"]
            if "ovpack" in name:
                values |= {"to": "", "parent": uri}
            if name == "convert":
                values |= {"path": uri, "temp_file_id": ""}
            if name == "set_tags":
                values["tags"] = ["a=b"]
            fields = {field: values[field] for field in request_type(name).model_fields if field in values}
            request_type(name).parse(fields)
            path = route.format_map({field: fields.pop(field) for field in parameters_of(route)})
            yield name, method, path, {"json" if has_body(name) else "params": fields}


def walk(gateway, headers, *args, **options):
    return {
        (name, path, str(request)): (
            (reply := gateway.http.request(method, path, headers=headers, **request)).status_code,
            reply.text,
        )
        for name, method, path, request in calls(*args, **options)
    }


def key_of(client):
    return {"X-API-Key": client.key}


def act_in_private(client, folder, home="viking://~"):
    client.write(f"{home}/memories/diary.md", PRIVATE, tags=["pet=quokka"], wait=True)
    source = folder({f"quokka-{n}.md": f"{PRIVATE} {n}" for n in range(30)})
    task = client.add_resource(source, to=f"{home}/resources/quokka", wait=True).task_id
    for commit in (True, False):
        client.add_message("chat", "user", f"Remember that {PRIVATE}", peer_id=home.partition("peers/")[2])
        client.commit_session("chat", keep_recent_count=int(not commit))
    client.wait_processed()
    return task


@pytest.fixture
def gateway(tmp_path):
    with Gateway(tmp_path / "store", cluster={"shards": 2, "shard_size": 12}) as running:
        yield running


def furnish(client):
    for home in ("viking://resources/birds", "viking://~/memories"):
        client.batch_write(home, [{"uri": f"{home}/{name}", "content": text} for name, text in SHARED.items()])
    client.wait_processed()


def test_nobody_learns_of_what_a_user_does_in_private(gateway, folder):
    # Aaron's space sorts before Alice's, and Bob's after it.
    admin, alice, bob = gateway.account("acme", "aaron", "alice", "bob")
    (namesake,) = gateway.account("other", "alice")
    for client in (admin, bob, namesake):
        furnish(client)
    upload = gateway.http.post(UPLOAD, files={"file": ("quokka.md", PRIVATE)}, headers=key_of(alice)).json()["result"]
    managing = [name for name in ROUTES if name.startswith("admin_")]

    def seen():
        return [
            walk(gateway, key_of(bob), WIDE, skip=CHANGING),
            walk(
                gateway,
                key_of(bob),
                THEIRS,
                skip=[name for name in CHANGING if re.search("privacy|session|message", name)],
            ),
            walk(gateway, key_of(admin), WIDE + THEIRS, skip=[*CHANGING, *managing]),
            walk(gateway, key_of(namesake), WIDE + THEIRS, skip=CHANGING),
        ]

    def steady(answers):
        """A trajectory counts the candidates of each host, and the shards are dealt anew as the account grows."""
        return {
            call: (status, re.sub(r'"(candidates|hosts)":(\d+|\[.*?\])|"milliseconds":{.*?}', "", text))
            for call, (status, text) in answers.items()
            if call[0] != "list_searches"  # The walk itself adds to those. tests/test_history.py has their case.
        }

    before = seen()
    assert sum(status == 200 for status, _ in before[0].values()) > 60
    task = act_in_private(alice, folder)
    alice.add_skill({"name": "weather", "description": PRIVATE})
    alice.privacy_set("skill", "weather", {"token": "zebrafinch"})
    alice.link("viking://resources/birds/heron.md", "viking://~/memories/diary.md", "zebrafinch")
    own = alice.tree("viking://~", level_limit=9)
    for earlier, later in zip(before, seen(), strict=True):
        assert steady(later) == steady(earlier)

    for client in (bob, namesake):
        answers = walk(gateway, key_of(client), [*THEIRS, "viking://~/resources/x"], task, upload["temp_file_id"])
        assert [call for call, (_, text) in answers.items() if "zebrafinch" in text or "quokka-" in text] == []
    assert alice.tree("viking://~", level_limit=9) == own
    assert alice.get_session("chat").total_message_count == 2
    assert "zebrafinch" in alice.find("quokka", "viking://~/memories").memories[0].abstract
    assert alice.privacy_get("skill", "weather").current["values"] == {"token": "zebrafinch"}


def test_a_search_does_not_count_the_rows_that_lie_between_its_scopes(tmp_path):
    def timeless(client):
        found = client.find("heron", include_provenance=True)
        del found.provenance[0].thinking_trace.statistics["milliseconds"]
        return found

    with Gateway(tmp_path) as gateway:
        alice, bob = gateway.account("acme", "alice", "bob")
        furnish(bob)
        before = timeless(bob)
        furnish(alice)
    with Gateway(tmp_path) as gateway:  # Now one segment holds them all, in path order.
        assert timeless(gateway.client(bob.key)) == before


def test_another_account_changes_no_score(gateway):
    (ours,), (theirs,) = gateway.account("acme", "alice"), gateway.account("other", "alice")
    furnish(ours)
    before = ours.find("heron by the river")
    root = "viking://resources/birds"
    theirs.batch_write(root, [{"uri": f"{root}/{n}.md", "content": f"heron heron {n}"} for n in range(200)])
    assert before.total > 3 and ours.find("heron by the river") == before


def test_no_route_takes_a_missing_wrong_or_revoked_key(gateway):
    admin, _ = gateway.account("acme", "aaron", "alice")
    forged = admin.key[:-4] + ("AAAA" if not admin.key.endswith("AAAA") else "BBBB")
    for key in ("", "not-a-key", "bm8.bm8." + "A" * 43, forged):
        answers = walk(gateway, {"X-API-Key": key}, ["viking://resources/a.md"])
        assert len(set(answers.values())) == 1 and next(iter(answers.values()))[0] == 401
        assert gateway.http.post(UPLOAD, files={"file": b"a"}, headers={"X-API-Key": key}).status_code == 401
    assert gateway.engine.hosts.catalog.roles.keys() <= {"default", "acme"}

    # The gateway has each key fresh in its memory when the key is revoked.
    needs_root = {"get_cluster", "scale", "admin_set_quota", "admin_delete_account"}
    needs_root |= {"admin_create_account", "admin_list_accounts"}
    key = admin.key
    for name, method, path, request in [
        *calls(["viking://resources/a.md"]),
        ("", "POST", UPLOAD, {"files": {"file": b"a"}}),
    ]:
        assert gateway.http.get("tasks", headers={"X-API-Key": key}).is_success
        old, key = key, gateway.root.admin_regenerate_key("acme", "aaron").user_key
        status = gateway.http.request(method, path, headers={"X-API-Key": old}, **request).status_code
        assert status == 401 or (status == 403 and name in needs_root), name
    assert gateway.client(key).ls("viking://resources") == []


def test_the_root_key_reaches_no_data(gateway):
    gateway.client(gateway.root.admin_register_user("default", "alice").user_key).write("viking://resources/a.md", "a")
    headers = {"X-API-Key": ROOT_KEY, "X-OpenViking-Account": "default", "X-OpenViking-User": "alice"}
    own = ["get_status", "get_task", "get_cluster", "scale", *(name for name in ROUTES if name.startswith("admin_"))]
    answers = walk(gateway, headers, ["viking://resources/a.md"], skip=[*own, "observe", "observe_system"])
    assert {call: status for call, (status, _) in answers.items() if status != 403} == {}
    assert gateway.http.post(UPLOAD, files={"file": b"a"}, headers=headers).status_code == 403


def test_peers_are_kept_apart(gateway, folder):
    _, alice = gateway.account("acme", "aaron", "alice")
    as_kim = key_of(alice) | {"X-OpenViking-Actor-Peer": "kim"}
    furnish(alice)
    for peer in ("kim", "lee"):
        alice.write(f"viking://~/peers/{peer}/memories/home.md", f"{peer} lives by the river.", wait=True)
    task = act_in_private(alice, folder, "viking://~/peers/lee")
    lees = alice.tree("viking://~/peers/lee", level_limit=9)
    answers = walk(gateway, as_kim, [*WIDE, "viking://~/peers"], task, skip=CHANGING)
    answers |= walk(gateway, as_kim, ["viking://~", "viking://~/peers", "viking://~/peers/lee/memories"], task)
    leaks = re.compile(r"zebrafinch|quokka-|lee lives|alice/peers/lee|\blee/(?!memories is another)")
    assert {call: text for call, (_, text) in answers.items() if leaks.search(text)} == {}
    assert alice.tree("viking://~/peers/lee", level_limit=9) == lees

    kim = gateway.client(alice.key, actor_peer_id="kim")
    assert kim.find("who lives by the river").memories[0].uri == "viking://user/alice/peers/kim/memories/home.md"
    summaries = kim.find("peers lee river", "viking://~", limit=100, level=1)
    assert {hit.uri.split("/")[4] for hit in summaries.memories + summaries.resources} == {"memories", "peers"}
    assert "viking://user/alice/peers/.overview.md" not in str(summaries)
    assert kim.get_session("chat", auto_create=True).uri == "viking://user/alice/peers/kim/sessions/chat"
    with pytest.raises(PermissionDenied):
        kim.add_message("chat", "user", "I prefer tea.", peer_id="lee")
    kim.delete_session("chat")
    assert kim.stat("viking://~").count == kim.get_status().queues.Embedding.processed - len(SHARED) == len(SHARED) + 1
    assert eventually(lambda: kim.check_consistency("viking://~/peers").expected_count == 3)
    with pytest.raises(PermissionDenied):
        kim.rm("viking://~/peers", recursive=True)
