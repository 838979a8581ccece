"""How the Python client reaches an engine: in its own process, or over HTTP."""

import asyncio
import os
import shutil
import tempfile
import warnings
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from viking_ray import uris
from viking_ray.errors import InvalidArgument, NotFound, Unavailable, UnknownFieldWarning, VikingError
from viking_ray.request_fields import FieldCheck
from viking_ray.results import Page
from viking_ray.routes import ALIASES, PREFIX, ROUTES, UPLOAD, WARNING_HEADER, changes_data, has_body, parameters_of

if TYPE_CHECKING:
    from viking_ray.engine import Engine
    from viking_ray.identity import Identity

_TAKE_A_PATH = ("add_resource", "add_skill", "update_skill", "validate_skill", "convert")
_TAKE_A_PACK = ("import_ovpack", "restore_ovpack")


class Caller(NamedTuple):
    account: str | None
    user: str | None
    peer: str | None


async def call_engine(engine: "Engine", who: "Identity", operation: str, fields: dict[str, Any]) -> Any:
    from viking_ray.engine import request_type
    from viking_ray.operations.files import Download

    check = FieldCheck(changes_data(operation))
    request = request_type(operation).parse(fields, check=check)
    _emit_warnings(check.warnings)
    result = await getattr(engine, operation)(who, request)
    return result.content if isinstance(result, Download) else result


def _emit_warnings(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, UnknownFieldWarning, stacklevel=2)


class Embedded:
    def __init__(self, path: str, embedder: str | None, config: str | None, caller: Caller) -> None:
        from viking_ray.assembly import embedded
        from viking_ray.catalog.member_requests import OfUser
        from viking_ray.config import load_config
        from viking_ray.identity import Identity

        named = OfUser.parse({"account_id": caller.account or "default", "user_id": caller.user or "default"})
        who = Identity(named.account_id, named.user_id, local=True, standing="owner")
        self._who = who.with_peer(caller.peer) if caller.peer else who
        self._open = ExitStack()
        self._engine = self._open.enter_context(embedded(load_config(config, embedder, data=path)))

    async def call(self, operation: str, fields: dict[str, Any]) -> Any:
        return await call_engine(self._engine, self._who, operation, fields)

    async def save(self, operation: str, fields: dict[str, Any], file: IO[bytes]) -> None:
        with (await self.call(operation, fields)).file as pack:
            await asyncio.to_thread(shutil.copyfileobj, pack, file)

    async def is_healthy(self) -> bool:
        return set((await self._engine.probe(self._who)).values()) == {"ok"}

    async def close(self) -> None:
        self._open.close()


