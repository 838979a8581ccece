"""A call does what its fields say, or is refused. No field is dropped silently."""

import asyncio
from functools import partial

import pytest

from viking_ray.agents.tools import TOOLS, Tools
from viking_ray.engine import request_type
from viking_ray.errors import Conflict, InvalidArgument, UnknownFieldWarning
from viking_ray.requests import Add
from viking_ray.routes import ROUTES, WARNING_HEADER, changes_data, has_body, parameters_of

URI = "viking://resources/note.md"


@pytest.fixture
def send(gateway, users):
    """Sends a raw request as a user who has written `URI`."""
    users[0].write(URI, "original")
    return partial(gateway.http.request, headers={"X-API-Key": users[0].key})


def test_every_changing_route_refuses_an_unknown_field(send):
    changing_operations = list(filter(changes_data, ROUTES))
    assert {"rm", "write", "add_resource", "commit_session", "unlink"} <= set(changing_operations)
    for operation in changing_operations:
        method, route = ROUTES[operation]
        path = route.format_map(dict.fromkeys(parameters_of(route), "x"))
        for location in ("json", "params"):
            response = send(method, path, **{location: {"bogus": 1}})
            assert response.status_code == 400, (operation, location)
            assert "Unknown field 'bogus'" in response.json()["error"]["message"], (operation, location)


def test_operations_that_count_as_reading_store_nothing(gateway, users, send):
    fields = {"uri": "viking://resources", "query": "note", "pattern": "o", "path": URI, "timeout": 60}
    users[0].wait_processed()
    entries_before = users[0].tree("viking://", level_limit=64)
    for operation, (method, route) in ROUTES.items():
        if has_body(operation) and not changes_data(operation):
            declared = {name: fields[name] for name in request_type(operation).model_fields if name in fields}
            if operation == "validate_skill":
                declared = {"data": "x"}
            response = send(method, route, json=declared | {"bogus": 1})
            assert "Unknown field 'bogus'" in response.headers[WARNING_HEADER], operation
    assert users[0].tree("viking://", level_limit=64) == entries_before


def test_unknown_field_is_named_with_the_nearest_known_one(client, root):
    uri = f"{root}/a.md"
    client.write(uri, "original")
    refused_calls = {
        "'append'": lambda: client.write(uri, "new", append=True),
        "'dry_run'": lambda: client.rm(uri, dry_run=True),
        "'overwrite'": lambda: client.mv(uri, f"{root}/b.md", overwrite=False),
        "'recursiv'; the nearest known field is 'recursive'": lambda: client.rm(root, recursiv=True),
        "'mod'; the nearest known field is 'mode'": lambda: client.batch_write(
            root, [{"uri": uri, "content": "new", "mod": "append"}]
        ),
        "'contnet'; the nearest known field is 'content'": lambda: client.batch_add_messages(
            "s", [{"role": "user", "contnet": "hello"}]
        ),
    }
    for expected, call in refused_calls.items():
        with pytest.raises(InvalidArgument, match=f"Unknown field {expected}"):
            call()
    assert client.read(uri) == "original"


def test_unknown_field_of_a_read_is_a_warning(client, root):
    client.write(f"{root}/a.md", "one\ntwo\n")
    with pytest.warns(UnknownFieldWarning, match="'limt'; the nearest known field is 'limit'"):
        assert client.read(f"{root}/a.md", limt=1) == "one\ntwo\n"
    with pytest.warns(UnknownFieldWarning, match="'version'"):
        assert client.download(f"{root}/a.md", version=1) == b"one\ntwo\n"


def test_warning_is_in_the_envelope_and_cannot_forge_a_header(send):
    response = send("POST", "search/find", json={"query": "note", "灯\r\nX-Forged: 1": 1})
    assert response.status_code == 200 and "X-Forged" not in response.headers
    assert response.json()["warnings"] == [response.headers[WARNING_HEADER]]
    assert "body of a GET" in send("GET", f"content/read?uri={URI}", json={"limit": 1}).json()["warnings"][0]
    assert "warnings" not in send("POST", "search/find", json={"query": "note"}).json()


def test_fields_count_in_the_url_and_in_the_body(users, send):
    assert send("POST", "content/write?mode=append", json={"uri": URI, "content": "!"}).status_code == 200
    conflicting = send("POST", "content/write?mode=append", json={"uri": URI, "content": "?", "mode": "replace"})
    assert "'mode' is given twice" in conflicting.json()["error"]["message"]
    assert "several values" in send("DELETE", f"fs?uri=viking://resources/x&uri={URI}").json()["error"]["message"]
    upload = send("POST", "resources/temp_upload", files={"file": ("a.md", b"a")}, data={"to": URI})
    assert "Unknown field 'to'" in upload.json()["error"]["message"]
    assert users[0].read(URI) == "original!"


