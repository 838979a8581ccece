"""Accounts, users, keys, erasure and quotas."""

import json
import os
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conftest import COMMAND, Server, eventually
from gateway import ROOT_KEY, Gateway
from storage import holds
from viking_ray.serve.gate import Shares

from viking_ray import SyncOpenViking, credentials
from viking_ray.config import parse_config
from viking_ray.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
)
from viking_ray.memory import rules
from viking_ray.routes import UPLOAD
from viking_ray.work import intake

SHARED, DIARY = "viking://resources/a.md", "viking://~/memories/diary.md"


@pytest.fixture
def gateway(tmp_path):
    with Gateway(tmp_path / "store") as running:
        yield running


def erased(client, deletion):
    eventually(lambda: client.get_task(deletion.task_id).status != "running")
    assert client.get_task(deletion.task_id).status == "completed"


def test_who_may_manage_what(gateway):
    root, (alice, bob) = gateway.root, gateway.account("acme", "alice", "bob")
    gateway.account("other", "carol")
    assert [(each.account_id, each.user_count) for each in root.admin_list_accounts()] == [
        ("acme", 2),
        ("default", 0),
        ("other", 1),
    ]
    assert [each.account_id for each in root.admin_list_accounts(name="*e*", limit=1, page=3)] == ["other"]
    assert [set(user) for user in alice.admin_list_users("acme", role="user")] == [{"user_id", "role", "created_at"}]
    for refused in (
        lambda: bob.admin_list_users("acme"),
        lambda: bob.admin_set_role("acme", "bob", "admin"),
        lambda: bob.reindex("viking://resources"),
        lambda: bob.reindex("viking://~", force=True),
        lambda: alice.admin_list_users("other"),
        lambda: alice.admin_list_users("missing"),
        lambda: alice.admin_set_quota("acme"),
        lambda: alice.admin_delete_account("acme"),
        alice.admin_list_accounts,
        alice.get_cluster,
    ):
        with pytest.raises(PermissionDenied):
            refused()
    alice.admin_set_role("acme", "bob", "admin")
    bob.admin_set_role("acme", "alice", "user")
    with pytest.raises(PermissionDenied):
        alice.admin_register_user("acme", "dave")
    assert [(act.actor, act.action, act.user_id, act.detail) for act in bob.admin_audit("acme")] == [
        ("user:bob", "set_role", "alice", "user"),
        ("user:alice", "set_role", "bob", "admin"),
        ("user:alice", "register_user", "bob", "user"),
        ("root", "create_account", "alice", ""),
    ]
    health = gateway.http.get(gateway.url + "/health", headers={"Authorization": f"Bearer {bob.key}"}).json()
    assert [health[field] for field in ("auth_mode", "account_id", "user_id", "role")] == [
        "api_key",
        "acme",
        "bob",
        "admin",
    ]
    assert "role" not in gateway.http.get(gateway.url + "/health").json()


def test_bad_administration_changes_nothing(gateway):
    root, _ = gateway.root, gateway.account("acme", "alice")
    for error, refused in (
        (AlreadyExists, lambda: root.admin_create_account("acme", "eve")),
        (AlreadyExists, lambda: root.admin_create_account("default", "eve")),
        (AlreadyExists, lambda: root.admin_register_user("acme", "alice")),
        (NotFound, lambda: root.admin_register_user("missing", "eve")),
        (NotFound, lambda: root.admin_regenerate_key("acme", "eve")),
        (InvalidArgument, lambda: root.admin_create_account("../up", "eve")),
        (InvalidArgument, lambda: root.admin_create_account("new\n", "eve")),
        (InvalidArgument, lambda: root.admin_register_user("acme", "memories")),
        (InvalidArgument, lambda: root.admin_register_user("acme", "eve", "root")),
        (InvalidArgument, lambda: root.admin_remove_user("acme", "..")),  # As a URL, that would be the account.
        (InvalidArgument, lambda: root.admin_delete_account("acme/users/alice")),
        (InvalidArgument, lambda: root.admin_delete_account("default")),
        (InvalidArgument, lambda: root.admin_set_quota("acme", stored_byte=1)),
    ):
        with pytest.raises(error):
            refused()
    assert [each.account_id for each in root.admin_list_accounts()] == ["acme", "default"]
    assert len(root.admin_audit("acme")) == 1


