"""What every request is, and those on files. HTTP, Python and the command line all validate through these classes.

Any other request stands beside the code that answers it. A null means the default, because clients of many versions
call the same routes. `request_fields` has the policy for fields that a request does not declare.
"""

import codecs
import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from viking_ray import limits
from viking_ray.errors import InvalidArgument, Unimplemented
from viking_ray.request_fields import ALWAYS_IGNORED_FIELDS, FieldCheck, UnsupportedField, merge_fields

_OBJECT = TypeAdapter(dict[str, Any])
# Python has other codecs too, such as punycode and unicode-escape, in which no file is saved.
_FILE_ENCODING = re.compile("ascii|utf-(8|16|32)|cp|iso|euc|gb|big5|koi8|shift_jis|tis|mac")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _comma_separated(value: Any) -> Any:
    if not isinstance(value, str):
        return _as_list(value)
    return [part.strip() for part in value.split(",", 1000) if part.strip()]  # No list may be that long.


def _refuse_increments(tags: list[str]) -> list[str]:
    for tag in tags:
        if re.fullmatch(r"[^=]*[^=+]\+=-?[0-9.]+", tag):
            raise ValueError(f"incrementing a tag, as in {tag!r}, is not available. Give key=value")
    return tags


def _check_encoding(name: str) -> str:
    with suppress(LookupError):
        if _FILE_ENCODING.match(codecs.lookup(name).name):
            return name
    raise ValueError("it is not a text encoding. Give one such as utf-16-le, cp1252 or gb18030")


def _check_cleared_tags(tags: list[str] | None, mode: str) -> None:
    if tags and mode == "clear":
        raise ValueError("clear removes every tag, and takes no tags. To keep some, give those with replace")


def has_too_many_values(body: bytes) -> bool:
    """A few bytes of JSON can become a hundred of objects, so they are counted before it is parsed."""
    if len(body) <= (most := limits.JSON_VALUES):
        return False
    between_strings = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * most)[::2]
    return sum(map(b"".join(between_strings).count, b",[{")) > most


Count = Annotated[int, Field(ge=0, le=limits.PAGE)]
Offset = Annotated[int, Field(ge=0, le=2**31)]
Hits = Annotated[int, Field(ge=0, le=limits.HITS)]
Content = Annotated[str, Field(max_length=limits.BODY_BYTES)]
Pattern = Annotated[str, Field(min_length=1, max_length=limits.PATTERN_CHARS)]
Patterns = Annotated[list[Pattern], Field(max_length=200), BeforeValidator(_comma_separated)]
Tag = Annotated[str, Field(min_length=1, max_length=256)]
Tags = Annotated[list[Tag], Field(max_length=100), BeforeValidator(_as_list)]
Strings = Annotated[list[str], Field(max_length=100), BeforeValidator(_as_list)]
AssignedTags = Annotated[Tags, AfterValidator(_refuse_increments)]
ProcessingMode = Literal["semantic_and_vectors", "vectors_only"]
TagMode = Literal["replace", "append", "clear"]
ContextType = Literal["memory", "resource", "skill"]
ContextTypes = Annotated[list[ContextType], Field(max_length=100), BeforeValidator(_comma_separated)]
Minutes = Annotated[float, Field(ge=0, le=10**7)]
Level = Annotated[int, Field(ge=0, le=2)]
Levels = Annotated[list[Level], Field(max_length=100), BeforeValidator(_comma_separated)]


