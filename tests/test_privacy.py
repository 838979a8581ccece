"""Privacy configs."""

import json
import subprocess

import pytest
from conftest import COMMAND
from storage import holds

from viking_ray import limits
from viking_ray.errors import InvalidArgument, NotFound, PermissionDenied


def test_versions_merge_and_roll_back(client):
    name = ("skill", "météo & co")
    first = {"api_key": "one", "nested": {"big": 2**70, "none": None}}
    assert client.privacy_set(*name, first, labels={"env": "test"})["values"] == first
    assert client.privacy_set(*name, {"host": "two"}, change_reason="moved")["values"] == {"host": "two"}
    assert client.privacy_activate(*name, 1)["values"] == first
    meta = client.privacy_get(*name).meta
    assert (meta.active_version, meta.latest_version, meta.labels) == (1, 2, {"env": "test"})
    assert client.privacy_update(*name, {"api_key": "three"})["values"] == first | {"api_key": "three"}
    assert client.privacy_versions(*name) == [1, 2, 3] and client.privacy_version(*name, 2).change_reason == "moved"
    assert (client.privacy_categories(), client.privacy_keys("skill")) == (["skill"], [name[1]])
    for version in (0, -1, 4):
        with pytest.raises(NotFound):
            client.privacy_activate(*name, version)
    with pytest.raises(InvalidArgument, match="4 MiB"):
        client.privacy_update(*name, {"large": "x" * limits.PRIVACY_BYTES})
    assert client.privacy_get(*name).current.version == 3
    assert client.privacy_delete(*name).deleted and client.privacy_categories() == []
    with pytest.raises(NotFound):
        client.privacy_get(*name)


def test_a_secret_is_not_indexed_logged_or_sent_to_a_model(configured, provider, caplog):
    caplog.set_level("DEBUG")
    client = configured(provider.section("llm"), provider.section("embedding"))
    client.privacy_set("skill", "weather", {"token": "zebrafinch"})
    client.write("viking://~/skills/weather/SKILL.md", "Ask for the heron. {{ov_privacy:skill:weather:token}}")
    client.wait_processed()
    answers = [client.grep("viking://", "zebra.inch"), client.find("token"), client.tree(show_all_hidden=True)]
    assert "heron" in str(provider.calls) and "zebrafinch" not in f"{provider.calls}{answers}{caplog.text}"
    with pytest.raises(PermissionDenied, match="viking-ray privacy"):
        client.write("viking://~/privacy/token.md", "zebrafinch")


def test_the_commands_and_a_vacuum(tmp_path):
    def run(*arguments, given=b""):
        command = [COMMAND, *arguments, "--data", tmp_path]
        return subprocess.run(command, capture_output=True, input=given, check=True, start_new_session=True).stdout

    run("privacy", "set", "skill", "weather", "--embedder", "static", given='{"token": "zebrafinch"}'.encode("utf-16"))
    assert run("privacy", "set", "skill", "weather", "host", given=b"kestrel\n") == b"skill/weather is at version 2.\n"
    assert json.loads(run("privacy", "get", "skill", "weather")) == {"token": "zebrafinch", "host": "kestrel"}
    assert b"zebrafinch" not in run("privacy", "activate", "skill", "weather", "1", "--json")
    assert [line.split()[-1] for line in run("privacy", "versions", "skill", "weather").splitlines()] == [
        b"active",
        b"True",
        b"False",
    ]
    assert run("privacy", "ls") == b"skill/weather\n" and holds(tmp_path, "zebrafinch")
    run("privacy", "rm", "skill", "weather")
    run("vacuum")
    assert not holds(tmp_path, "zebrafinch")