def test_a_server_without_keys_has_no_admin(server):
    with SyncOpenViking(url=server.url) as client, pytest.raises(PermissionDenied, match="root key"):
        client.admin_create_account("acme", "alice")


def test_keys_are_stored_hashed_and_outlive_a_restart(tmp_path):
    with Gateway(tmp_path) as gateway:
        alice, bob = gateway.account("acme", "alice", "bob")
        keys = [alice.key, bob.key, new := alice.admin_regenerate_key("acme", "bob").user_key]
    assert holds(tmp_path, "alice") and not any(holds(tmp_path, key.split(".")[2]) for key in keys)
    with Gateway(tmp_path) as gateway:
        assert gateway.client(new).get_status().user == "bob"


def check_revocation(root, client_for, rounds=1):
    def works(key):
        outcomes = set()
        for _ in range(rounds):
            with client_for(key) as client:
                for call in (lambda: client.find("heron"), lambda: client.ls(), lambda: client.write(SHARED, "heron")):
                    try:
                        outcomes.add(bool(call()))
                    except Unauthenticated:
                        outcomes.add(False)
        (outcome,) = outcomes
        return outcome

    root.admin_create_account("acme", "alice")
    assert works(first := root.admin_register_user("acme", "bob").user_key)
    second = root.admin_regenerate_key("acme", "bob").user_key
    assert not works(first) and works(second)
    deletion = root.admin_remove_user("acme", "bob")
    assert not works(second)
    erased(root, deletion)


def test_f25_another_server_of_the_store_follows_a_key_at_once(tmp_path):
    with Gateway(tmp_path) as one, Gateway(tmp_path) as other:
        check_revocation(one.root, lambda key: SyncOpenViking(url=other.url, api_key=key))


def test_f25_every_replica_of_a_cluster_follows_a_key_at_once(tmp_path):
    (tmp_path / "key").write_text(ROOT_KEY + "\r\n", "utf-8-sig")
    with (
        Server(tmp_path, "--root-key-file", tmp_path / "key", "--replicas", "2") as server,
        SyncOpenViking(url=server.url, api_key=ROOT_KEY) as root,
    ):
        check_revocation(root, lambda key: SyncOpenViking(url=server.url, api_key=key), rounds=6)
        with SyncOpenViking(url=server.url, api_key=root.admin_create_account("new", "ada").user_key) as ada:
            ada.write(SHARED, "The moon makes the tides.")  # Nothing but this tells the worker of the account.
            eventually(lambda: any("cosine" in hit.match_reason for hit in ada.find("ocean", level=2).resources))
        root.scale(shard_replicas=1)
        assert root.admin_audit("default")[0].action == "scale" and root.get_cluster().gateways == 2
    assert ROOT_KEY not in server.output


