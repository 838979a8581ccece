"""What each operation on sessions takes."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, TypeAdapter, model_validator

from viking_ray import limits, uris
from viking_ray.request_fields import UnsupportedField
from viking_ray.requests import Content, Offset, Request, Strings, Wait, Waiting


def _a_name(name: str) -> str:
    if uris.usable_name(name) != name or name == "-":
        raise ValueError("it must be one name of a URI: no slash, and at most 255 bytes")
    return name


def _in_range(time: datetime) -> datetime:
    if not 1900 <= time.year < 3000:
        raise ValueError("its year must be from 1900 to 2999")
    return time


# A JsonValue field takes the string limit of the outermost request, so it is validated by an adapter of its own.
_JSON_ADAPTER = TypeAdapter[JsonValue](JsonValue, config=ConfigDict(allow_inf_nan=False, defer_build=True))
AnyJson = Annotated[Any, AfterValidator(lambda value: _JSON_ADAPTER.validate_python(value))]
Name = Annotated[str, AfterValidator(_a_name)]
Project = Literal[""] | Annotated[Name, Field(max_length=100)]
Sequence = Annotated[int, Field(ge=0, lt=2**63)]


class Part(Request):
    model_config = ConfigDict(extra="allow", str_max_length=limits.BODY_BYTES)  # It is given back as it came.
    __pydantic_extra__: dict[str, AnyJson] = Field(init=False)

    type: str = Field(default="text", max_length=40, description="text, context or tool.")
    text: str = ""
    uri: str = ""
    tool_name: str = ""
    tool_status: str = Field(default="", description="error marks a call that failed.")
    tool_input: AnyJson = None
    tool_output: AnyJson = None


class Message(Request):
    ignored_fields: ClassVar = frozenset({"message_kind", "source_message_ids"})  # Labels of the sender's own.

    role: Literal["user", "assistant", "system", "tool"]
    content: Content | None = None
    parts: list[Part] | None = Field(default=None, max_length=1000)
    peer_id: Literal[""] | Name = Field(default="", description="Who said it, if not the user. It is their memory.")
    created_at: Annotated[datetime, AfterValidator(_in_range)] | None = None
    turn_id: str = Field(default="", max_length=255)
    sequence: Sequence = Field(
        default=0, description="Its position in the session. A message that is sent again is stored once."
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.parts is None:
            raise ValueError("a message needs content or parts")
        return self


class AutoCommit(Request):
    """0 turns a trigger off."""

    pending_token_threshold: Offset = 0
    message_count_threshold: Offset = 0
    idle_timeout_seconds: Offset = 0
    keep_recent_count: Offset = 0
    min_commit_interval_seconds: Offset = 0


class Switch(Request):
    enabled: bool = True


class MemoryPolicy(Request):
    self: Switch = Field(default=Switch(), description="Whether the user's and the agent's memories are made.")
    peer: Switch = Switch()
    memory_types: Strings | None = Field(default=None, description="The only kinds to make.")


class Session(Request):
    session_id: Name


class GetSession(Session):
    auto_create: bool = False


class Configure(Session):
    unsupported_fields: ClassVar = {
        "memory_extraction_config": UnsupportedField("Choose the kinds of memory with memory_policy.")
    }

    auto_commit_policy: AutoCommit | None = Field(default=None, description="An explicit null turns it off.")
    memory_policy: MemoryPolicy | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_null_policy(cls, fields: Any, handler: Callable[[Any], Self]) -> Self:
        """Any other null means the default, and is dropped. This one stays in `model_fields_set`."""
        request = handler(fields)
        if isinstance(fields, dict) and "auto_commit_policy" in fields:
            request.model_fields_set.add("auto_commit_policy")
        return request


class NewSession(Configure):
    session_id: Literal[""] | Name = ""
    project: Project = Field(default="", description="What is learned of it stays with it.")
    personal: bool = Field(default=False, description="What is learned of the user goes under memories/personal.")


class AddMessage(Session, Message):
    pass


class AddMessages(Session):
    messages: list[Message] = Field(max_length=10_000)


class Context(Session):
    token_budget: Offset = 128_000


class Commit(Session, Waiting):
    ignored_fields: ClassVar = frozenset({"enable_working_memory"})  # Every archive has a digest, which costs no call.
    unsupported_fields: ClassVar = {
        "retained_message_token_budget": UnsupportedField("Bound what stays live with keep_recent_turn_count."),
        "min_raw_tail_steps": UnsupportedField("Whole turns stay live. Use keep_recent_turn_count."),
        "extraction_metadata": UnsupportedField("Tag the memories afterwards, with set_tags."),
    }

    keep_recent_count: Offset = 0
    reset_context: bool = Field(default=False, description="Leave the archives so far out of the session's context.")
    retention_mode: Literal["turn_budget"] | None = Field(default=None, description="Needs keep_recent_turn_count.")
    keep_recent_turn_count: Offset = Field(default=0, description="So many turns stay live, each with its replies.")

    @model_validator(mode="after")
    def _check_turn_budget(self) -> Self:
        if self.retention_mode and "keep_recent_turn_count" not in self.model_fields_set:
            raise ValueError("retention_mode turn_budget needs keep_recent_turn_count")
        return self


class Extract(Session, Wait):
    wait: Literal[True] = Field(default=True, description="It always waits. commit_session does not.")


class Archive(Session):
    archive_id: Name


class Used(Session):
    contexts: list[str] = Field(default=[], max_length=1000)
    skill: dict[str, AnyJson] = Field(default={})


class MemoryStats(Request):
    category: str = ""
