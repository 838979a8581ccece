"""`check --repair`: copying what is intact of a damaged store into a new one. The damaged store is only read."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from rpds import HashTrieMap

from viking_ray import uris
from viking_ray.catalog import relations
from viking_ray.config import Encryption
from viking_ray.errors import Conflict, Damaged, FailedPrecondition
from viking_ray.parsing.document import derive, unindexed
from viking_ray.parsing.text import text_of
from viking_ray.sessions import transcript
from viking_ray.store import records as op
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.blobs import NO_TEXT, Blobs, Pack, Stager, by_object, in_log, key_of
from viking_ray.store.heads import list_numbers
from viking_ray.store.objects import Objects, checksum_of
from viking_ray.store.state import birth
from viking_ray.store.tree import File
from viking_ray.upkeep import copying
from viking_ray.upkeep.replaying import Loss, Replay
from viking_ray.upkeep.scanning import read_object, scan_frames
from viking_ray.uris import Path

# A binary blob with no name cannot be told from vectors, unless it begins as one of these formats does.
_EXTENSIONS = {b"%PDF-": ".pdf", b"PK\x03\x04": ".zip", b"\x89PNG": ".png", b"\xff\xd8\xff\xe0": ".jpg"}


class SalvageReport(NamedTuple):
    file_counts: dict[str, int]  # By account.
    losses: list[tuple[str, Loss]]  # With the account of each.


def salvage_store(source: Objects, target: Objects, encryption: Encryption | None = None) -> SalvageReport:
    """With `encryption`, the new store gets new keys under that root key."""
    key_errors: list[Damaged] = []
    accounts = source.accounts(key_errors)
    problem = "The account's key is damaged or missing, so none of its data can be decrypted."
    report = SalvageReport({}, [("", Loss(error.details["object"], problem)) for error in key_errors])
    with copying.create_store(source, target, encryption):
        for account in accounts:
            floors_prefix = f"{source.folder(account)}/floors"
            floor_indexes = list_numbers(source, floors_prefix)
            salvage = _AccountSalvage(source, target, account)
            report.file_counts[account] = salvage.run()
            report.losses.extend((account, loss) for loss in salvage.losses)
            if list_numbers(source, floors_prefix) != floor_indexes:  # What it erased would be reported as lost.
                raise Conflict(f"A vacuum ran during the repair. Stop the store's writers, delete {target.url}, retry.")
    return report


class _AccountSalvage:
    def __init__(self, source: Objects, target: Objects, account: str) -> None:
        self._source, self._target, self._account = source, target, account
        self._blobs, self._replay = Blobs(source), Replay(source, account)
        self._replay.run()
        self.losses = self._replay.losses
        self._draft = Draft("", self._replay.state, Pack(""), self._blobs, time.time())
        self._intact_keys: set[bytes] = set()
        self._stager = Stager(target, account, self._intact_keys)
        self._orphans: dict[bytes, op.Location] = {}  # Intact blobs that only lost metadata may have named.

    def run(self) -> int:
        """Returns how many files the new store has in this account."""
        has_lost_metadata = bool(self.losses)
        self._drop_damaged_blobs()
        self._recover_blobs(has_lost_metadata)
        self._drop_incomplete_composites()
        self._repair_files()
        self._drop_incomplete_model_results()
        self._repair_sessions()
        detached = relations.detach_relations(self._draft, [each.path for each in self._draft.state.relations.values()])
        relations.restore_relations(self._draft, detached, {})
        file_count = self._draft.state.root.files
        self._keep_orphans()
        state = copying.drop_unused(self._draft.state, self._blobs)
        for name, blobs in by_object(state.blobs.entries()).items():
            for key, frame in self._blobs.frames(name, blobs):
                self._stager.add_frame(key, frame)
        copying.publish_account(self._target, self._account, state, self._stager.finish(0).packed)
        return file_count

    def _apply(self, fact: op.AnyOp) -> None:
        """At time 0, so that no directory counts as updated. The op may refer to blobs that only the target has."""
        self._draft.state = self._draft.state.apply(fact, 0)

    def _drop_blob(self, key: bytes) -> None:
        self._draft.state = replace(self._draft.state, blobs=self._draft.state.blobs.discard(key))

    def _drop_damaged_blobs(self) -> None:
        for name, blobs in by_object(self._draft.state.blobs.entries()).items():
            stored = read_object(self._source, name)
            for key, location in blobs:
                try:
                    self._blobs.opened(stored[location.start : location.end], location)
                    self._intact_keys.add(key)
                except (Damaged, FailedPrecondition):  # A damaged version byte looks like a later format.
                    self._drop_blob(key)

    def _recover_blobs(self, has_lost_metadata: bool) -> None:
        """Search every object for other copies of the files' missing blobs, by hash, and for orphans."""
        state = self._draft.state
        files = (node for _, node in tree.walk(state.root, ()) if isinstance(node, File))
        used_keys = {part for file in files for key in file.blobs for part in state.blobs.get_part_keys(key)}
        missing_keys = used_keys - self._intact_keys - self._replay.dropped_keys
        if not missing_keys and not has_lost_metadata:
            return
        for key, location in self._scan_blobs():
            if key in missing_keys:
                self._apply(op.PutBlob(key, location))
                self._intact_keys.add(key)
            elif has_lost_metadata and key not in used_keys and self._is_orphan(key, location.object):
                self._orphans[key] = location

    def _scan_blobs(self) -> Iterator[tuple[bytes, op.Location]]:
        for kind in ("log", "packs"):
            prefix = f"{self._source.folder(self._account)}/{kind}"
            for name in (f"{prefix}/{base_name}" for base_name in self._source.names(prefix)):
                stored = read_object(self._source, name)
                for start, end, data in scan_frames(self._source, name, stored):
                    yield key_of(data), op.Location(name, start, end, checksum_of(stored[start:end]))

    def _is_orphan(self, key: bytes, object_name: str) -> bool:
        """For a blob that no file uses. False if intact metadata shows that it was removed or replaced."""
        state = self._replay.state
        if key in self._replay.dropped_keys or key in state.dying:
            return False
        if key in state.blobs:
            return self._replay.is_tree_incomplete
        if in_log(object_name):
            return object_name in self._replay.damaged_records
        return object_name not in state.closed and birth(object_name) >= state.fence

    def _drop_incomplete_composites(self) -> None:
        for key, composite in self._draft.state.blobs.iterate_composites():
            if all(part.key in self._intact_keys for part in composite.parts):
                self._intact_keys.add(key)
            else:
                self._drop_blob(key)

    def _read_blob(self, key: bytes) -> bytes:
        """From the store, never from the disk cache, which a repair leaves alone."""
        locations = (self._draft.state.blobs[part] for part in self._draft.state.blobs.get_part_keys(key))
        return b"".join(self._read_location(each) for each in locations if isinstance(each, op.Location))

    def _read_location(self, location: op.Location) -> bytes:
        return self._blobs.opened(self._source.get(location.object, location.start, location.end), location)

    def _repair_files(self) -> None:
        for path, file in tree.walk(self._draft.state.root, ()):
            if not isinstance(file, File) or self._intact_keys.issuperset(file.blobs):
                continue
            if file.content in self._intact_keys:
                self._apply(op.PutFile(path, self._derive_again(path, file)))
                continue
            self._apply(op.Remove(path))
            problem = "The file is lost: its content is damaged or missing."
            if file.content in self._replay.dropped_keys:
                problem = "The file was removed or replaced in a lost record, and its old content was erased."
            self.losses.append(Loss(uris.show(path), problem))

    def _derive_again(self, path: Path, file: File) -> File:
        """Rebuild the text and the document of a file whose original bytes are intact."""
        content = self._read_blob(file.content)
        if file.text in self._intact_keys:
            text = self._read_blob(file.text).decode()
        else:
            text = text_of(content) or ""
            file = replace(file, described=False, secret_free=False)
            if key_of(text.encode()) != file.text:
                problem = "The original is kept, but its extracted text is lost. Remove it, and import it again."
                self.losses.append(Loss(uris.show(path), problem))
        if path[-1] == transcript.NAME and uris.below_sessions(path):
            derived = transcript.file_of(text, self._stager)
        else:
            derived = derive(path[-1], content, text, self._stager, file.media)
        passages = derived.passages if file.indexed else 0
        return replace(file, text=derived.text, document=derived.document, passages=passages)

    def _drop_incomplete_model_results(self) -> None:
        """They become pending work again."""
        state = self._draft.state
        for key, runs in state.vectors.items():
            is_contiguous = [run.start for run in runs] == [0, *(run.end for run in runs)][:-1]
            if not is_contiguous or not self._intact_keys.issuperset(run.blob for run in runs):
                self._apply(op.Forget(key))
        for key, described in state.descriptions.items():
            if not self._intact_keys.issuperset(described.blobs):
                self._apply(op.Forget(key))

    def _repair_sessions(self) -> None:
        """Renumber each session's live messages, so that the lost ones leave no gap."""
        state, messages = self._draft.state, {}
        for session in state.sessions.values():
            if tree.get(state.root, session.path) is None:
                self._apply(op.PutDirectory(session.path))
            keys = map(session.key_of, range(session.first, session.end))
            intact = [state.messages[key] for key in keys if key in state.messages]
            first = session.end - len(intact)
            for number, message in enumerate(intact, first):
                messages[session.key_of(number)] = replace(message, key=session.key_of(number))
            if first > session.first:
                size, tokens = sum(len(each.body) + 1 for each in intact), sum(each.tokens for each in intact)
                self._apply(replace(session, first=first, size=size, tokens=tokens))
                self.losses.append(Loss(session.uri, f"Live messages lost: {first - session.first}."))
        self._draft.state = replace(self._draft.state, messages=HashTrieMap(messages))

    def _keep_orphans(self) -> None:
        """Their owners are unknown, so they go to the private space of a new user id, and are not indexed."""
        user = f"lost-found-{secrets.token_hex(4)}"
        directory, file_count = ("user", user, "resources"), 0
        for key, location in self._orphans.items():
            if extension := _get_extension(content := self._read_location(location)):
                file = replace(unindexed(content, self._stager), created=self._draft.time, updated=self._draft.time)
                if extension != ".txt":
                    self._stager.add(NO_TEXT, b"")
                    file = replace(file, text=NO_TEXT)
                self._apply(op.PutFile((*directory, key.hex() + extension), file))
                file_count += 1
        if file_count:
            problem = (
                f"Contents whose names are lost: {file_count}. They may be any user's, and may have been removed. Only "
                f"the user {user} can read them: act as that user, or register it."
            )
            self.losses.append(Loss(uris.show(directory), problem))


def _get_extension(content: bytes) -> str:
    """Empty unless `content` is text, or has a known format."""
    for signature, extension in _EXTENSIONS.items():
        if content.startswith(signature):
            return extension
    with suppress(UnicodeDecodeError):
        if content and "\0" not in content.decode():
            return ".txt"
    return ""