def test_f24_a_deleted_user_is_erased_and_their_work_lands_nowhere(gateway, folder, monkeypatch):
    alice, bob = gateway.account("acme", "alice", "bob")
    bob.write(SHARED, "A shared heron.")
    bob.write("viking://~/memories/wombatname.md", "A private quokka.", wait=True)
    bob.add_resource(folder({"numbat.md": "An imported bilby."}), to="viking://~/resources/x", wait=True)
    bob.privacy_set("skill", "weather", {"token": "zebrafinch"})
    gateway.http.post(UPLOAD, files={"file": ("a.md", "An uploaded dingo.")}, headers={"X-API-Key": bob.key})
    words = ("wombatname", "quokka", "numbat", "bilby", "zebrafinch", "dingo", "platypus", "echidna")
    bob.add_message("chat", "user", "Remember that I keep a platypus.")
    bob.extract_session("chat")
    bob.add_message("chat", "user", "Remember that I keep an echidna.")
    assert all(holds(gateway.data, word) for word in words)

    parsing, deleted, prepare = threading.Event(), threading.Event(), intake.prepare
    monkeypatch.setattr(intake, "prepare", lambda *args: (parsing.set(), deleted.wait(120), prepare(*args))[2])
    extracting, candidates = threading.Event(), rules.candidates
    monkeypatch.setattr(rules, "candidates", lambda turns: (extracting.set(), deleted.wait(120), candidates(turns))[2])
    bob.commit_session("chat")
    bob.add_message("chat", "user", "This live echidna is not committed.")
    assert extracting.wait(120)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(bob.add_resource, folder({"b.md": "A late emu."}, "late"), to="viking://~/resources/late")
        assert parsing.wait(120)
        reply = gateway.http.delete("admin/accounts/acme/users/bob", headers={"X-API-Key": alice.key})
        again = gateway.client(alice.admin_register_user("acme", "bob").user_key)
        again.write(DIARY, "A new kestrel.")
        deleted.set()
        assert reply.status_code == 202 and isinstance(late.exception(), Unauthenticated)

    task_id = reply.json()["result"]["task_id"]
    with pytest.raises(FailedPrecondition):
        alice.cancel_task(task_id)
    eventually(lambda: alice.get_task(task_id).status == "completed")
    assert again.glob("**/*.md").matches == [SHARED, "viking://user/bob/memories/diary.md"]
    assert (again.read(DIARY), again.privacy_categories(), again.list_tasks()) == ("A new kestrel.", [], [])
    assert again.list_sessions() == []
    assert [word for word in (*words, "late emu") if holds(gateway.data, word)] == []


def test_f24_a_summary_that_comes_after_the_erasure_is_not_stored(tmp_path, provider):
    release = threading.Event()
    provider.fault = lambda route, body: (release.wait(600), '{"abstract": "A quokka.", "overview": "One."}')[1]
    with Gateway(tmp_path, **tomllib.loads(provider.section("llm"))) as gateway:
        gateway.callback(release.set)
        alice, bob = gateway.account("acme", "alice", "bob")
        bob.write(DIARY, "A private quokka.")
        eventually(lambda: provider.prompts)
        erased(alice, alice.admin_remove_user("acme", "bob"))
        release.set()
        eventually(lambda: "summarising" in alice.admin_get_account("acme").usage)
        provider.fault = lambda route, body: None
        alice.write(SHARED, "A heron.", wait=True)
    assert not holds(tmp_path, "quokka")


def test_a_deleted_user_leaves_no_row_in_the_index(gateway):
    alice, bob = gateway.account("acme", "alice", "bob")
    home = "viking://resources/a"
    alice.batch_write(home, [{"uri": f"{home}/{n}.md", "content": f"heron {n}"} for n in range(3)])
    alice.find("heron")
    bob.write(DIARY, "quokka")  # So few that the segments are merged, and too few to be worth a rebuild afterwards.
    bob.find("quokka")
    alice.batch_write(home, [{"uri": f"{home}/more{n}.md", "content": f"heron {n}"} for n in range(9)])
    alice.find("heron")
    alice.admin_remove_user("acme", "bob")
    assert alice.find("heron", level=2, limit=20).total == 12
    segments = gateway.engine.hosts.shards[0].role("acme").files.segments
    assert sum(len(segment.rows) for segment in segments) == 12


