"""What each client tells a hook, and what it accepts back. Every hook imports this, so it imports little."""

import json
import re
from typing import Any, Literal, NamedTuple, get_args

from viking_ray.errors import FailedPrecondition

Kind = Literal["prompt", "answer", "compact", "end"]
_NAMES = {
    "claude-code": "UserPromptSubmit Stop PreCompact SessionEnd",
    "codex": "UserPromptSubmit Stop PreCompact SessionEnd",
    "gemini": "BeforeAgent AfterAgent PreCompress SessionEnd",
    "openclaw": "before_prompt_build agent_end before_compaction session_end",
}
EVENTS = {client: dict(zip(names.split(), get_args(Kind), strict=True)) for client, names in _NAMES.items()}
# Claude Code does not always name a prompt's source. Gemini CLI adds hooks' output.
_NOT_TYPED = re.compile(
    r"\A\s*<(task-notification|teammate-message|cross-session-message|channel source)\b.*"
    r"|\A<hook_context>.*?</hook_context>",
    re.DOTALL,
)
_REFERENCED_FILES = "\n--- Content from referenced files ---"  # Gemini CLI appends the files named with @.
_NOT_THE_USERS = re.compile(":(group|channel|subagent|cron|hook):|incognito-")  # In OpenClaw's session keys.


class Event(NamedTuple):
    kind: Kind
    session: str
    folder: str
    text: str


def parse(client: str, payload: dict[str, Any]) -> Event | None:
    """None for an event that is not about the user's own conversation, or that has nothing to say."""
    field = {name: value for name, value in payload.items() if isinstance(value, str)}.get
    kind, session, text = EVENTS[client].get(field("hook_event_name", "")), field("session_id"), ""
    if not kind or not session or field("agent_id") or _NOT_THE_USERS.search(field("session_key", "")):
        return None
    if field("source", "user") not in ("user", "sdk", "external_user"):
        return None
    if (client, kind, field("trigger")) == ("gemini", "compact", "auto"):
        return None  # It fires before every model call, whether or not anything is compressed.
    if client == "openclaw" and kind in ("prompt", "answer"):
        if "sender_is_owner" not in payload:
            raise FailedPrecondition("OpenClaw's copy of the plugin is out of date. Run `viking-ray connect openclaw`.")
        if payload["sender_is_owner"] is not True:
            return None
    if kind == "prompt":
        text = _NOT_TYPED.sub("", field("prompt", ""))
        if client == "gemini":
            text = text.partition(_REFERENCED_FILES)[0]
        text = text.strip()
    elif kind == "answer":
        text = field("last_assistant_message") or field("prompt_response", "").removeprefix("[no response text]")
    return Event(kind, session, field("cwd", ""), text) if text.strip() or kind in ("compact", "end") else None


def reply(client: str, payload: dict[str, Any], context: str, warning: str = "") -> str:
    """What the hook prints. `context` is for the model, and only a prompt's hook has it. `warning` is for the user."""
    event_name = payload.get("hook_event_name")
    if (client, event_name) == ("claude-code", "PreCompact"):
        return ""  # Claude Code adds any output, even {}, to the instructions for the summary.
    if client == "openclaw":
        return json.dumps({"prependContext": context} if context else {})
    output: dict[str, Any] = {}
    if context:
        output["hookSpecificOutput"] = {"hookEventName": event_name, "additionalContext": context}
    if warning:
        output["systemMessage"] = warning
    return json.dumps(output)
