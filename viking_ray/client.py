"""The Python client. With `path` the store runs in this process, without Ray; with `url` it talks to a server.

Each method takes the fields of its HTTP route as keywords, and returns that route's `result`.
"""

import asyncio
import atexit
import inspect
import os
import threading
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Self

from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.packs import saving
from viking_ray.request_fields import merge_fields
from viking_ray.results import with_attributes
from viking_ray.transports import Caller, Embedded, Remote

DEFAULT_URL = "http://127.0.0.1:1933"
Transport = Embedded | Remote
Skill = str | os.PathLike[str] | dict[str, Any]  # A path, the text of SKILL.md, its fields, or an MCP tool.


class _Client:
    """The work runs on a private event loop, so the sync and async clients differ only in how they wait for it."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        url: str | None = None,
        *,
        embedder: str | None = None,
        config: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        account: str | None = None,
        user: str | None = None,
        actor_peer_id: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """`account` and `user` are for a store in this process, or a server in trusted mode. A key fixes its own."""
        if path is not None and (url or not os.fspath(path)):
            raise InvalidArgument("Give either path, for a store in this process, or url, for a server.")
        address = url or os.environ.get("OPENVIKING_URL") or DEFAULT_URL
        if path is None and not address.startswith(("http://", "https://")):
            raise InvalidArgument(f"'{address}' is not a server's URL. It looks like {DEFAULT_URL}.")
        key = api_key or os.environ.get("OPENVIKING_API_KEY")
        env = dict(os.environ) if path is None else {}  # Those name a server's caller.
        caller = Caller(account or env.get("OPENVIKING_ACCOUNT"), user or env.get("OPENVIKING_USER"), actor_peer_id)
        file = None if config is None else os.fspath(config)
        self._connect = lambda: (
            Remote(address, key, timeout, caller) if path is None else Embedded(os.fspath(path), embedder, file, caller)
        )
        self._process = os.getpid()
        self._transport: Transport | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def initialize(self) -> Any:
        """Open the store or the connection now. Otherwise the first call does."""
        return self._run(lambda transport: asyncio.sleep(0))

    def is_healthy(self) -> Any:
        return self._run(lambda transport: transport.is_healthy())

    def add_resource(self, path: str | os.PathLike[str], target: str | None = None, **fields: Any) -> Any:
        return self._call("add_resource", fields, path=os.fspath(path), target=target)

    def find(
        self,
        query: str = "",
        target_uri: str | list[str] = "",
        limit: int = 10,
        score_threshold: float | None = None,
        **fields: Any,
    ) -> Any:
        return self._call(
            "find", fields, query=query, target_uri=target_uri, limit=limit, score_threshold=score_threshold
        )

    def search(self, query: str = "", target_uri: str | list[str] = "", **fields: Any) -> Any:
        if session := fields.pop("session", None):
            fields = merge_fields(fields, {"session_id": session.session_id})
        return self._call("search", fields, query=query, target_uri=target_uri)

    def recall(self, query: str, **fields: Any) -> Any:
        return self._call("recall", fields, query=query)

    def list_searches(self, **fields: Any) -> Any:
        return self._call("list_searches", fields)

    def get_search(self, search_id: str, **fields: Any) -> Any:
        return self._call("get_search", fields, search_id=search_id)

    def grep(self, uri: str, pattern: str, case_insensitive: bool = False, **fields: Any) -> Any:
        return self._call("grep", fields, uri=uri, pattern=pattern, case_insensitive=case_insensitive)

    def glob(self, pattern: str, uri: str = "viking://", **fields: Any) -> Any:
        return self._call("glob", fields, pattern=pattern, uri=uri)

    def ls(self, uri: str = "viking://", **fields: Any) -> Any:
        return self._call("ls", fields, uri=uri)

    def tree(self, uri: str = "viking://", **fields: Any) -> Any:
        return self._call("tree", fields, uri=uri)

    def stat(self, uri: str, **fields: Any) -> Any:
        return self._call("stat", fields, uri=uri)

    def attrs(self, uri: str, **fields: Any) -> Any:
        return self._call("attrs", fields, uri=uri)

    def read(self, uri: str, offset: int = 0, limit: int = -1, **fields: Any) -> Any:
        return self._call("read", fields, uri=uri, offset=offset, limit=limit)

    def download(self, uri: str, **fields: Any) -> Any:
        return self._call("download", fields, uri=uri)

    def convert(self, path: str | os.PathLike[str], **fields: Any) -> Any:
        return self._call("convert", fields, path=os.fspath(path))

    def abstract(self, uri: str, **fields: Any) -> Any:
        return self._call("abstract", fields, uri=uri)

    def overview(self, uri: str, **fields: Any) -> Any:
        return self._call("overview", fields, uri=uri)

    def write(self, uri: str, content: str, mode: str = "replace", **fields: Any) -> Any:
        return self._call("write", fields, uri=uri, content=content, mode=mode)

    def batch_write(self, root_uri: str, operations: list[dict[str, Any]], **fields: Any) -> Any:
        return self._call("batch_write", fields, root_uri=root_uri, operations=operations)

    def mkdir(self, uri: str, description: str = "", **fields: Any) -> Any:
        return self._call("mkdir", fields, uri=uri, description=description)

    def rm(self, uri: str, recursive: bool = False, **fields: Any) -> Any:
        return self._call("rm", fields, uri=uri, recursive=recursive)

    def mv(self, from_uri: str, to_uri: str, **fields: Any) -> Any:
        return self._call("mv", fields, from_uri=from_uri, to_uri=to_uri)

    def cp(self, from_uri: str, to_uri: str, recursive: bool = False, **fields: Any) -> Any:
        return self._call("cp", fields, from_uri=from_uri, to_uri=to_uri, recursive=recursive)

    def set_tags(self, uri: str, tags: list[str], **fields: Any) -> Any:
        return self._call("set_tags", fields, uri=uri, tags=tags)

    def reindex(self, uri: str, **fields: Any) -> Any:
        return self._call("reindex", fields, uri=uri)

    def export_ovpack(self, uri: str, to: str | os.PathLike[str], include_vectors: bool = False, **fields: Any) -> Any:
        """Returns the pack's path, on this machine."""

        async def export(transport: Transport) -> str:
            merged = _merge_arguments("export_ovpack", fields, {"uri": uri, "include_vectors": include_vectors})
            with saving.replacing(path := saving.destination(to, uri)) as file:
                await transport.save("export_ovpack", merged, file)
            return str(path)

        return self._run(export)

    def backup_ovpack(self, to: str | os.PathLike[str], include_vectors: bool = False, **fields: Any) -> Any:
        return self.export_ovpack("viking://", to, include_vectors, **fields)

    def import_ovpack(self, file_path: str | os.PathLike[str], parent: str | None = None, **fields: Any) -> Any:
        parent = parent or fields.pop("target", None)
        return self._unpack("import_ovpack", file_path, {"parent": parent} | fields)

    def restore_ovpack(self, file_path: str | os.PathLike[str], **fields: Any) -> Any:
        return self._unpack("restore_ovpack", file_path, fields)

    def wait_processed(self, timeout: float | None = None, **fields: Any) -> Any:
        return self._call("wait_processed", fields, timeout=timeout)

    def check_consistency(self, uri: str = "viking://", **fields: Any) -> Any:
        return self._call("check_consistency", fields, uri=uri)

    def get_status(self, **fields: Any) -> Any:
        return self._call("get_status", fields)

    def observe_system(self, **fields: Any) -> Any:
        return self._call("observe_system", fields)

    def observe(self, component: str, **fields: Any) -> Any:
        return self._call("observe", fields, component=component)

    @property
    def observer(self) -> "Observer":
        return Observer(self)

    def get_cluster(self, **fields: Any) -> Any:
        return self._call("get_cluster", fields)

    def scale(self, **fields: Any) -> Any:
        return self._call("scale", fields)

    def list_tasks(self, **fields: Any) -> Any:
        return self._call("list_tasks", fields)

    def get_task(self, task_id: str, **fields: Any) -> Any:
        return self._call("get_task", fields, task_id=task_id)

    def cancel_task(self, task_id: str, **fields: Any) -> Any:
        return self._call("cancel_task", fields, task_id=task_id)

    def list_watches(self, **fields: Any) -> Any:
        return self._call("list_watches", fields)

    def get_watch(self, task_id: str, **fields: Any) -> Any:
        return self._call("get_watch", fields, task_id=task_id)

    def update_watch(self, task_id: str = "", **fields: Any) -> Any:
        return self._call("update_watch", fields, task_id=task_id)

    def delete_watch(self, task_id: str = "", **fields: Any) -> Any:
        return self._call("delete_watch", fields, task_id=task_id)

    def trigger_watch(self, task_id: str = "", **fields: Any) -> Any:
        return self._call("trigger_watch", fields, task_id=task_id)

    def link(self, from_uri: str, uris: str | list[str], reason: str = "", **fields: Any) -> Any:
        return self._call("link", fields, from_uri=from_uri, to_uris=uris, reason=reason)

    def unlink(self, from_uri: str, uri: str, **fields: Any) -> Any:
        return self._call("unlink", fields, from_uri=from_uri, to_uri=uri)

    def relations(self, uri: str, **fields: Any) -> Any:
        return self._call("relations", fields, uri=uri)

    def create_session(self, session_id: str | None = None, **fields: Any) -> Any:
        return self._call("create_session", fields, session_id=session_id)

    def list_sessions(self, **fields: Any) -> Any:
        return self._call("list_sessions", fields)

    def get_session(self, session_id: str, auto_create: bool = False, **fields: Any) -> Any:
        return self._call("get_session", fields, session_id=session_id, auto_create=auto_create)

    def session_exists(self, session_id: str) -> Any:
        async def exists(transport: Transport) -> bool:
            with suppress(NotFound):
                return bool(await transport.call("get_session", {"session_id": session_id}))
            return False

        return self._run(exists)

    def session(self, session_id: str | None = None) -> "Session":
        """It is created by its first message."""
        return Session(self, session_id or uuid.uuid4().hex)

    def delete_session(self, session_id: str, **fields: Any) -> Any:
        return self._call("delete_session", fields, session_id=session_id)

    def configure_session(self, session_id: str, **fields: Any) -> Any:
        return self._call("configure_session", fields, session_id=session_id)

    def add_message(self, session_id: str, role: str, content: str | None = None, **fields: Any) -> Any:
        return self._call("add_message", fields, session_id=session_id, role=role, content=content)

    def batch_add_messages(self, session_id: str, messages: list[dict[str, Any]], **fields: Any) -> Any:
        return self._call("batch_add_messages", fields, session_id=session_id, messages=messages)

    def get_session_context(self, session_id: str, token_budget: int | None = None, **fields: Any) -> Any:
        return self._call("get_session_context", fields, session_id=session_id, token_budget=token_budget)

    def commit_session(self, session_id: str, **fields: Any) -> Any:
        return self._call("commit_session", fields, session_id=session_id)

    def extract_session(self, session_id: str, **fields: Any) -> Any:
        return self._call("extract_session", fields, session_id=session_id)

    def get_session_archive(self, session_id: str, archive_id: str, **fields: Any) -> Any:
        return self._call("get_session_archive", fields, session_id=session_id, archive_id=archive_id)

    def session_used(self, session_id: str, contexts: list[str] | None = None, **fields: Any) -> Any:
        return self._call("session_used", fields, session_id=session_id, contexts=contexts)

    def session_stats(self, session_id: str, **fields: Any) -> Any:
        return self._call("session_stats", fields, session_id=session_id)

    def memory_stats(self, **fields: Any) -> Any:
        return self._call("memory_stats", fields)

    def add_skill(self, data: Skill, wait: bool = False, timeout: float | None = None, **fields: Any) -> Any:
        return self._call("add_skill", fields, wait=wait, timeout=timeout, **_skill(data))

    def update_skill(self, name: str, data: Skill | None = None, **fields: Any) -> Any:
        return self._call("update_skill", fields, name=name, **({} if data is None else _skill(data)))

    def validate_skill(self, data: Skill, strict: bool = False, **fields: Any) -> Any:
        return self._call("validate_skill", fields, strict=strict, **_skill(data))

    def list_skills(self, **fields: Any) -> Any:
        return self._call("list_skills", fields)

    def find_skills(self, query: str, limit: int = 10, **fields: Any) -> Any:
        return self._call("find_skills", fields, query=query, limit=limit)

    def get_skill(self, name: str, **fields: Any) -> Any:
        return self._call("get_skill", fields, name=name)

    def delete_skill(self, name: str, **fields: Any) -> Any:
        return self._call("delete_skill", fields, name=name)

    def admin_create_account(self, account_id: str, admin_user_id: str, **fields: Any) -> Any:
        return self._call("admin_create_account", fields, account_id=account_id, admin_user_id=admin_user_id)

    def admin_list_accounts(self, **fields: Any) -> Any:
        return self._call("admin_list_accounts", fields)

    def admin_get_account(self, account_id: str, **fields: Any) -> Any:
        return self._call("admin_get_account", fields, account_id=account_id)

    def admin_delete_account(self, account_id: str, **fields: Any) -> Any:
        return self._call("admin_delete_account", fields, account_id=account_id)

    def admin_set_quota(self, account_id: str, **fields: Any) -> Any:
        return self._call("admin_set_quota", fields, account_id=account_id)

    def admin_audit(self, account_id: str, **fields: Any) -> Any:
        return self._call("admin_audit", fields, account_id=account_id)

    def admin_register_user(self, account_id: str, user_id: str, role: str = "user", **fields: Any) -> Any:
        return self._call("admin_register_user", fields, account_id=account_id, user_id=user_id, role=role)

    def admin_list_users(self, account_id: str, **fields: Any) -> Any:
        return self._call("admin_list_users", fields, account_id=account_id)

    def admin_get_user(self, account_id: str, user_id: str, **fields: Any) -> Any:
        return self._call("admin_get_user", fields, account_id=account_id, user_id=user_id)

    def admin_remove_user(self, account_id: str, user_id: str, **fields: Any) -> Any:
        return self._call("admin_remove_user", fields, account_id=account_id, user_id=user_id)

    def admin_set_role(self, account_id: str, user_id: str, role: str, **fields: Any) -> Any:
        return self._call("admin_set_role", fields, account_id=account_id, user_id=user_id, role=role)

    def admin_regenerate_key(self, account_id: str, user_id: str, **fields: Any) -> Any:
        return self._call("admin_regenerate_key", fields, account_id=account_id, user_id=user_id)

    def privacy_categories(self, **fields: Any) -> Any:
        return self._call("privacy_categories", fields)

    def privacy_keys(self, category: str, **fields: Any) -> Any:
        return self._call("privacy_keys", fields, category=category)

    def privacy_get(self, category: str, target_key: str, **fields: Any) -> Any:
        return self._call("privacy_get", fields, category=category, target_key=target_key)

    def privacy_set(self, category: str, target_key: str, values: dict[str, Any], **fields: Any) -> Any:
        return self._call("privacy_set", fields, category=category, target_key=target_key, values=values)

    def privacy_update(self, category: str, target_key: str, values: dict[str, Any], **fields: Any) -> Any:
        return self._call("privacy_update", fields, category=category, target_key=target_key, values=values)

    def privacy_delete(self, category: str, target_key: str, **fields: Any) -> Any:
        return self._call("privacy_delete", fields, category=category, target_key=target_key)

    def privacy_versions(self, category: str, target_key: str, **fields: Any) -> Any:
        return self._call("privacy_versions", fields, category=category, target_key=target_key)

    def privacy_version(self, category: str, target_key: str, version: int, **fields: Any) -> Any:
        return self._call("privacy_version", fields, category=category, target_key=target_key, version=version)

    def privacy_activate(self, category: str, target_key: str, version: int, **fields: Any) -> Any:
        return self._call("privacy_activate", fields, category=category, target_key=target_key, version=version)

    def _unpack(self, operation: str, path: str | os.PathLike[str], fields: dict[str, Any]) -> Any:
        async def unpack(transport: Transport) -> str:
            merged = _merge_arguments(operation, fields, {"file_path": os.fspath(path)})
            report = with_attributes(await transport.call(operation, merged))
            (uri := saving.Arrived(report.uri)).report = report
            return uri

        return self._run(unpack)

    def _call(self, operation: str, fields: dict[str, Any], **named: Any) -> Any:
        async def call(transport: Transport) -> Any:
            return with_attributes(await transport.call(operation, _merge_arguments(operation, fields, named)))

        return self._run(call)

    def _run(self, action: Callable[[Transport], Coroutine[Any, Any, Any]]) -> Any:
        async def connected() -> Any:
            self._transport = self._transport or self._connect()
            return await action(self._transport)

        self._leave_parents_loop()
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
                atexit.register(self._close)
            future = asyncio.run_coroutine_threadsafe(connected(), self._loop)
        return self._wait(future)

    def _leave_parents_loop(self) -> None:
        """After a fork its thread does not exist, so the child opens its own."""
        if self._process != os.getpid():
            self._process, self._loop, self._transport, self._starting = os.getpid(), None, None, threading.Lock()

    def _close(self) -> None:
        self._leave_parents_loop()
        with self._starting:
            if self._loop and self._transport:
                asyncio.run_coroutine_threadsafe(self._transport.close(), self._loop).result()
            if self._loop:
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = self._transport = None
            atexit.unregister(self._close)

    def _wait(self, future: Future[Any]) -> Any:
        raise NotImplementedError