def test_a_deleted_account_is_erased_and_its_name_starts_afresh(gateway):
    root, (alice, bob) = gateway.root, gateway.account("acme", "alice", "bob")
    alice.write("viking://resources/wombatname.md", "A shared quokka.", wait=True)
    bob.privacy_set("skill", "weather", {"token": "zebrafinch"})
    deletion = root.admin_delete_account("acme")
    with pytest.raises(Unauthenticated):
        bob.find("quokka")
    with pytest.raises(NotFound):
        root.admin_register_user("acme", "eve")
    erased(root, deletion)
    assert [word for word in ("wombatname", "quokka", "zebrafinch") if holds(gateway.data, word)] == []
    assert [each.account_id for each in root.admin_list_accounts()] == ["default"]
    with SyncOpenViking(gateway.data, account="acme") as owner, pytest.raises(NotFound, match="deleted"):
        owner.write(SHARED, "It would be there for whoever takes the name next.")

    (again,) = gateway.account("acme", "alice")
    assert again.ls("viking://resources") == [] == again.list_tasks() and again.find("quokka").total == 0
    assert [act.action for act in again.admin_audit("acme")] == ["create_account"]
    assert len(root.admin_audit("acme")) == 4
    with pytest.raises(Unauthenticated):
        alice.ls()


def test_a_trusted_gateway_states_who_calls(tmp_path):
    with Gateway(tmp_path, auth_mode="trusted") as gateway:
        alice, bob = (gateway.client(ROOT_KEY, account="acme", user=name) for name in ("alice", "bob"))
        alice.write(DIARY, "quokka")
        alice.write(SHARED, "heron")
        assert bob.glob("**/*.md").matches == [SHARED]
        assert [user.user_id for user in gateway.root.admin_list_users("acme")] == ["alice", "bob"]
        for error, client in (
            (Unauthenticated, gateway.client("wrong", account="acme", user="alice")),
            (InvalidArgument, gateway.client(ROOT_KEY, account="acme")),
            (InvalidArgument, gateway.client(ROOT_KEY, account="acme", user="../alice")),
            (PermissionDenied, gateway.root),
        ):
            with pytest.raises(error):
                client.read(SHARED)
        with pytest.raises(PermissionDenied):
            bob.admin_list_users("acme")
        erased(gateway.root, gateway.root.admin_remove_user("acme", "alice"))
        assert alice.glob("**/*.md").matches == [SHARED]

    with Gateway(tmp_path, auth_mode="trusted", root_key="", read_only=True) as gateway:
        newcomer = {"X-OpenViking-Account": "acme", "X-OpenViking-User": "carol"}
        assert gateway.http.get("content/read", params={"uri": SHARED}, headers=newcomer).json()["result"] == "heron"
        assert gateway.http.get("tasks", headers=newcomer | {"Origin": "https://example.invalid"}).status_code == 403


@pytest.mark.parametrize(
    "settings",
    [
        {"auth_mode": "api_key"},
        {"auth_mode": "dev", "root_key": "key"},
        {"root_key": "a b"},
        {"root_key_file": "/dev/null"},
    ],
)
def test_a_doubtful_root_key_is_refused(settings):
    with pytest.raises(InvalidArgument, match="root key"):
        credentials.root_key(parse_config(settings, ""))


def test_the_rate_is_limited_for_each_account(gateway):
    (alice, bob), (carol,) = gateway.account("acme", "alice", "bob"), gateway.account("other", "carol")
    gateway.root.admin_set_quota("acme", requests_per_second=0.001)
    bob.ls()
    reply = gateway.http.get("tasks", headers={"X-API-Key": bob.key})
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "RESOURCE_EXHAUSTED")
    assert int(reply.headers["Retry-After"]) > 500
    eventually(lambda: gateway.http.get("tasks", headers={"X-API-Key": alice.key}).status_code == 429)
    assert all(carol.ls() for _ in range(5))
    gateway.root.admin_set_quota("acme")
    eventually(lambda: gateway.http.get("tasks", headers={"X-API-Key": bob.key}).is_success)