def test_fields_without_an_effect_are_accepted(client, root):
    client.write(f"{root}/a.md", "a", telemetry=True, profile=1, edit_source="agent", use_snapshot=False, later=None)
    client.reindex(root, dry_run=False, wait=False)
    assert client.stat(f"{root}/a.md", telemetry={"summary": True}).size == 1
    session_id = root.rpartition("/")[2]
    part = {"type": "text", "text": "Hello", "cache_control": "ephemeral"}
    client.add_message(session_id, "user", parts=[part])
    assert client.get_session_context(session_id).messages[0].parts[0]["cache_control"] == "ephemeral"
    client.delete_session(session_id)


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("content/write", {"uri": URI, "content": "new", "use_snapshot": True}, "no snapshots"),
        ("content/write", {"uri": URI, "content": "new", "tags": ["n+=1"]}, "incrementing"),
        ("content/reindex", {"uri": URI, "dry_run": True}, "dry_run"),
        ("content/reindex", {"uri": URI, "mode": "prune"}, "vectors_only"),
        ("fs/attrs/set_tags", {"uri": URI}, "give tags"),
        ("resources", {"path": "https://git.example/a.git", "args": {"depth": 2}}, "Unknown field 'depth'"),
        ("resources", {"path": "https://git.example/a.git", "ref": "a", "args": {"branch": "b"}}, "revisions"),
        ("resources", {"path": "/a", "args": {"auth_config": {"token": "t"}}}, "HTTPS URL"),
        ("resources", {"path": "https://git.example/a.git", "add_type": "tos"}, "no connectors"),
        ("resources", {"path": "https://git.example/a.git", "temp_file_id": "0" * 32}, "two sources"),
        ("search/grep", {"uri": URI, "pattern": "a", "files_with_matches": True}, "files_with_matches"),
        ("pack/backup", {"wait": False}, "answer's body"),
        ("admin/accounts", {"account_id": "a", "admin_user_id": "a", "seed": "s"}, "Keys are random"),
    ],
)
def test_known_field_whose_effect_is_missing_is_refused(users, send, route, fields, expected):
    response = send("POST", route, json=fields)
    assert response.status_code == 400 and expected in response.json()["error"]["message"]
    assert users[0].read(URI) == "original"


def test_args_become_the_ref_and_the_login():
    args = {"branch": "dev", "auth_config": {"username": "me", "token": "a/b@c"}}
    request = Add.parse({"path": "https://git.example/a.git", "args": args})
    assert request.model_dump(exclude_defaults=True) == {"path": "https://me:a%2Fb%40c@git.example/a.git", "ref": "dev"}
    assert Add.parse({"path": "a", "args": {"branch": "dev", "commit": "1234567"}}).ref == "1234567"


def test_if_absent_leaves_an_existing_file(client, root):
    assert client.write(f"{root}/a.md", "first", if_absent=True).content_updated
    assert not client.write(f"{root}/a.md", "second", if_absent=True).content_updated
    operations = [{"uri": f"{root}/{name}", "content": "third", "if_absent": True} for name in ("a.md", "b.md")]
    result = client.batch_write(root, operations, wait=False)
    assert (result.skipped, result.created) == ([f"{root}/a.md"], [f"{root}/b.md"])
    assert client.read(f"{root}/a.md") == "first"


def test_stale_timestamp_version_is_a_conflict(client, root):
    uri = f"{root}/a.md"
    client.write(uri, "first")
    first = client.read(uri, with_meta=True)
    assert first.content == "first"
    second = client.write(uri, "second", expected_timestamp_version=first.timestamp_version)
    assert second.timestamp_version == client.read(uri, with_meta=True).timestamp_version
    for stale_uri in (uri, f"{root}/missing.md"):
        with pytest.raises(Conflict, match="expected_timestamp_version"):
            client.write(stale_uri, "third", expected_timestamp_version=first.timestamp_version)
    assert client.read(uri) == "second"


def test_empty_tags_keep_a_files_tags_and_clear_removes_them(client, root):
    uri = f"{root}/a.md"
    client.write(uri, "first", tags=["team=a"])
    client.write(uri, "second", tags=[])
    client.reindex(uri, tags=[], wait=False)
    assert client.ls(root, extra_fields=["tags"])[0].tags == ["team=a"]
    assert client.glob("*", root, include_tags=True).matches[0].tags == ["team=a"]
    client.set_tags(uri, None, mode="clear")
    assert client.attrs(uri).attrs.tags == []


