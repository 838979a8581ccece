"""grep with RE2, whose time is linear in the text whatever the pattern."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import re2

from viking_ray import limits, requests, summaries, uris
from viking_ray.catalog import access
from viking_ray.errors import InvalidArgument
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.index.shards import Shards
from viking_ray.index.signatures import Sieve, signature
from viking_ray.secret_scanner import blank_secrets, render_blanked
from viking_ray.store import tree
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.uris import Path

LINE_BYTES = 4000  # Of a longer line, the part around the match is shown.
_LINE_OVERHEAD = 200  # The memory that even an empty line takes.
_LISTED_FILES = 20_000
Match = tuple[Path, int, dict[str, Any]]


@lengthy
def grep(shards: Shards, epoch: int, who: Identity, request: requests.Grep) -> tuple[list[Match], int]:
    """This host's first matches in path order, one more than the page needs, and how many files it covered."""
    pattern = _compile(request)
    access.admit(state := shards.account.look(), who)
    shards.check_map(state, epoch)
    wanted = request.offset + request.node_limit + 1
    matches: list[Match] = []
    room = limits.WORK_BYTES
    scanned, sieve, signatures = 0, Sieve(request.pattern), shards.signatures
    if len(signatures) > 2 * state.root.files:  # Most are of texts that have gone.
        signatures.clear()
    for path, key in _covered(shards, state, who, request):
        scanned += 1
        if (signed := signatures.get(key)) and not sieve.passes(signed):
            continue
        text = shards.account.blobs.cached(key, state.blobs)
        if not signed and sieve.selective:
            signatures[key] = signature(text)
        if not pattern.search(_normalize_newlines(text)):  # So only files that match are scanned for secrets.
            continue
        text = _normalize_newlines(_mask_file_text(state, path, text))
        for match in islice(_matches(path, text, pattern, request), wanted - len(matches)):
            matches.append(match)
            if (room := room - _size(match[2])) < 0:
                limit = limits.WORK_BYTES // limits.MIB
                raise InvalidArgument(f"The matches are over the limit of {limit} MiB. Ask for fewer, or less context.")
        if len(matches) == wanted:
            break
    return matches, scanned


def _normalize_newlines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if b"\r" in text else text


def _mask_file_text(state: State, path: Path, text: bytes) -> bytes:
    file = tree.get(state.root, path)
    assert isinstance(file, File)
    if file.secret_free:
        return text
    blanked = blank_secrets(text, file.text)
    return text if blanked is text else render_blanked(blanked)


def _covered(shards: Shards, state: State, who: Identity, request: requests.Grep) -> Iterable[tuple[Path, bytes]]:
    """Each file's path and the key of its text. The last list is kept, since a walk costs more than the sieve."""
    root = who.resolve(request.uri)
    top = tree.require(who.view(state.root), root)
    excluded = who.resolve(request.exclude_uri) if request.exclude_uri else None
    deepest, tags = len(root) + request.level_limit + 1, set(request.tags)
    files = (
        (path, file.text)
        for path, file in tree.walk(top, root)
        if isinstance(file, File)
        and summaries.searchable(path, file)
        and len(path) <= deepest
        and (excluded is None or not uris.within(path, excluded))
        and tags.issubset(file.tags)
        and shards.owns(state, path)
    )
    if tree.totals(top)[0] > _LISTED_FILES:
        return files
    scope, last = (top, root, excluded, deepest, tags, state.shard_map), shards.grepped
    if last[0] != scope:
        last = shards.grepped = scope, list(files)
    return last[1]


def _compile(request: requests.Grep) -> Any:
    options = re2.Options()
    options.case_sensitive, options.never_nl, options.never_capture = not request.case_insensitive, True, True
    options.log_errors = False
    try:
        return re2.compile(b"(?m)" + request.pattern.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        message = f"The pattern is not valid ({cause}). The syntax is RE2's: no lookaround and no backreferences."
        raise InvalidArgument(message) from None


def _matches(path: Path, text: bytes, pattern: Any, request: requests.Grep) -> Iterator[Match]:
    lines: list[bytes] = []
    position, number, uri = 0, 1, uris.show(path)
    while position < len(text) and (found := pattern.search(text, position)):
        at = found.start()
        start = text.rfind(b"\n", position, at) + 1 or position
        if start == len(text):  # Behind the last newline there is no line.
            return
        end = text.find(b"\n", at) % (len(text) + 1)
        number += text.count(b"\n", position, start)
        shown = max(start, min(at - LINE_BYTES // 2, end - LINE_BYTES))
        match: dict[str, Any] = {"uri": uri, "line": number, "content": _shown(text[shown:end])}
        if request.before_context or request.after_context:
            lines = lines or text.removesuffix(b"\n").split(b"\n")
            before = range(max(number - request.before_context, 1), number)
            after = range(number + 1, min(number + request.after_context, len(lines)) + 1)
            for key, around in (("before_context", before), ("after_context", after)):
                match[key] = [{"line": line, "content": _shown(lines[line - 1])} for line in around]
        yield path, number, match
        position, number = end + 1, number + 1


def _size(match: dict[str, Any]) -> int:
    lines = (match, *match.get("before_context", ()), *match.get("after_context", ()))
    return len(match["uri"]) + sum(_LINE_OVERHEAD + len(line["content"]) for line in lines)


def _shown(line: bytes) -> str:
    return line[:LINE_BYTES].decode(errors="ignore")