def test_no_account_takes_all_of_a_gateway():
    shares, held = Shares(512, "Full."), {}
    for account in "abc":
        with pytest.raises(ResourceExhausted):
            while True:
                shares.check(account)
                shares.add(account, 1)
                held[account] = held.get(account, 0) + 1
    assert held == {"a": 384, "b": 96, "c": 24}


def test_stored_bytes_are_limited_by_every_way_in(tmp_path, folder):
    with Gateway(tmp_path / "store", quota={"stored_bytes": 20_000}) as gateway:
        (alice,), (carol,) = gateway.account("acme", "alice"), gateway.account("other", "carol")
        alice.write(SHARED, "heron " * 2000)
        for refused in (
            lambda: alice.write(SHARED, "otter " * 2000, mode="append"),
            lambda: alice.write(DIARY, "stoat " + os.urandom(300_000).hex()),  # So large that it gets a pack.
            lambda: alice.cp(SHARED, "viking://~/memories/copy.md"),
            lambda: alice.add_resource(folder({"a.md": "stoat\n" * 2000})),
            lambda: alice.add_resource(folder({"a.md": "stoat\n" * 4000}) / "a.md"),
            lambda: alice.mkdir("viking://resources" + "/d" * 20),
        ):
            with pytest.raises(ResourceExhausted, match="20,000"):
                refused()
        assert alice.admin_get_account("acme").stored_bytes == 12_000 + 2 * 512
        assert not holds(gateway.data, "stoat")
        carol.write(SHARED, "heron " * 3000)
        gateway.root.admin_set_quota("acme", stored_bytes=100)
        alice.write(SHARED, "It may still shrink. " * 10)
        gateway.root.admin_set_quota("acme", stored_bytes=10**6)
        alice.write(SHARED, "heron " * 9000)


def test_tokens_are_limited_for_each_account(tmp_path, provider, monkeypatch):

    monkeypatch.setattr("viking_ray.work.summarising.QUIET_SECONDS", 0.2)
    with Gateway(tmp_path, **tomllib.loads(provider.section("llm"))) as gateway:
        (alice,), (carol,) = gateway.account("acme", "alice"), gateway.account("other", "carol")
        gateway.root.admin_set_quota("acme", daily_tokens=0)
        with pytest.raises(ResourceExhausted, match="daily_tokens"):
            alice.write(SHARED, "A heron.", wait=True)
        carol.write(SHARED, "An otter.", wait=True)
        assert carol.admin_get_account("other").usage.summarising.calls and not alice.admin_get_account("acme").usage
        gateway.root.admin_set_quota("acme")
        alice.wait_processed()
        assert alice.admin_get_account("acme").usage.summarising.calls


def test_the_admin_commands(gateway):
    def run(*arguments, key=ROOT_KEY, place=("--url", gateway.url)):
        done = subprocess.run(
            [COMMAND, *arguments, *place],
            capture_output=True,
            text=True,
            env=os.environ | {"OPENVIKING_API_KEY": key},
            input="",
        )
        return done.stdout if done.returncode == 0 else done.stderr

    key = run("admin", "create-account", "acme", "alice").strip()
    assert httpx.get(gateway.url + "/health", headers={"X-API-Key": key}, trust_env=False).json()["role"] == "admin"
    run("admin", "add-user", "acme", "bob", key=key)
    assert [line.split()[:2] for line in run("admin", "users", "acme", key=key).splitlines()] == [
        ["user_id", "role"],
        ["alice", "admin"],
        ["bob", "user"],
    ]
    assert "stored_bytes 5,000" in run("admin", "set-quota", "acme", "--stored-bytes", "5000")
    assert run("status", key=key).startswith("Embedder")
    assert "Aborted" in run("admin", "remove-user", "acme", "bob")
    assert "erases" in run("admin", "remove-user", "acme", "bob", "--yes")
    assert json.loads(run("admin", "audit", "acme", "--json"))[0]["action"] == "remove_user"
    assert "root key is empty" in run("serve", "--root-key", "", place=("--data", str(gateway.data)))