def test_vectors_only_keeps_a_written_file_from_the_llm(configured, provider, tmp_path):
    client = configured(provider.section("llm"))
    directory = "viking://resources/notes"
    client.write(f"{directory}/a.md", "The otter is confidential.", processing_mode="vectors_only")
    client.write(f"{directory}/a.md", " So is this otter.", "append")
    operations = [{"uri": f"{directory}/b.md", "content": "Another otter."}]
    client.batch_write(directory, operations, processing_mode="vectors_only")
    client.write(f"{directory}/c.md", "The heron is public.")
    client.import_ovpack(client.export_ovpack(directory, tmp_path), "viking://~/resources")
    client.wait_processed()
    assert "heron" in str(provider.prompts) and "otter" not in str(provider.prompts)
    client.write(f"{directory}/a.md", "The otter is public.", processing_mode="semantic_and_vectors", wait=True)
    assert "otter" in str(provider.prompts)


def test_mcp_tools_refuse_or_warn_of_an_unknown_argument():
    async def call_operation(operation, fields):
        assert operation == "get_status"
        return {"user": "alice"}

    tools = Tools(call_operation)
    for name in (name for name, tool in TOOLS.items() if tool.effect != "reads"):
        with pytest.raises(InvalidArgument, match="Unknown field 'dry_run'; the nearest"):
            asyncio.run(tools.run(name, {"dry_run": True}))
    assert asyncio.run(tools.run("health", {"verbose": True})).startswith("[Warning: Unknown field 'verbose'")


def test_remember_refuses_an_unknown_key_of_a_message():
    with pytest.raises(InvalidArgument, match="Unknown field 'peer_id'"):
        asyncio.run(Tools(None).run("remember", {"messages": [{"content": "I like tea.", "peer_id": "bob"}]}))


def test_options_fill_in_a_default_but_override_no_argument(client, root, tmp_path):
    uri = f"{root}/a.md"
    client.write(uri, "one")
    client.write(uri, " two", options={"mode": "append"})
    for call in (
        partial(client.write, uri, "lost", "append", options={"mode": "replace"}),
        partial(client.write, uri, "lost", if_absent=True, options={"if_absent": False}),
        partial(client.rm, f"{root}/other.md", options={"uri": uri}),
        partial(client.link, uri, root, to_uris=[uri]),
    ):
        with pytest.raises(InvalidArgument, match="given twice"):
            call()
    pack = client.export_ovpack(root, tmp_path / "a.ovpack")
    client.import_ovpack(pack, "viking://resources", options={"on_conflict": "skip"})
    assert client.read(uri) == "one two"


def test_body_cannot_contradict_the_path(send):
    message = {"role": "user", "content": "Hello."}
    assert send("POST", "sessions/a/messages", json=message | {"session_id": "a"}).status_code == 200
    response = send("POST", "sessions/a/messages", json=message | {"session_id": "b"})
    assert "'session_id' is given twice" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("operation", "fields", "expected"),
    [
        ("write", {"uri": URI, "content": "", "tags": ["a=1"], "tag_mode": "clear"}, "takes no tags"),
        ("set_tags", {"uri": URI, "tags": ["a=1"], "mode": "clear"}, "takes no tags"),
        ("add_resource", {"temp_file_id": "a", "temp_path": "b"}, "different uploads"),
        ("restore_ovpack", {"temp_file_id": "a", "force": True, "on_conflict": "skip"}, "force means overwrite"),
        ("restore_ovpack", {"temp_file_id": "a", "file_path": "b"}, "two packs"),
        ("add_skill", {"data": "text", "path": "directory"}, "Give one of them"),
        ("add_skill", {"data": {"name": "a", "description": "b", "body": "c"}}, "Unknown field 'body'"),
        ("update_skill", {"name": "a", "data": "text", "from_source": True}, "takes no data"),
    ],
)
def test_field_that_would_have_no_effect_is_refused(operation, fields, expected):
    with pytest.raises(InvalidArgument, match=expected):
        request_type(operation).parse(fields)


def test_remote_client_sends_the_fields_that_it_is_given(gateway, users, root, folder):
    client, directory = users[0], folder({"a.md": "Text."})
    client.create_session("s", auto_commit_policy={"message_count_threshold": 5})
    assert client.configure_session("s", auto_commit_policy=None).auto_commit_policy is None
    with pytest.raises(InvalidArgument, match="Unknown field 'file_path'"):
        client.write(URI, "", file_path=str(directory / "a.md"))
    with pytest.raises(InvalidArgument, match="two sources"):
        client.add_resource(directory, temp_file_id="earlier")
    account = gateway.root.admin_set_quota(root.rpartition("/")[2], stored_bytes=10**9, telemetry=True)
    assert account.quota.stored_bytes == 10**9
