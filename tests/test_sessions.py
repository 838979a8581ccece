"""Sessions: messages, context, commits and their policies."""

import json
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import COMMAND, eventually

from viking_ray import SyncOpenViking, limits
from viking_ray.errors import AlreadyExists, InvalidArgument, NotFound, PermissionDenied


@pytest.fixture
def session(client):
    yield (name := f"agent:main:{uuid.uuid4().hex[:8]}")
    client.rm(f"viking://session/{name}", recursive=True)


def texts(messages):
    return [message.parts[0].text for message in messages]


def numbered(numbers):
    return [{"role": "user", "content": f"Message {number} is about herons."} for number in numbers]


def test_messages_come_back_as_they_were_sent(client, session):
    assert client.create_session(session).uri == f"viking://user/default/sessions/{session}"
    with pytest.raises(AlreadyExists):
        client.create_session(session)
    parts = [
        {"type": "text", "text": "Noted.\u2028"},
        {"type": "context", "uri": "viking://resources/a", "context_type": "resource"},
        {"type": "tool", "tool_name": "ls", "tool_input": {"n": 2**70}, "tool_output": "a", "tool_status": "completed"},
    ]
    client.session(session).add_message("user", "Hello", created_at="2023-05-08T23:30:00-07:00", peer_id="kim")
    assert client.batch_add_messages(session, [{"role": "assistant", "parts": parts}]).message_count == 2
    first, second = messages = client.get_session_context(session).messages
    assert (first.created_at, first.peer_id, second.parts) == ("2023-05-08T23:30:00.000-07:00", "kim", parts)
    assert json.loads(client.read(f"viking://session/{session}/messages.jsonl", limit=1)) == first

    archive = client.commit_session(session, wait=True).archive_uri
    assert client.get_session_archive(session, "archive_001").messages == messages
    assert client.read(f"{archive}/transcript.md").startswith("# 2023-05-08\nkim: Hello\n# ")
    counts = client.get_session(session)
    assert [counts[f"{name}_count"] for name in ("message", "total_message", "commit")] == [0, 2, 1]
    assert client.commit_session(session).reason == "no_messages" and client.check_consistency(archive).ok
    assert session in [each.session_id for each in client.list_sessions()]
    client.delete_session(session)
    assert not client.session_exists(session) and client.add_message(session, "user", "Again").message_count == 1


def test_bad_messages_add_nothing(client, session):
    good = {"role": "user", "content": "a"}
    for bad in ({"role": "user"}, good | {"role": "robot"}, good | {"created_at": "soon"}, good | {"peer_id": "a/b"}):
        with pytest.raises(InvalidArgument):
            client.batch_add_messages(session, [good, bad])
    with pytest.raises(InvalidArgument, match="32 MiB"):
        client.add_message(session, "user", "x" * limits.SESSION_BYTES)
    with pytest.raises(InvalidArgument):
        client.add_message("../up", **good)
    with pytest.raises(NotFound):
        client.get_session_context(session)
    client.add_message(session, **good)
    with pytest.raises(PermissionDenied):
        client.write(f"viking://~/sessions/{session}/messages.jsonl", "{}")


def test_context_keeps_to_its_budget_with_the_newest_first(client, session):
    for start in (0, 10, 20):
        client.batch_add_messages(session, numbered(range(start, start + 10)))
        client.commit_session(session, keep_recent_count=4)
    whole = client.get_session_context(session)
    assert texts(whole.messages) == [message["content"] for message in numbered(range(26, 30))]
    assert "Message 16" in whole.latest_archive_overview
    assert [each.archive_id for each in whole.pre_archive_abstracts] == ["archive_001", "archive_002"]
    for budget in range(0, whole.estimatedTokens, 7):
        part = client.get_session_context(session, budget)
        assert part.estimatedTokens <= budget and part.messages == whole.messages[4 - len(part.messages) :]
    assert client.get_session_context(session, whole.estimatedTokens) == whole
    client.commit_session(session, reset_context=True)
    assert client.get_session_context(session).estimatedTokens == 0


def test_policies_commit_by_count_tokens_and_idleness(client, session):
    client.create_session(session, auto_commit_policy={"message_count_threshold": 5, "keep_recent_count": 2})
    counts = [client.add_message(session, **message).message_count for message in numbered(range(8))]
    assert counts == [1, 2, 3, 4, 2, 3, 4, 2]
    client.configure_session(session, auto_commit_policy={"message_count_threshold": 0, "pending_token_threshold": 200})
    assert client.add_message(session, "user", "heron " * 200).message_count == 2
    client.configure_session(session, auto_commit_policy={"min_commit_interval_seconds": 3600})
    assert client.add_message(session, "user", "heron " * 200).message_count == 3
    idle = dict.fromkeys(("pending_token_threshold", "keep_recent_count", "min_commit_interval_seconds"), 0)
    client.configure_session(session, auto_commit_policy=idle | {"idle_timeout_seconds": 1})
    eventually(lambda: client.get_session(session).message_count == 0)
    assert client.get_session(session).commit_count == 4