class Session(NamedTuple):
    """A client's methods, for one session."""

    client: _Client
    session_id: str

    def add_message(self, role: str, content: str | list[dict[str, Any]] | None = None, **fields: Any) -> Any:
        fields = merge_fields({"parts" if isinstance(content, list) else "content": content}, fields)
        return self.client.add_message(self.session_id, role, **fields)

    def used(self, contexts: list[str] | None = None, **fields: Any) -> Any:
        return self.client.session_used(self.session_id, contexts, **fields)

    def commit(self, **fields: Any) -> Any:
        return self.client.commit_session(self.session_id, **fields)

    def load(self) -> Any:
        return self.client.get_session(self.session_id, auto_create=True)


class Observer:
    """Each attribute, such as `queue` or `system`, is that part as it is now."""

    def __init__(self, client: _Client) -> None:
        self._client, self.is_healthy = client, client.is_healthy

    def __getattr__(self, part: str) -> Any:
        if part.startswith("_"):
            raise AttributeError(part)
        return self._client.observe_system() if part == "system" else self._client.observe(part)


class SyncOpenViking(_Client):
    def close(self) -> None:
        """Everything acknowledged is already stored. Vectors that are still pending follow at the next opening."""
        self._close()

    def __enter__(self) -> Self:
        self.initialize()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, future: Future[Any]) -> Any:
        return future.result()


