"""Whom OpenClaw's plugin gives the owner's memory. The contexts have the fields that OpenClaw 2026.9.6 sends."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from viking_ray import connecting
from viking_ray.hooks.events import parse

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="It needs Node.js.")

OWNERS = {"commands": {"ownerAllowFrom": ["telegram:111", "slack:U1"]}}
GROUPS_IN_MAIN = OWNERS | {"session": {"groupScope": "main"}}
GLOBAL_SESSION = OWNERS | {"session": {"scope": "global"}}
BOUND_GROUP = OWNERS | {"bindings": [{"agentId": "main", "session": {"groupScope": "main"}}]}
SCRIPT = """
    const { default: plugin } = await import(process.argv[1]);
    const [config, calls, command] = JSON.parse(process.argv[2]), handlers = {}, results = [];
    plugin.register({ config, pluginConfig: { command }, on: (name, handler) => (handlers[name] = handler) });
    for (const [name, event, context] of calls) results.push(await handlers[name](event, context));
    console.log(JSON.stringify(results));
"""


def call_handlers(config, *calls, command=("cat",)):
    """With `cat` as the hook command, each handler returns the payload that it sent."""
    plugin = Path(connecting.__file__).parent / "openclaw/index.mjs"
    node = ["node", "--input-type=module", "-e", SCRIPT, plugin.as_uri(), json.dumps([config, calls, command])]
    return json.loads(subprocess.check_output(node))


def make_context(channel=None, sender_id=None, chat_id=None, session_key="agent:main:main", trigger="user"):
    fields = {"channel": channel, "senderId": sender_id, "chatId": chat_id, "sessionKey": session_key}
    return {"runId": "r", "sessionId": "s", "trigger": trigger} | {
        name: fields[name] for name in fields if fields[name]
    }


@pytest.mark.parametrize(
    ("config", "context", "is_captured"),
    [
        ({}, make_context(), True),
        ({}, make_context("webchat", "cli"), True),
        (OWNERS, make_context("telegram", "111", "111"), True),
        (OWNERS, make_context("slack", "U1", "D7"), True),
        (GROUPS_IN_MAIN, make_context("telegram", "111", "111"), True),
        (GROUPS_IN_MAIN, make_context("slack", "U1", "D7", "agent:main:slack:direct:u1"), True),
        # Other senders.
        ({}, make_context("telegram", "111", "111"), False),
        ({"commands": {"ownerAllowFrom": ["*", "telegram:*"]}}, make_context("telegram", "222", "222"), False),
        (OWNERS, make_context("telegram", "222", "222"), False),
        (OWNERS, make_context("telegram", "222", "222", "agent:main:telegram:direct:222"), False),
        (OWNERS, make_context("discord", "111", "111"), False),
        (OWNERS, make_context("telegram"), False),
        (OWNERS, make_context(sender_id="222"), False),
        (GROUPS_IN_MAIN, make_context("telegram", "222", "-100"), False),
        (GLOBAL_SESSION, make_context("telegram", "222", "-100", "global"), False),
        ({"gateway": {"roles": {"default": "guest"}}}, make_context("webchat"), False),
        ({"gateway": {"auth": {"mode": "trusted-proxy"}}}, make_context("webchat"), False),
        # The owner, where others read the answer.
        (OWNERS, make_context("telegram", "111", "-100", "agent:main:telegram:group:-100"), False),
        (GROUPS_IN_MAIN, make_context("telegram", "111", "-100"), False),
        (GLOBAL_SESSION, make_context("telegram", "111", "-100", "global"), False),
        (BOUND_GROUP, make_context("telegram", "111", "-100"), False),
    ],
)
def test_only_the_owners_direct_conversations_are_recalled_and_captured(config, context, is_captured):
    answer = {"success": True, "messages": [{"role": "assistant", "content": "Yes."}]}
    payloads = call_handlers(
        config,
        ("before_prompt_build", {"prompt": "Tabs?"}, context),
        ("agent_end", answer, context),
        ("agent_end", answer, {"runId": "r", "sessionId": "s"}),  # A context without a channel changes nothing.
    )
    texts = [event.text for payload in payloads if (event := parse("openclaw", payload))]
    assert texts == (["Tabs?", "Yes.", "Yes."] if is_captured else [])


def test_the_answer_is_captured_after_a_nested_tool_call():
    messages = [{"role": "assistant", "content": "Yes."}, {"role": "custom", "content": "{}"}]
    (payload,) = call_handlers({}, ("agent_end", {"success": True, "messages": messages}, make_context()))
    assert parse("openclaw", payload).text == "Yes."


@pytest.mark.parametrize(
    ("tool_name", "context", "sender_is_owner", "is_blocked"),
    [
        ("viking-ray__find", make_context("telegram", "111", "111"), None, False),
        ("viking-ray__find", make_context("telegram"), True, False),  # The terminal, in a chat's session.
        ("viking-ray__find", make_context(trigger="cron"), False, False),
        ("web_search", make_context("telegram", "222", "222"), False, False),
        ("viking-ray__find", make_context("telegram", "222", "222"), False, True),
        ("viking-ray__find", make_context("webchat"), False, True),
        ("viking-ray__remember", make_context(trigger="heartbeat"), None, True),
        ("mcp__viking_ray__read", make_context("telegram", "222", "-100"), None, True),
    ],
)
def test_only_the_owner_may_call_the_tools(tool_name, context, sender_is_owner, is_blocked):
    *_, decision, in_unknown_run = call_handlers(
        OWNERS,
        ("before_prompt_build", {"prompt": "Hi."}, context),
        ("before_agent_run", {"senderIsOwner": sender_is_owner}, context),
        ("before_tool_call", {"toolName": tool_name}, {"runId": "r", "sessionId": "s"}),
        ("before_tool_call", {"toolName": "viking-ray__find"}, {"runId": "another", "sessionId": "s"}),
    )
    assert bool(decision and decision["block"]) == is_blocked and in_unknown_run["block"]