class Request(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, str_max_length=limits.QUERY_CHARS, defer_build=True)

    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # Known clients send them; they do not affect the outcome.
    unsupported_fields: ClassVar[dict[str, UnsupportedField]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any, info: ValidationInfo) -> Any:
        """Also checks the names of the remaining fields."""
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        if not fields.keys() <= _get_accepted_names(cls):
            cls._check_undeclared_fields(fields, info.context)
        return fields

    @classmethod
    def _check_undeclared_fields(cls, fields: dict[str, Any], check: FieldCheck | None) -> None:
        if fields.get("acl"):
            raise Unimplemented("There are no ACLs. Leave acl out, and keep what is private under viking://~.")
        if check is None or cls.model_config.get("extra") == "allow":
            return
        for name, unsupported in cls.unsupported_fields.items():
            if name in fields and not unsupported.accepts(fields[name]):
                raise InvalidArgument(f"The field {name} is not available with this value. {unsupported.cure}")
        accepted_names = _get_accepted_names(cls) | cls.unsupported_fields.keys() | {"acl"}
        if unknown_names := [str(name) for name in fields if name not in accepted_names]:
            check.report_unknown(unknown_names, list(cls.model_fields))

    @classmethod
    def parse(
        cls,
        given: bytes | dict[str, Any],
        path_fields: dict[str, Any] | None = None,
        query_fields: dict[str, Any] | None = None,
        check: FieldCheck | None = None,
    ) -> Self:
        """`given` is the body. Without `check`, undeclared fields are dropped."""
        if isinstance(given, bytes) and has_too_many_values(given):
            raise InvalidArgument(
                f"The body is over the limit of {limits.JSON_VALUES:,} JSON values. Send it in parts."
            )
        try:
            if path_fields or query_fields:
                body_fields = _OBJECT.validate_json(given) if isinstance(given, bytes) else given
                given = merge_fields(body_fields, query_fields or {}, path_fields or {})
            if isinstance(given, bytes):
                return cls.model_validate_json(given, context=check)
            return cls.model_validate(given, context=check)
        except ValidationError as error:
            problems = [{"loc": list(e["loc"]), "message": e["msg"], "type": e["type"]} for e in error.errors()[:10]]
            causes = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors()[:10])
            raise InvalidArgument(f"Invalid request. {causes}.", validation_errors=problems) from None


@cache
def _get_accepted_names(request_type: type[Request]) -> frozenset[str]:
    return request_type.ignored_fields | ALWAYS_IGNORED_FIELDS | frozenset(request_type.model_fields)


class At(Request):
    uri: str


class Waiting(Request):
    wait: bool = Field(default=False, description="Answer only when the vectors are in place too.")
    timeout: float | None = Field(
        default=None, ge=0, description="Seconds to wait before answering 504. The work goes on."
    )


class Wait(Waiting):
    wait: bool = True


class Uploading(Request):
    temp_file_id: str = ""
    temp_path: str = Field(default="", description="The same as temp_file_id.")

    @model_validator(mode="after")
    def _check_single_upload(self) -> Self:
        if self.temp_path not in ("", self.upload):
            raise ValueError("temp_file_id and temp_path name different uploads. Give one of them")
        return self

    @property
    def upload(self) -> str:
        return self.temp_file_id or self.temp_path


class Listing(At):
    output: Literal["agent", "original"] = "agent"
    abs_limit: Count = 256
    show_all_hidden: bool = False
    node_limit: Count = 1000
    offset: Offset = 0
    limit: Count | None = None
    include_abstract: bool | None = None
    include_overview: bool = False
    overview_limit: Count = 4000
    tags: Tags = Field(default_factory=list)
    include_tags: bool = False
    extra_fields: Strings = Field(default_factory=list)


class Ls(Listing):
    simple: bool = False
    recursive: bool = False
    sort_by: Literal["name", "mtime"] = "name"
    sort_order: Literal["asc", "desc"] = "asc"


class Tree(Listing):
    level_limit: Count = 3
    directories_only: bool = False


class Read(At):
    offset: Offset = 0
    limit: int = Field(default=-1, ge=-1, le=2**31)
    raw: bool = Field(default=False, description="End a memory with a comment that names the messages it came from.")
    fill_secrets: bool = Field(default=True, description="Put the caller's secrets back into a skill's text.")
    with_meta: bool = Field(default=False, description="Answer with uri, content and timestamp_version.")


class Glob(Request):
    pattern: Pattern
    uri: str = "viking://"
    node_limit: Count = 256
    offset: Offset = 0
    tags: Tags = []
    extra_fields: Strings | None = None
    include_tags: bool = False


