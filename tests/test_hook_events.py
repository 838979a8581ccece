"""Hook payloads as the real clients send them, less the fields that nothing reads."""

import json
import re

import pytest

from viking_ray import limits, tokens
from viking_ray.errors import FailedPrecondition
from viking_ray.hooks import pastes, recall, spool
from viking_ray.hooks.events import parse, reply

NOTIFICATION = (
    "<task-notification>\n<task-id>a14f</task-id>\n<result>I always use spaces.</result>\n</task-notification>"
)
WITH_FILE = "See @a.md\n--- Content from referenced files ---\nContent from @a.md:\n# A\n\n--- End of content ---"
OWNER = {"sender_is_owner": True}


def payload(name, **fields):
    return {"session_id": "s", "cwd": "/project", "hook_event_name": name, **fields}


@pytest.mark.parametrize(
    ("client", "sent", "kind", "text"),
    [
        ("claude-code", payload("UserPromptSubmit", prompt="Tabs?"), "prompt", "Tabs?"),
        ("claude-code", payload("UserPromptSubmit", prompt="<b> or <i>?", source="sdk"), "prompt", "<b> or <i>?"),
        ("claude-code", payload("Stop", stop_hook_active=False, last_assistant_message="Yes."), "answer", "Yes."),
        ("claude-code", payload("PreCompact", trigger="manual", custom_instructions=None), "compact", ""),
        ("codex", payload("PreCompact", trigger="auto"), "compact", ""),
        ("codex", payload("SessionEnd", reason="other"), "end", ""),
        ("gemini", payload("BeforeAgent", prompt=WITH_FILE), "prompt", "See @a.md"),
        ("gemini", payload("BeforeAgent", prompt="<hook_context>On main.</hook_context>\n\nTabs?"), "prompt", "Tabs?"),
        ("gemini", payload("AfterAgent", prompt="Tabs?", prompt_response="Yes."), "answer", "Yes."),
        ("gemini", payload("PreCompress", trigger="manual"), "compact", ""),
    ],
)
def test_events(client, sent, kind, text):
    assert parse(client, sent) == (kind, "s", "/project", text)


@pytest.mark.parametrize(
    ("client", "sent"),
    [
        ("claude-code", payload("UserPromptSubmit", prompt=NOTIFICATION)),
        ("claude-code", payload("UserPromptSubmit", prompt="Check the build.", source="loop_wakeup")),
        ("claude-code", payload("SubagentStop", last_assistant_message="Yes.")),
        ("codex", payload("UserPromptSubmit", prompt="Use spaces.", agent_id="a")),
        ("codex", payload("UserPromptSubmit", prompt=["Tabs?"])),
        ("codex", payload("Stop", last_assistant_message=None)),
        ("codex", payload("SessionEnd", session_id=None)),
        ("gemini", payload("AfterAgent", prompt="Tabs?", prompt_response="[no response text]")),
        ("gemini", payload("PreCompress", trigger="auto")),
        (
            "openclaw",
            payload("before_prompt_build", prompt="Hi", session_key="agent:main:telegram:group:-100", **OWNER),
        ),
        ("openclaw", payload("before_prompt_build", prompt="Hi", session_key="agent:main:subagent:1", **OWNER)),
        ("openclaw", payload("before_prompt_build", prompt="Hi", session_key="global", sender_is_owner=False)),
    ],
)
def test_what_is_not_the_users_conversation_is_ignored(client, sent):
    assert parse(client, sent) is None


def test_replies():
    added = {"hookEventName": "BeforeAgent", "additionalContext": "é"}
    assert json.loads(reply("gemini", payload("BeforeAgent"), "é")) == {"hookSpecificOutput": added}
    assert json.loads(reply("openclaw", payload("before_prompt_build"), "é")) == {"prependContext": "é"}
    assert reply("codex", payload("Stop"), "") == "{}"
    assert reply("claude-code", payload("PreCompact"), "", "The disk is full.") == ""


def test_an_outdated_openclaw_plugin_gets_no_memory():
    with pytest.raises(FailedPrecondition, match="connect openclaw"):
        parse("openclaw", payload("before_prompt_build", prompt="Hi", session_key="agent:main:main"))


@pytest.mark.parametrize("client", ["claude-code", "codex"])
@pytest.mark.parametrize("character", ["a", "鷺", "🦦"])
def test_the_largest_context_fits_the_clients_limit(client, character):
    rendered = character * (recall.CLIENT_MAX_TOKENS[client] * 1000 // tokens.count(character * 1000))
    assert len(recall.format_context(client, {"rendered": rendered}).encode()) <= 10_000


def wrap_paste(paste_id, text):
    return f'<pasted_content id="{paste_id}">\n{text}\n</pasted_content id="{paste_id}">'


@pytest.mark.parametrize(
    "line_counts",  # Of typed text and pastes, in turn.
    [(1, 20_000, 1), (1, 8000, 1, 8000, 1), (9000, 9000, 0), (0, 9000, 9000), (9000, 1, 9000), (1, *(700, 1) * 30)],
)
def test_shortening_a_capture_keeps_pasted_text_between_its_markers(line_counts):
    parts = [
        wrap_paste(index, "PASTED line.\n" * count) if index % 2 else "typed words.\n" * count
        for index, count in enumerate(line_counts)
    ]
    prompt = "\n".join(parts)
    shortened = spool.cleaned(prompt)
    marker_line = re.compile(r"^</?pasted_content .*>$", re.MULTILINE)
    assert marker_line.findall(shortened) == marker_line.findall(prompt)
    assert len(shortened) < spool.MESSAGE_CHARS + 100 * len(parts) < len(prompt)
    outside = re.sub(r"(?s)<pasted_content .*?</pasted_content ", "", shortened)
    assert "PASTED" not in outside and outside.count("typed") == shortened.count("typed")
    if sum(line_counts[::2]) < 100:
        assert shortened.count("typed words.") == prompt.count("typed words.")


def test_masking_leaves_the_markers_of_a_paste():
    prompt = wrap_paste("1", "-----BEGIN PRIVATE KEY-----\n" + "Z9" * 32) + "\nWhy is it invalid?"
    _, paste, typed = pastes.split_segments(spool.cleaned(prompt))
    assert "Z9" not in paste.text and paste.closing_marker and typed.text == "\nWhy is it invalid?"


def test_the_query_starts_with_the_typed_text():
    query = recall.build_query(wrap_paste("1", "log " * limits.QUERY_CHARS) + "\nWhich port?")
    assert query.startswith("Which port?\nlog log") and len(query) == limits.QUERY_CHARS
