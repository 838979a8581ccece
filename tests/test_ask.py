"""`viking-ray ask`, with no LLM and with a scripted one."""

import json

import pytest
from click.testing import CliRunner
from gateway import Gateway

from viking_ray.agents.asking import STEPS
from viking_ray.cli import main
from viking_ray.hooks.home import Home

TIDES, LAMP = "viking://resources/sea/high tides.md", "viking://resources/sea/lamp.md"
PASSAGE, QUESTION = "I prefer the spring tide, which floods the harbour steps.", "Which tide floods the harbour steps?"


@pytest.fixture
def alice(tmp_path, monkeypatch):
    with Gateway(tmp_path / "store") as gateway:
        (client,) = gateway.account("acme", "alice")
        client.write(TIDES, PASSAGE, wait=True)
        client.write(LAMP, "Paraffin fuels it. " * 2000, wait=True)
        monkeypatch.setenv("OPENVIKING_URL", gateway.url)
        monkeypatch.setenv("OPENVIKING_API_KEY", client.key)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        yield client


def ask(*arguments, **options):
    result = CliRunner().invoke(main, ["ask", *arguments], catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def scripted(provider, tmp_path):
    def scripted(*replies):
        """The last reply repeats."""
        script = [json.dumps({"action": each[0], "text": each[1]}) if type(each) is tuple else each for each in replies]
        provider.calls.clear()
        provider.fault = lambda route, body: script[min(len(provider.calls), len(script)) - 1]
        (tmp_path / "llm.toml").write_text(provider.section("llm"))
        return ask(QUESTION, "--config", tmp_path / "llm.toml")

    return scripted


def test_with_no_llm_a_chat_prints_passages_and_learns_only_from_the_user(alice):
    printed = ask(input=f"{QUESTION}\n\nI prefer metric units.\n").stdout
    assert printed.startswith(f"{TIDES}\n{PASSAGE}\n")
    alice.wait_processed()
    assert [hit.abstract.strip() for hit in alice.find("prefer", context_type="memory", level=2).memories] == [
        "I prefer metric units."
    ]
    archived = alice.get_session_archive("viking-ray-ask", "archive_001").messages
    assert QUESTION in str(archived) and TIDES in str(archived) and PASSAGE not in str(archived)
    assert "sessions/" not in ask(QUESTION).stdout


def test_an_llm_reads_and_cites_only_what_it_was_shown(alice, provider, scripted):
    answer = f"The spring tide ({TIDES}). See {LAMP}, {LAMP}.bak and viking://resources/made-up.md."
    printed = scripted(("read", "viking://resources/none"), ("read", LAMP), ("answer", answer)).stdout
    unread = "[a source that was not read]"
    assert printed == f"The spring tide ({TIDES}). See {LAMP}, {unread} and {unread}.\n"
    first, second, third = provider.prompts
    assert PASSAGE in first and "failed" in second and "Paraffin" in third and len(third) < 20_000
    assert "The spring tide" in str(alice.get_session_archive("viking-ray-ask", "archive_001").messages)
    assert TIDES in scripted(("answer", "The spring tide.")).stdout.partition("It cites nothing")[2]


def test_an_llm_that_fails_leaves_the_passages(alice, scripted):
    for reply in (401, 400, "", "[" * 5000):
        result = scripted(reply)
        assert result.stdout.startswith(f"{TIDES}\n{PASSAGE}") and "gave no answer" in result.stderr


def test_an_llm_that_dithers_or_writes_no_json_is_asked_for_plain_text(alice, provider, scripted):
    for steps in ([("search", "tide")] * (STEPS - 1), ["action: read"], [("forget", TIDES)]):
        assert scripted(*steps, f"See {TIDES}").stdout == f"See {TIDES}\n"
        assert "JSON" not in str(provider.calls[-1]) and len(provider.calls) == len(steps) + 1


def test_a_project_that_becomes_personal_learns_as_one(alice, tmp_path, monkeypatch):
    (diary := tmp_path / "diary").mkdir()
    (diary / "AGENTS.md").touch()
    monkeypatch.chdir(diary)
    monkeypatch.setattr(Home, "default", lambda: Home(tmp_path))
    ask(QUESTION)
    Home(tmp_path).rules.write_text(f'[folders."{diary}"]\npersonal = true')
    ask("I am allergic to peanuts.")
    alice.wait_processed()
    assert "/memories/personal/" in alice.find("peanuts", context_type="memory", level=2).memories[0].uri


def test_truncated_answer_is_retried_and_never_shown(alice, scripted):
    truncated = {"choices": [{"message": {"content": '{"action": "answer", "text": "Neap'}, "finish_reason": "length"}]}
    assert scripted(truncated, ("answer", f"Spring tides. {TIDES}")).stdout.startswith("Spring tides.")
    result = scripted(truncated)
    assert "cut off" in result.stderr and "Neap" not in result.stdout and PASSAGE in result.stdout


def test_llm_receives_no_token_and_no_credential_file(alice, scripted, provider):
    token = "ghp_" + "a1" * 18
    alice.write("viking://resources/sea/deploy.md", f"Deploy with {token}.")
    alice.write("viking://resources/sea/.netrc", "machine sea login ada password swordfish")
    scripted(
        ("read", "viking://resources/sea/deploy.md"), ("read", "viking://resources/sea/.netrc"), ("answer", "Done.")
    )
    sent = str(provider.calls)
    assert "Deploy with [secret]" in sent and token not in sent and "swordfish" not in sent
