"""The tools, written once over the engine's operations. A method's docstring is what a model is told of it."""

# ruff: noqa: B006  The defaults only make the schemas: each call gets validated copies.

import base64
import inspect
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote

from pydantic import BeforeValidator, Field, WithJsonSchema, create_model

from viking_ray import uris as paths
from viking_ray.agents.editing import build_edit_operation
from viking_ray.errors import Conflict, InvalidArgument, NotFound, VikingError
from viking_ray.hooks.places import PERSONAL, Place
from viking_ray.hooks.projects import slug_of
from viking_ray.parsing.outline import prose_of, sentences, shorten
from viking_ray.parsing.text import text_of
from viking_ray.request_fields import FieldCheck
from viking_ray.requests import Content, ContextType, Hits, Levels, Offset, Request, Strings, Tags
from viking_ray.routes import PREFIX
from viking_ray.work.prompts import object_of

Call = Callable[[str, dict[str, Any]], Awaitable[Any]]
Effect = Literal["reads", "adds", "destroys"]
F = TypeVar("F", bound=Callable[..., Awaitable[str]])
PAGE_CHARS, PAGE_LINES, DOWNLOAD_BYTES, EDIT_ATTEMPTS, WAIT_SECONDS = 16_000, 1_000, 6_000, 10, 50
NOTHING = "Nothing found."
Said = Annotated[dict[str, str], BeforeValidator(lambda given: {"content": given} if type(given) is str else given)]
_SAID = WithJsonSchema(object_of(role={"type": "string", "enum": ["user", "assistant"]}, content={"type": "string"}))
Types = Annotated[list[ContextType], BeforeValidator(lambda given: [given] if type(given) is str else given)]
Messages = Annotated[list[Annotated[Said, _SAID]], Field(max_length=100)]


class Tool(NamedTuple):
    function: Callable[..., Awaitable[str]]
    arguments: type[Request]
    effect: Effect


TOOLS: dict[str, Tool] = {}