class Remote:
    def __init__(self, url: str, api_key: str | None, timeout: float | None, caller: Caller) -> None:
        import httpx

        names = ("X-API-Key", "X-OpenViking-Account", "X-OpenViking-User", "X-OpenViking-Actor-Peer")
        given = {name: value.strip() for name, value in zip(names, (api_key, *caller), strict=True) if value}
        if unfit := [name for name, value in given.items() if not value.isprintable()]:
            raise InvalidArgument(f"The value for {unfit[0]} holds a control character. Copy it again.")
        try:
            host, self._url = httpx.URL(url).host, url
        except httpx.InvalidURL as error:
            raise InvalidArgument(f"'{url}' is not a server's URL: {error}.") from None
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={name.encode(): value.encode() for name, value in given.items()},
            timeout=httpx.Timeout(timeout, connect=10),
            trust_env=not uris.is_loopback(host),  # No proxy for loopback.
        )

    async def call(self, operation: str, fields: dict[str, Any]) -> Any:
        has_upload = fields.get("temp_file_id") or fields.get("temp_path")  # With a path too, the server refuses it.
        if operation in _TAKE_A_PATH and fields.get("path") and not uris.is_url(fields["path"]) and not has_upload:
            if operation != "add_resource" or not any(map(fields.get, ("watch_interval", "ref", "args"))):
                return await self._call_with_upload(operation, fields)
            fields["path"] = os.path.abspath(os.path.expanduser(fields["path"]))  # The server must read it itself.
        if operation in _TAKE_A_PACK and (path := fields.get("file_path")) and not has_upload:
            from viking_ray.ingest import sources

            with sources.opened(sources.existing(path)) as file:
                fields |= await self._send("POST", PREFIX + UPLOAD, files={"file": ("pack.ovpack", file)})
            del fields["file_path"]
        method, route = ROUTES[operation]
        if fields.get("to_uri") and not fields.get("task_id"):
            route = ALIASES.get(operation, route)
        # A null means the default, except that it turns an auto_commit_policy off.
        given = {key: value for key, value in fields.items() if value is not None or key == "auto_commit_policy"}
        route = route.format_map({name: _segment(given.pop(name, "")) for name in parameters_of(route)})
        return await self._send(method, PREFIX + route, **{"json" if has_body(operation) else "params": given})

    async def save(self, operation: str, fields: dict[str, Any], file: IO[bytes]) -> None:
        await self._send("POST", PREFIX + ROUTES[operation][1], file, json=fields)

    async def is_healthy(self) -> bool:
        import httpx

        try:
            return (await self._http.get("/ready")).is_success
        except httpx.TransportError:
            return False

    async def close(self) -> None:
        await self._http.aclose()

    async def _call_with_upload(self, operation: str, fields: dict[str, Any]) -> Any:
        if operation == "convert" and os.path.isdir(os.path.expanduser(fields["path"])):
            raise InvalidArgument(f"{fields['path']} was not converted: it is not one file. Name one.")
        skill = operation.endswith("_skill")
        upload = await self._upload(fields | {"keep_generated": True} if skill else fields)
        return await self.call(operation, fields | upload | {"path": None})

    async def _upload(self, fields: dict[str, Any]) -> Any:
        """Upload a file, or a zip of those files of a directory that the import would take, and no others."""
        from viking_ray.ingest import client_uploads, confidential, sources
        from viking_ray.requests import Selection

        path = sources.existing(fields["path"])
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            if path.is_dir():
                selection = Selection.parse({name: fields.get(name) for name in Selection.model_fields})
                source = await asyncio.to_thread(sources.of_folder, path, path.name, selection)
                base_commit = (
                    await self._get_imported_commit(fields["to"]) if source.commit and fields.get("to") else ""
                )
                await asyncio.to_thread(
                    client_uploads.write_directory, source, base_commit, file, bool(fields.get("to"))
                )
            else:
                document = stack.enter_context(sources.opened(path))
                if not (reason := await asyncio.to_thread(confidential.reason_not_to_send, path.name, document)):
                    file = document
                elif fields.get("to"):
                    client_uploads.write_withheld_document(uris.usable_name(path.name), reason, file)
                else:
                    raise InvalidArgument(f"Nothing was imported from {path.stem}. {path.name}: {reason}.")
            name = uris.usable_name(path.name + ".zip" * path.is_dir())
            return await self._send("POST", PREFIX + UPLOAD, files={"file": (name, file)})

    async def _get_imported_commit(self, root_uri: str) -> str:
        try:
            return str((await self.call("attrs", {"uri": root_uri}))["attrs"].get("commit", ""))
        except NotFound:
            return ""

    async def _send(self, method: str, route: str, pack: IO[bytes] | None = None, /, **request: Any) -> Any:
        import httpx

        try:
            async with self._http.stream(method, route, **request) as reply:
                _emit_warnings(reply.headers.get_list(WARNING_HEADER))
                if pack and reply.is_success and reply.headers.get("Content-Type") == "application/zip":
                    async for part in reply.aiter_bytes():
                        pack.write(part)
                    return None
                await reply.aread()
        except UnicodeEncodeError:
            raise InvalidArgument("An argument is not valid Unicode. Give it in UTF-8.") from None
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"No answer from {self._url} ({cause}). Is `viking-ray serve` running there?") from None
        kind = reply.headers.get("Content-Type", "")
        if reply.is_success and kind == "application/octet-stream":
            return reply.content
        body = reply.json() if kind.startswith("application/json") else None
        if not isinstance(body, dict) or body.get("status") not in ("ok", "error"):
            raise Unavailable(f"{self._url} answered {reply.status_code}, and not as viking-ray does. Check the URL.")
        if body["status"] == "error":
            raise VikingError.from_wire(body["error"])
        return Page(body["result"], body["has_more"]) if "has_more" in body else body["result"]


def _segment(value: object) -> str:
    """One that would lead to another route becomes one that names nothing."""
    text = str(value)
    return "-" if "/" in text or not text.strip(".") else quote(text, safe="", errors="replace")
