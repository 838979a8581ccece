"""Writing file contents. A batch is one change: all of it lands, or none."""

import base64
import binascii
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from viking_ray import limits, requests, uris
from viking_ray.catalog import access, appending
from viking_ray.catalog.appending import PreparedFile
from viking_ray.catalog.entries import get_timestamp_version
from viking_ray.catalog.placing import put_file
from viking_ray.errors import AlreadyExists, Conflict, InvalidArgument
from viking_ray.identity import Identity
from viking_ray.parsing.document import derive
from viking_ray.parsing.text import decode_text, text_of
from viking_ray.skills.secrets import Writes
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Stager
from viking_ray.store.composites import ReadBlob
from viking_ray.store.failures import starting_again
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.uris import Path


def write(account: Account, key: str, who: Identity, quota: requests.Quota, request: requests.Write) -> dict[str, Any]:
    path = who.writable(request.uri)
    batch = requests.BatchWrite(root_uri=request.uri, operations=[request])
    result = batch_write(account, key, who, quota, batch)
    return {
        "uri": uris.show(path),
        "root_uri": uris.show(path[:-1]),
        "context_type": uris.context_type(path),
        "mode": request.mode,
        "written_bytes": 0 if result["skipped"] else len(request.content.encode()),
        "content_updated": bool(result["created"] or result["updated"]),
        "timestamp_version": result["timestamp_version"],
    }


@starting_again
def batch_write(
    account: Account, key: str, who: Identity, quota: requests.Quota, request: requests.BatchWrite
) -> dict[str, Any]:
    account.objects.check_writable()
    access.admit(state := account.look(), who)
    root = who.resolve(request.root_uri)
    paths = [who.writable(operation.uri) for operation in request.operations]
    if outside := [path for path in paths if not uris.within(path, root)]:
        raise InvalidArgument(f"{uris.show(outside[0])} is outside root_uri, {uris.show(root)}. Widen root_uri.")
    _check_appends(state.root, paths, request.operations)

    # Parsing comes before the commit, so that other writers do not wait for it.
    read, stager = partial(account.blobs.cached, locations=state.blobs), account.stager()
    prepared: list[tuple[File | None, PreparedFile | None]] = []
    skills = Writes(state, who, _iterate_skill_texts(paths, request.operations), read)
    earlier_paths: set[Path] = set()
    for path, operation in zip(paths, request.operations, strict=True):
        base = _base(tree.get(state.root, path), operation)
        if operation.mode == "append" and path in earlier_paths:  # Its base is not known yet.
            prepared.append((base, None))
        else:
            prepared.append((base, _prepare_file(state, path, operation, base, read, stager, skills)))
        earlier_paths.add(path)
    staged = stager.finish()

    def plan(draft: Draft, who: Identity) -> dict[str, Any]:
        result: dict[str, Any] = {"created": [], "updated": [], "unchanged": [], "skipped": []}
        draft.attach(staged)
        before = draft.state.root
        for path, operation, (base, prepared_file) in zip(paths, request.operations, prepared, strict=True):
            old = tree.get(draft.state.root, path)
            is_present = operation.if_absent and isinstance(old, File)
            conflict = None if is_present else _conflict(path, old, operation)
            if conflict and not request.skip_conflicts:
                raise conflict
            if conflict or is_present:
                result["skipped"].append(uris.show(path))
                continue
            current = _base(old, operation)
            if prepared_file is None or current != base:  # Another write came first.
                again = draft.stager()
                prepared_file = _prepare_file(draft.state, path, operation, current, draft.read, again, skills)
                draft.attach(again.finish())
            prepared_file.apply_ops(draft)
            extractive = _is_extractive(old, operation.processing_mode or request.processing_mode)
            outcome = put_file(draft, who, path, replace(prepared_file.file, extractive=extractive), operation)
            result[outcome].append(uris.show(path))
        skills.keep(draft, who, before, list(map(uris.parse, result["skipped"])))
        if isinstance(written := tree.get(draft.state.root, root), File):  # The batch of a single write.
            result["timestamp_version"] = get_timestamp_version(written)
        return {"root_uri": uris.show(root), **result}

    with access.leaving_nothing(account, staged):
        return access.commit(account, key, who, quota, plan)