class AsyncOpenViking(_Client):
    """The same methods, to be awaited."""

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _wait(self, future: Future[Any]) -> Any:
        return await asyncio.wrap_future(future)


OpenViking = SyncHTTPClient = SyncOpenViking
AsyncHTTPClient = AsyncOpenViking


def _merge_arguments(operation: str, keywords: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    """A method's `named` parameters, its other `keywords`, and `options`, where OpenViking's SDK puts rarer fields."""
    options = keywords.pop("options", None) or {}
    if not isinstance(options, dict):
        raise InvalidArgument("options must be a dict of fields. Give them as keywords instead.")
    if options:  # One of them takes the place of a parameter that has its default value.
        parameters = inspect.signature(getattr(_Client, operation)).parameters
        named = named | {
            name: options[name]
            for name in options.keys() & parameters.keys() & named.keys()
            if named[name] == parameters[name].default
        }
    return merge_fields(named, keywords, options)


def _skill(data: Skill) -> dict[str, Any]:
    is_path = isinstance(data, os.PathLike) or (isinstance(data, str) and not {"\n", "\r", "{"} & set(data))
    return {"path": os.fspath(data)} if is_path and not isinstance(data, dict) else {"data": data}


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # On the way out it cancels what is left, and closes the loop.
        loop.run_forever()