class Grep(At):
    unsupported_fields: ClassVar = {
        "files_with_matches": UnsupportedField("Take the URIs from matches."),
        "include_tags": UnsupportedField("Read a file's tags with attrs."),
    }

    pattern: Pattern
    case_insensitive: bool = False
    exclude_uri: str = ""
    node_limit: Count = 256
    offset: Count = 0
    level_limit: Count = limits.DEPTH
    before_context: int = Field(default=0, ge=0, le=100)
    after_context: int = Field(default=0, ge=0, le=100)
    tags: Tags = []


class Find(Request):
    query: str = Field(default="", max_length=limits.QUERY_CHARS)
    target_uri: Strings = Field(default_factory=list)  # Pydantic would deep-copy a literal for each request.
    limit: Hits = 10
    node_limit: Hits | None = None
    score_threshold: float = 0
    context_type: ContextTypes = Field(default_factory=list)
    level: Levels = Field(default_factory=list)
    tags: Tags = Field(default_factory=list)
    since: str = Field(default="", description="ISO 8601, or an age such as 30m, 2h or 7d.")
    until: str = ""
    time_field: Literal["updated_at", "created_at"] = "updated_at"
    filter: dict[str, Any] = Field(default_factory=dict)
    read_content: bool = False
    include_provenance: bool = Field(default=False, description="Also return the steps that retrieval took.")
    why: str = Field(default="", description="A file's URI. The answer says why it is a hit, or is not.")
    image_url: Content = ""

    @property
    def most(self) -> int:
        return self.limit if self.node_limit is None else self.node_limit


class Mkdir(At):
    description: str = Field(default="", max_length=4000)


class Remove(At, Waiting):
    recursive: bool = False


class Move(Request):
    from_uri: str
    to_uri: str


class Copy(Move):
    recursive: bool = False


class Link(Request):
    from_uri: str
    to_uris: Annotated[Strings, Field(min_length=1)]
    reason: str = Field(default="", max_length=500)


class Unlink(Move):
    pass


class SetTags(At):
    tags: AssignedTags = []
    mode: TagMode = "replace"
    recursive: bool = False

    @model_validator(mode="after")
    def _require_tags(self) -> Self:
        if self.mode != "clear" and "tags" not in self.model_fields_set:
            raise ValueError("give tags, or set mode to clear")
        _check_cleared_tags(self.tags, self.mode)
        return self


class Tagging(Request):
    tags: Tags | None = None
    tag_mode: TagMode = "replace"


class RequestedTagging(Tagging):
    """The tags of a write, an import or a reindex. An empty list keeps the entry's tags; only clear removes them."""

    tags: Annotated[AssignedTags, AfterValidator(lambda tags: tags or None)] | None = None

    @model_validator(mode="after")
    def _check_tag_mode(self) -> Self:
        _check_cleared_tags(self.tags, self.tag_mode)
        return self


class WriteOptions(Request):
    """The fields that a write and a batch of writes have in common."""

    ignored_fields: ClassVar = frozenset({"edit_source"})
    unsupported_fields: ClassVar = {
        "use_snapshot": UnsupportedField("There are no snapshots. Copy the file with cp first."),
        "defer_processing": UnsupportedField("Leave it out, and set wait to false."),
    }

    processing_mode: ProcessingMode | None = Field(
        default=None,
        description="With vectors_only, the file does not go to the LLM. It holds until it is given again.",
    )


class Operation(At, RequestedTagging, WriteOptions):
    content: Content | None = None
    content_base64: Content | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        default=None, description="Of the text in content_base64. By default it is detected."
    )
    mode: Literal["replace", "upsert", "create", "append"] = "replace"
    expected_sha256: str = ""
    expected_timestamp_version: int | None = Field(default=None, description="From a read with with_meta, or a write.")
    if_absent: bool = Field(default=False, description="If the file exists, leave it as it is.")

    @model_validator(mode="after")
    def _check_encoding_applies(self) -> Self:
        if self.encoding and (self.content_base64 is None or self.mode == "append"):
            raise ValueError("encoding is for a whole file in content_base64. An append keeps the file's encoding")
        return self


class Write(Operation, Waiting):
    content: Content


class BatchWrite(Wait, WriteOptions):
    root_uri: str
    operations: list[Operation] = Field(max_length=10_000)
    skip_conflicts: bool = False