def test_f28_each_message_is_in_one_place_and_extracted_once(tmp_path):
    def opened():
        return SyncOpenViking(tmp_path, embedder="static")

    sent = [f"Remember that locker {number} is {'empty' if number % 2 else 'full'}." for number in range(40)]
    with opened() as writer, opened() as one, opened() as other, ThreadPoolExecutor() as pool:
        writer.create_session("s")
        adding = pool.submit(lambda: [writer.add_message("s", "user", text) for text in sent])
        while not adding.done():
            list(pool.map(lambda client: client.commit_session("s"), (one, other)))
        adding.result()
        writer.add_message("s", "user", "Goodbye.")
    with opened() as client:
        client.commit_session("s", wait=True)
        state = client.get_session("s")
        archives = [client.get_session_archive("s", f"archive_{n + 1:03}") for n in range(state.commit_count)]
        assert [text for archive in archives for text in texts(archive.messages)] == [*sent, "Goodbye."]
        memories = client.glob("**/*.md", "viking://~/memories").matches
        assert state.memories_extracted.total == len(memories) == 40
        assert {len(client.attrs(uri).attrs.sources) for uri in memories} == {1}
        assert not any(task.result.already_known for task in client.list_tasks(status="completed"))


def test_the_session_commands(tmp_path):
    def run(*arguments, given=b""):
        command = [COMMAND, "session", *arguments, "--data", tmp_path, "--embedder", "static"]
        return subprocess.run(command, capture_output=True, input=given, check=True).stdout.decode()

    lines = '{"role": "user", "content": "I prefer tea."}\r\n\r\n{"role": "assistant", "content": "Noted."}\r\n'
    assert run("add", "s", given=lines.encode("utf-16")).startswith("2 live messages")
    assert run("context", "s").startswith("user: I prefer tea.\nassistant: Noted.\n")
    assert run("extract", "s") == "viking://user/default/memories/preferences/prefer-tea.md\n  I prefer tea.\n"
    assert run("extract", "s") == "Nothing new was remembered.\n"


def test_late_message_is_stored_once_and_in_order(client, session):
    def add(number, content=None):
        return client.add_message(session, "user", content or f"Message {number}.", sequence=number).added

    assert [add(number) for number in (2, 5, 1, 3, 3, 2)] == [1, 1, 1, 1, 0, 0]
    messages = client.get_session_context(session).messages
    assert [each.sequence for each in messages] == [1, 2, 3, 5] and len({each.id for each in messages}) == 4
    assert messages[0].created_at < messages[1].created_at
    client.commit_session(session)
    assert [add(number) for number in (1, 5, 4)] == [0, 0, 1]
    with pytest.raises(InvalidArgument, match="different message with sequence 2"):
        add(2, "Something else.")


def test_large_messages_are_stored_or_refused(client, session):
    output = "x " * limits.QUERY_CHARS
    part = {"type": "tool", "tool_name": "cat", "tool_input": {"text": output}, "tool_output": output, "more": output}
    client.add_message(session, "assistant", parts=[part])
    client.batch_add_messages(session, [{"role": "assistant", "parts": [part]}])
    assert [each.parts for each in client.get_session_context(session, 10**6).messages] == [[part]] * 2
    oversized = "x" * (limits.SESSION_BYTES + limits.MIB)
    for fields in ({"content": oversized}, {"parts": [{"text": oversized}]}):
        with pytest.raises(InvalidArgument, match="32 MiB"):
            client.add_message(session, "user", **fields)


def test_content_is_kept_beside_parts(client, session):
    client.add_message(session, "assistant", "Listing.", parts=[{"type": "tool", "tool_name": "ls"}])
    client.add_message(session, "assistant", "Done.", parts=[{"type": "text", "text": "Done."}])
    messages = client.get_session_context(session).messages
    assert texts(messages) == ["Listing.", "Done."] and [len(each.parts) for each in messages] == [2, 1]


def test_commit_keeps_recent_turns(client, session):
    roles = ["user", "assistant", "user", "user", "assistant", "tool", "assistant", "user", "assistant"]
    client.batch_add_messages(session, [{"role": role, "content": str(n)} for n, role in enumerate(roles)])
    for fields in ({"retention_mode": "turn_budget"}, {"retention_mode": "other"}):
        with pytest.raises(InvalidArgument, match="retention_mode"):
            client.commit_session(session, **fields)
    assert not client.commit_session(session, retention_mode="turn_budget", keep_recent_turn_count=3).archived
    client.commit_session(session, retention_mode="turn_budget", keep_recent_turn_count=2)
    assert texts(client.get_session_context(session).messages) == list("2345678")


def test_null_turns_the_auto_commit_policy_off(client, session):
    client.create_session(session, auto_commit_policy={"message_count_threshold": 1})
    assert client.configure_session(session, memory_policy={}).auto_commit_policy
    assert client.configure_session(session, auto_commit_policy=None).auto_commit_policy is None
    assert client.add_message(session, "user", "Hello.").message_count == 1


def test_session_fields_have_an_effect_or_are_refused(client, session):
    client.create_session(session, memory_policy={"memory_types": ["events"]}, memory_extraction_config={})
    client.configure_session(session, memory_policy={"peer": {"enabled": False}})
    client.add_message(session, "user", "I prefer tea.")
    with pytest.raises(InvalidArgument, match="wait"):
        client.extract_session(session, wait=False)
    assert client.extract_session(session) == []
    with pytest.raises(InvalidArgument, match="memory_extraction_config"):
        client.configure_session(session, memory_extraction_config={"events": {"tags": ["a=b"]}})
    with pytest.raises(InvalidArgument, match="unknown kind 'preference'"):
        client.configure_session(session, memory_policy={"memory_types": ["preference"]})