def _check_appends(root: tree.Directory, paths: list[Path], operations: list[requests.Operation]) -> None:
    """Bound the bytes that a batch reads: each appended file once, and again for each append that may rewrite it."""
    sizes: dict[Path, int] = {}
    total = 0
    for path, operation in zip(paths, operations, strict=True):
        base = _base(tree.get(root, path), operation)
        stored_size = base.size if base else 0
        size_before = sizes.get(path, stored_size) if operation.mode == "append" else 0
        if path not in sizes or appending.is_always_rewritten(path) or operation.content_base64 is not None:
            total += size_before
        sizes[path] = size_before + len(operation.content or operation.content_base64 or "")
        if total > limits.WORK_BYTES:
            limit = limits.WORK_BYTES // limits.MIB
            raise InvalidArgument(f"The appends would read more than the limit of {limit} MiB. Send fewer in a batch.")


def _iterate_skill_texts(paths: list[Path], operations: list[requests.Operation]) -> Iterator[tuple[Path, str]]:
    for path, operation in zip(paths, operations, strict=True):
        if uris.context_type(path) == "skill":
            given = _get_given_content(path, operation)
            yield path, given if isinstance(given, str) else text_of(given) or ""


def _is_extractive(old: tree.Node | None, processing_mode: requests.ProcessingMode | None) -> bool:
    if processing_mode is None:
        return isinstance(old, File) and old.extractive
    return processing_mode == "vectors_only"


def _base(old: tree.Node | None, operation: requests.Operation) -> File | None:
    """The file that an operation builds on."""
    return old if operation.mode == "append" and isinstance(old, File) else None


def _prepare_file(
    state: State,
    path: Path,
    operation: requests.Operation,
    base: File | None,
    read_blob: ReadBlob,
    stager: Stager,
    skills: Writes,
) -> PreparedFile:
    """Parse the file that `operation` makes of `base`, and stage its blobs."""
    given = _get_given_content(path, operation)
    if base:
        appended = appending.append_to_file(state, path, base, given, read_blob, stager)
        if isinstance(appended, PreparedFile):
            return appended
        content, text = appended
    elif isinstance(given, str):
        content, text = given.encode(), given
    elif operation.encoding:
        content, text = given, decode_text(given, operation.encoding)
        if uris.context_type(path) == "skill" and text != text_of(given):  # That is what is searched for secrets.
            raise InvalidArgument(f"{uris.show(path)} is not recognised as {operation.encoding}. Write it in UTF-8.")
    else:
        content, text = given, text_of(given) or ""
    appending.check_file_size(path, len(content))
    if (cleaned := skills.cleaned(path, content)) is not content:
        content, text = cleaned, text_of(cleaned) or ""
    return PreparedFile(derive(path[-1], content, text, stager))


def _get_given_content(path: Path, operation: requests.Operation) -> str | bytes:
    if operation.content is not None and operation.content_base64 is None:
        return operation.content
    if operation.content is not None or operation.content_base64 is None:
        raise InvalidArgument(f"Give {uris.show(path)} either content or content_base64.")
    try:
        return base64.b64decode(operation.content_base64, validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidArgument(f"content_base64 for {uris.show(path)} is not base64: {error}.") from None


def _conflict(path: Path, old: tree.Node | None, operation: requests.Operation) -> Exception | None:
    uri = uris.show(path)
    if operation.mode == "create" and isinstance(old, File):
        return AlreadyExists(f"{uri} already exists. Use mode replace or append.", type="file", resource=uri)
    current = old.content.hex() if isinstance(old, File) else None
    if operation.expected_sha256 and operation.expected_sha256.lower() != current:
        return Conflict(f"{uri} no longer has the expected SHA-256. Read it again, then retry.", resource=uri)
    version = get_timestamp_version(old) if isinstance(old, File) else None
    if operation.expected_timestamp_version not in (None, version):
        message = f"{uri} no longer has expected_timestamp_version. Read it again with with_meta, then retry."
        return Conflict(message, resource=uri)
    return None