class Reindex(At, Wait, RequestedTagging):
    unsupported_fields: ClassVar = {"dry_run": UnsupportedField("Call check_consistency to see what is missing.")}

    mode: ProcessingMode = "vectors_only"
    recursive: bool = True
    force: bool = Field(default=False, description="Do everything again, not only what failed.")
    regenerate: bool = Field(default=False, description="Write summaries again if their model or prompt has changed.")


class Selection(Request):
    """Which files of a source to take. Patterns are those of .gitignore."""

    ignore_dirs: Patterns = []
    include: Patterns = []
    exclude: Patterns = []
    keep_generated: bool = Field(default=False, description="Take vendored, generated and minified files too.")


class GitCredentials(Request):
    username: str = "oauth2"
    token: str = Field(repr=False)


class SourceArguments(Request):
    """The `args` of an import. Those of crawls and connectors are unknown here, and so refused."""

    branch: str = Field(default="", max_length=255)
    commit: str = Field(default="", max_length=255, description="It takes precedence over branch.")
    auth_config: GitCredentials | None = Field(default=None, description="For a repository at an HTTP or HTTPS URL.")


class Add(Selection, Uploading, Waiting, RequestedTagging):
    unsupported_fields: ClassVar = {
        "add_type": UnsupportedField("There are no connectors. Give the source's URL as path."),
        "internal_task": UnsupportedField("Every import is listed as a task. Leave it out."),
        "directly_upload_media": UnsupportedField("Originals are always stored. Leave it out.", default=True),
    }

    path: str = ""
    ref: str = Field(default="", max_length=255, description="Of a git repository: a branch, tag or commit.")
    args: SourceArguments | None = Field(default=None, exclude=True, description="OpenViking's git options.")
    source_name: str = ""
    to: str = ""
    parent: str = ""
    target: str = ""
    create_parent: bool = False
    strict: bool = Field(default=False, description="Import nothing if any file fails or is not text.")
    preserve_structure: bool = True
    reason: str = Field(default="", max_length=2000, description="Why it is added. It steers an LLM's summaries.")
    instruction: str = Field(default="", max_length=2000, description="How an LLM should summarise it.")
    processing_mode: ProcessingMode | None = Field(
        default=None, description="With vectors_only, none of it goes to the LLM. It holds until it is given again."
    )
    confirm_removal: bool = Field(
        default=False,
        description="Allow the removals that another source, a narrower filter or a vanished directory causes.",
    )
    watch_interval: Minutes = Field(default=0, description="Import it again after this many minutes, from now on.")
    is_active: bool = True

    @model_validator(mode="after")
    def _apply_args(self) -> Self:
        """Moves `args` into `ref` and `path`, which are all that an import reads."""
        args, self.args = self.args, None
        if args is None:
            return self
        if ref := args.commit or args.branch:
            if self.ref not in ("", ref):
                raise ValueError("ref and args name different revisions. Give one of them")
            self.ref = ref
        if credentials := args.auth_config:
            url = re.fullmatch(r"((?:git\+)?https?://)([^/@]+(?:/.*)?)", self.path)
            if url is None:
                raise ValueError("args.auth_config needs a path that is an HTTP or HTTPS URL without credentials")
            self.path = f"{url[1]}{quote(credentials.username, safe='')}:{quote(credentials.token, safe='')}@{url[2]}"
        return self


class Scale(Request):
    shards: int | None = Field(default=None, ge=1, le=limits.GROUPS, description="Groups that the shards are dealt to.")
    shard_replicas: int | None = Field(default=None, ge=1, le=limits.REPLICAS, description="Actors for each group.")
    hot: dict[str, Annotated[int, Field(ge=0, le=limits.REPLICAS)]] = Field(
        default={}, max_length=100, description="Replicas for the groups that hold each of these URIs. 0 ends that."
    )


class Quota(Request):
    """What one account may use. None is no limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)  # A misspelt limit must not pass for none.

    requests_per_second: float | None = Field(default=None, gt=0, le=10**9, description="On each gateway.")
    stored_bytes: int | None = Field(default=None, ge=0, lt=2**62, description="The sizes of its files, added up.")
    daily_tokens: int | None = Field(default=None, ge=0, lt=2**62, description="Of models, in any 24 hours.")
