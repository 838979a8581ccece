"""Which messages give a memory, and which replace one. The cases in memory_statements.json are model-labelled."""

import json
import uuid
from pathlib import Path

import pytest

from viking_ray import SyncOpenViking
from viking_ray.memory import rules
from viking_ray.store.records import Turn

CASES = json.loads(Path(__file__).with_name("memory_statements.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def embedded_client(tmp_path_factory):
    with SyncOpenViking(tmp_path_factory.mktemp("statements"), embedder="static") as client:
        yield client


def extract_texts(message):
    candidates = rules.candidates([Turn(0, "m", "user", "", 0, "2026-03-03", message)])
    return [candidate.text for candidate in candidates if not candidate.replaces_only]


def commit_in_turn(client, *messages):
    """Commit each message as a new peer's, and return that peer's memories after each."""
    peer_id, snapshots = uuid.uuid4().hex, []
    for message in messages:
        client.add_message(peer_id, "user", message, peer_id=peer_id)
        client.extract_session(peer_id)
        snapshots.append({client.read(uri) for uri in client.glob("**/*.md", f"viking://~/peers/{peer_id}").matches})
    client.delete_session(peer_id)
    return snapshots


@pytest.mark.parametrize("message", CASES["no_memory"])
def test_foreign_text_or_one_time_request_gives_no_memory(message):
    assert extract_texts(message) == []


@pytest.mark.parametrize(("message", "expected"), CASES["own_statement"])
def test_own_statement_is_kept(message, expected):
    assert any(expected in text for text in extract_texts(message))


@pytest.mark.parametrize(("first", "second"), CASES["both_stay"])
def test_statement_that_corrects_nothing_replaces_nothing(embedded_client, first, second):
    before, after = commit_in_turn(embedded_client, first, second)
    assert before <= after


@pytest.mark.parametrize(("first", "second"), CASES["replaced"])
def test_correction_retraction_or_single_value_replaces(embedded_client, first, second):
    before, after = commit_in_turn(embedded_client, first, second)
    assert after and not before & after