def tool(effect: Effect, name: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        _, *parameters = inspect.signature(function).parameters.values()
        fields: Any = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
        TOOLS[name or function.__name__] = Tool(function, create_model("Input", __base__=Request, **fields), effect)
        return function

    return register


class Tools:
    """For one caller. `place` says where they work, by the rules as they are when it is called."""

    def __init__(self, call: Call, place: Callable[[], Place] = Place) -> None:
        self._call, self.place = call, place
        self.shown: dict[str, None] = {}  # The URIs whose text was given, in order.

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        if not (known := TOOLS.get(name)):
            raise NotFound(f"There is no tool {name[:80]}. There are: {', '.join(TOOLS)}.")
        check = FieldCheck(changes_data=known.effect != "reads")
        text = await known.function(self, **dict(known.arguments.parse(arguments, check=check)))
        text = "".join(f"[Warning: {warning}]\n" for warning in check.warnings) + text
        most = PAGE_CHARS * 5 // 4  # A page leaves room for its URIs and for how to go on.
        return text if len(text) <= most else text[:most] + "\n[Cut short. Narrow the request, or lower its limit.]"

    async def call(self, operation: str, /, **fields: Any) -> Any:
        """A tool may hand over its `locals()`, of which two are never fields of an operation."""
        return await self._call(operation, {key: fields[key] for key in fields if key not in ("self", "min_score")})

    # fmt: off
    @tool("reads")
    async def find(self, query: str, target_uri: Strings = [], limit: Hits = 10, min_score: float = 0.35,
                   level: Levels = [], context_type: Types = [], read_content: bool = False) -> str:
        """Start here. Search memories, documents and skills by meaning and keywords. Each hit has a URI and an abstract
        (L0) or its best passage. Then read a directory for its overview (L1), and a file (L2) only if you need it."""
        return self._hits(await self.call("find", **locals(), score_threshold=min_score))

    @tool("reads")
    async def search(self, query: str, target_uri: Strings = [], limit: Hits = 10, min_score: float = -1,
                     level: Levels = [], context_type: Types = [], read_content: bool = False, session_id: str = "",
                     mode: Literal["list", "context"] = "list", max_tokens: Offset = 1600,
                     detail: Literal["auto", "full", "passages", "overview", "abstract"] = "auto",
                     purpose: Literal["", "chat", "coding"] = "", exclude_uris: Strings = [],
                     query_expansion: Literal["auto", "off"] = "auto") -> str:
        """As find, but the query is expanded, with a session's last turns if one is named. mode=context gives the most
        useful text within max_tokens, as detail, purpose and exclude_uris say. A negative min_score is the default."""
        fields = locals() | {"purpose": purpose or None}
        fields["score_threshold"] = min_score if min_score >= 0 else 0.35 if mode == "list" else None
        return self._hits(await self.call("search", **fields))

    @tool("destroys")
    async def add_resource(self, path: str = "", temp_file_id: str = "", to: str = "", parent: str = "",
                           description: str = "", tags: Tags = [], watch_interval: float = 0,
                           confirm_removal: bool = False) -> str:
        """Import a file, folder, URL, git repository or upload. `to` is its exact URI, and adding there again updates
        it. description says why it is added. watch_interval repeats the import after that many minutes.
        confirm_removal lets it remove or replace the files of an earlier import: set it only if the user agrees."""
        added = await self.call("add_resource", path=path, temp_file_id=temp_file_id, to=to, parent=parent,
                                reason=description, tags=tags or None, watch_interval=watch_interval,
                                confirm_removal=confirm_removal)
        kinds = ("failed", "conflict", "removed", "unsupported", "skipped")
        left = [file for kind in kinds for file in added["meta"][f"{kind}_files"]]
        return f"Added {added['root_uri']}. Files stored: {added['context_count']}, left out: {len(left)}." + "".join(
            f"\n{file['path']}: {file['reason']} ({file['status']})" for file in left[:10])

    @tool("reads")
    async def read(self, uris: Strings, offset: Offset = 0, limit: int = -1, column: Offset = 0) -> str:
        """A file's text (L2), or a directory's overview (L1). Prefer the overview, and the lines around a
        hit: offset and limit count lines. DIRECTORY/.abstract.md is the abstract (L0) alone. At most 10 URIs."""
        if not 0 < len(uris) <= 10:
            raise InvalidArgument("Give from 1 to 10 URIs.")
        pages = []
        for uri in uris:
            try:
                uri, text = await self._text(uri, offset, PAGE_LINES + 1)
                pages.append(self._show(uri, "", _page(text, offset, limit, column, PAGE_CHARS // len(uris))))
            except VikingError as error:
                if len(uris) == 1:
                    raise
                pages.append(f"{uri}\nNot read: {error}")
        return "\n\n".join(pages)

    @tool("reads", "list")
    async def ls(self, uri: str = "viking://", recursive: bool = False, offset: Offset = 0, limit: Hits = 50) -> str:
        """A directory's entries, each with its abstract (L0). Use it to choose what to read."""
        page = await self.call("ls", uri=uri, recursive=recursive, offset=offset, limit=limit, abs_limit=160)
        return _listed(map(_entry, page), page.has_more, f"Go on with offset={offset + limit}.")

    @tool("reads")
    async def tree(self, uri: str = "viking://", level_limit: Hits = 3) -> str:
        """The first 100 entries below a directory, with their abstracts (L0)."""
        page = await self.call("tree", uri=uri, level_limit=level_limit, node_limit=100, abs_limit=80)
        return _listed(map(_entry, page), page.has_more, "Lower level_limit, or name a subdirectory.")

    @tool("reads")
    async def grep(self, uri: str, pattern: str, case_insensitive: bool = False, node_limit: Hits = 10) -> str:
        """The lines below uri that match a regular expression. For exact names and strings; find is for meaning."""
        found = await self.call("grep", **locals())
        lines = (f"{each['uri']}:{each['line']}: {each['content']}" for each in found["matches"])
        return _listed(lines, found["has_more"], "Raise node_limit.")

    @tool("reads")
    async def glob(self, pattern: str, uri: str = "viking://", node_limit: Hits = 100) -> str:
        """The URIs below uri that match a pattern such as **/*.md."""
        found = await self.call("glob", **locals())
        return _listed(found["matches"], found["has_more"], "Raise node_limit.")

    @tool("destroys")
    async def write(self, uri: str, content: Content, mode: Literal["replace", "create", "append"] = "replace",
                    wait: bool = False) -> str:
        """Write a text file. It is found by keyword at once, and with wait by meaning too. For a fact, use remember."""
        written = await self.call("write", **locals(), timeout=WAIT_SECONDS)
        return f"Wrote {written['written_bytes']} bytes to {written['uri']}."

    @tool("destroys")
    async def edit(self, uri: str, old_string: Content, new_string: Content, replace_all: bool = False,
                   wait: bool = False) -> str:
        """Replace old_string in a text file. Without replace_all it must occur exactly once."""
        for _ in range(EDIT_ATTEMPTS):
            stored = await self.call("read", uri=uri, fill_secrets=False, with_meta=True)
            content = await self.call("download", uri=uri)
            operation, count = build_edit_operation(uri, content, stored["content"], old_string, new_string,
                                                    replace_all)
            operation["expected_timestamp_version"] = stored["timestamp_version"]
            with suppress(Conflict):
                await self.call("batch_write", root_uri=uri, operations=[operation], wait=wait, timeout=WAIT_SECONDS)
                return f"Replaced {count} in {uri}."
        raise Conflict(f"{uri} keeps changing, so it was not edited. Try again.")

    @tool("adds")
    async def remember(self, messages: Messages, project: str = "") -> str:
        """Keep facts, preferences or decisions for later sessions and other agents. Each sentence of a user message
        becomes a memory, so let each stand alone. project is the slug of the project that they hold for: by default
        the current one, if any, and * for everywhere. Preferences hold everywhere unless they say "this project"."""
        if unknown_names := [name for each in messages for name in each if name not in ("role", "content")]:
            FieldCheck(changes_data=True).report_unknown(unknown_names, ("role", "content"))
        facts = [each for each in messages if each.get("role", "user") == "user"] or messages
        said = [sentence for each in facts for sentence in sentences(each.get("content", ""))]
        # The rules keep whatever is asked for. On a line of its own, a sentence that looks pasted would be dropped.
        asked = ["Remember this:" + ("\n" if prose_of(each) == each else " ") + each for each in said]
        if len(asked) > 100:
            raise InvalidArgument("That is over 100 sentences. Give only the facts, or write it to a file.")
        session, place = {"session_id": f"remember-{uuid.uuid4().hex}"}, self.place()
        if project:  # What is personal stays so.
            place = place._replace(project="" if project == "*" else slug_of(project.removesuffix(PERSONAL), 90))
        await self.call("create_session", **session, **place.session_fields)
        try:
            await self.call("batch_add_messages", **session, messages=[{"role": "user", "content": t} for t in asked])
            made = await self.call("extract_session", **session, timeout=WAIT_SECONDS)
        finally:  # What was committed still becomes memory.
            await self.call("delete_session", **session)
        if not made:
            return "Nothing was stored: it is already known, or is not a statement. Give a new fact as a sentence."
        return "\n".join(["Stored:", *(f"{memory['uri']}: {memory['abstract']}" for memory in made)])

    @tool("destroys")
    async def forget(self, uri: str, recursive: bool = False) -> str:
        """Delete a memory or a file for good, or with recursive a whole directory. Do so only when the user asks."""
        await self.call("rm", uri=(found := await self.call("stat", uri=uri))["uri"], recursive=recursive)
        return f"Deleted {found['uri']}."

    @tool("destroys")
    async def add_skill(self, data: Content = "", path: str = "", target_uri: str = "") -> str:
        """Add a skill, or replace the one of its name, from the text of its SKILL.md (data) or from a folder or URL.
        It is private unless target_uri is viking://agent/skills."""
        added = await self.call("add_skill", data=data or None, path=path, target_uri=target_uri)
        return f"Added {added['root_uri']}."

    @tool("reads")
    async def convert_to_markdown(self, path: str = "", temp_file_id: str = "", offset: Offset = 0, limit: int = -1,
                                  column: Offset = 0) -> str:
        """One PDF, Office file, web page, table or notebook as Markdown, storing nothing. path is a file, a URL or a
        viking:// URI; temp_file_id is an upload, which is used up. offset and limit count lines."""
        text = await self.call("convert", path=path, temp_file_id=temp_file_id)
        return _page(_from_line(text, offset), offset, limit, column, PAGE_CHARS)

    @tool("reads")
    async def download(self, uri: str) -> str:
        """A small file's original bytes in base64, or where to fetch a larger one. For its text, use read."""
        if (size := (await self.call("stat", uri=uri))["size"]) > DOWNLOAD_BYTES:
            return f"{size:,} bytes are too many to show. Save them with GET {PREFIX}content/download?uri={quote(uri)}"
        return base64.b64encode(await self.call("download", uri=uri)).decode()

    @tool("reads")
    async def list_watches(self) -> str:
        """The imports that repeat."""
        line = "{to_uri} from {path} every {watch_interval:g} min, active: {is_active}"
        return _listed(map(line.format_map, (await self.call("list_watches"))["tasks"]), False, "")

    @tool("destroys")
    async def cancel_watch(self, to_uri: str) -> str:
        """Stop repeating the import at to_uri. What it imported stays."""
        await self.call("delete_watch", to_uri=to_uri)
        return f"{to_uri} is no longer watched."

    @tool("reads")
    async def health(self) -> str:
        """Whether the store answers, and as which user."""
        status = await self.call("get_status")
        return f"Healthy. User: {status['user']}. Passages still to embed: {status.get('pending_passages', 0)}."
    # fmt: on

    async def _text(self, uri: str, offset: int = 0, limit: int = -1) -> tuple[str, str]:
        """With its full URI. A skill is given as it is stored, since `read` would fill its secrets in."""
        uri = (entry := await self.call("stat", uri=uri))["uri"]
        if entry["isDir"]:
            return uri, _from_line(await self.call("overview", uri=uri), offset)
        if paths.context_type(paths.parse(uri)) != "skill":
            return uri, await self.call("read", uri=uri, offset=offset, limit=limit)
        if (text := text_of(await self.call("download", uri=uri))) is None:
            raise InvalidArgument(f"{uri} is not text. Use convert_to_markdown or download.")
        return uri, _from_line(text, offset)

    def _hits(self, found: dict[str, Any]) -> str:
        hits = [hit for group in ("memories", "resources", "skills") for hit in found.get(group, ())]
        shown = [self._show(entry["uri"], "", entry["text"]) for entry in found.get("entries", ())]
        for hit in sorted(hits, key=lambda hit: -hit["score"]):
            passage = hit.get("passage") if hit["context_type"] != "memory" else None
            brief = shorten(passage["text"] if passage else hit["overview"] or hit["abstract"], 500)
            text = shorten(hit.get("content") or brief, PAGE_CHARS // len(hits))
            lines = f", lines {passage['start_line']}-{passage['end_line']}" if passage else ""
            shown.append(self._show(hit["uri"], f" ({hit['score']:.2f}{lines})", text))
        return "\n\n".join(shown) or NOTHING

    def _show(self, uri: str, note: str, text: str) -> str:
        self.shown[uri] = None
        return f"{uri}{note}\n{text.rstrip()}"


def _entry(entry: dict[str, Any]) -> str:
    return f"{entry['uri']}{'/' * entry['isDir']}  {' '.join(entry['abstract'].split())}".rstrip()


def _listed(lines: Iterable[str], has_more: bool, cure: str) -> str:
    return "\n".join([*lines, *[f"[There is more. {cure}]"] * has_more]) or NOTHING


def _from_line(text: str, offset: int) -> str:
    return "".join(text.split("\n", offset)[offset:])


def _page(text: str, offset: int, limit: int, column: int, room: int) -> str:
    """`text` begins at line `offset`. It is cut after a line, unless the first one alone is too long."""
    count = min(limit, PAGE_LINES) if limit > 0 else PAGE_LINES
    page = "".join(re.findall(".*\n?", text[column : column + room])[:count])
    if column + len(page) >= len(text):
        return page or "[There is no text here.]"
    if lines := page.count("\n"):
        return f"{page.rpartition(chr(10))[0]}\n[There is more. Go on with offset={offset + lines}.]"
    return f"{page}\n[There is more. Go on with offset={offset}, column={column + len(page)}.]"
