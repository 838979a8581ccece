"""The report of a job: a Parquet file with a row for each file. Rows wait on disk for the models' verdicts."""

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from viking_ray import scratch, uris
from viking_ray.catalog.importing import STORED
from viking_ray.errors import InvalidArgument
from viking_ray.ingest.addresses import origin_of
from viking_ray.ingest.destinations import Entry
from viking_ray.ingest.prepare import Outcome
from viking_ray.uris import Path

SCHEMA = pa.schema((name, pa.string()) for name in ("source", "commit", "path", "uri", "status", "reason"))
_STATUS = {"created": "done", "updated": "done", "unsupported": "skipped"}
_UNSUCCESSFUL = ["failed", "conflict"]
SHOWN, GROUP_ROWS = 20, 20_000


class Tally(NamedTuple):
    files: dict[str, int]  # By status.
    stored: int
    skipped: dict[str, int]  # By reason.
    failures: list[dict[str, str]]  # The first few rows.
    cost: dict[str, int] | None = None
    usage: dict[str, tuple[int, ...]] | None = None


class Report:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries, self._commits = entries, [""] * len(entries)

    def __enter__(self) -> Self:
        self._spool = scratch.file()
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def add(self, source: int, outcomes: list[Outcome], commit: str) -> None:
        self._commits[source] = commit or self._commits[source]
        pickle.dump((source, outcomes), self._spool)

    def finish(self, undone: dict[Path, str], destination: str | None, kept: list[pa.RecordBatch]) -> Tally:
        files, skipped, stored = Counter[str](), Counter[str](), 0
        failures: list[dict[str, str]] = []
        group: list[dict[str, str]] = []
        with ExitStack() as stack:
            if destination:
                writer = stack.enter_context(pq.ParquetWriter(stack.enter_context(_open(destination, "wb")), SCHEMA))
                for batch in kept:
                    writer.write_batch(batch)
            for row, is_stored in self._rows(undone):
                files[row["status"]] += 1
                stored += is_stored or row["status"] in ("conflict", "kept")
                skipped[row["reason"]] += row["status"] == "skipped"
                if row["status"] in _UNSUCCESSFUL and len(failures) < SHOWN:
                    failures.append(row)
                group += [row] * bool(destination)
                if len(group) == GROUP_ROWS:
                    writer.write_table(pa.Table.from_pylist(group, SCHEMA))
                    group = []
            if group:
                writer.write_table(pa.Table.from_pylist(group, SCHEMA))
        return Tally(dict(files), stored, dict(+skipped), failures)

    def _rows(self, undone: dict[Path, str]) -> Iterator[tuple[dict[str, str], bool]]:
        def row(number: int | None, path: str, at: Path, status: str, reason: str) -> dict[str, str]:
            source = ("", "") if number is None else (self._entries[number].origin, self._commits[number])
            return dict(zip(SCHEMA.names, (*source, path, uris.show(at), status, reason), strict=True))

        self._spool.seek(0)
        with suppress(EOFError):
            while True:
                number, outcomes = pickle.load(self._spool)
                for path, place, status, reason, _ in outcomes:
                    at = self._entries[number].root + place
                    if status in STORED and at in undone:
                        yield row(number, path, at, "failed", f"is stored, but {undone.pop(at)}"), True
                    else:
                        yield row(number, path, at, _STATUS.get(status, status), reason), status in STORED
        roots = {entry.root: number for number, entry in enumerate(self._entries)}
        for at, reason in undone.items():  # Directories.
            owner = next((roots[at[:depth]] for depth in range(len(at), 0, -1) if at[:depth] in roots), None)
            yield row(owner, "", at, "failed", f"is stored, but {reason}"), False


def to_retry(report: str, entries: list[Entry]) -> tuple[list[Entry], list[pa.RecordBatch]]:
    """The sources that failed in a report or are not in it, and the rows of the others."""
    with _open(report, "rb") as file:
        try:
            rows = pq.read_table(file).cast(SCHEMA)
        except (pa.ArrowException, ValueError):
            raise InvalidArgument(f"{origin_of(report)} is not a job's report. Name the one that it wrote.") from None
    failed = set(rows.filter(pc.field("status").isin(_UNSUCCESSFUL))["source"].to_pylist())
    sound = set(rows["source"].unique().to_pylist()) - failed
    # The empty name stands for a directory above the sources, which any one of them will bring along.
    again = [entry for entry in entries if entry.origin not in sound] or entries[: "" in failed]
    others = {entry.origin for entry in entries} - {entry.origin for entry in again}
    return again, rows.filter(pc.field("source").isin(pa.array(others, pa.string()))).to_batches()


def check_writable(report: str) -> None:
    """Now, not in the morning."""
    with _open(probe := report + ".part", "wb"):
        filesystem, path = fsspec.url_to_fs(probe)
    filesystem.rm(path)
    if report.endswith("/") or filesystem.isdir(path.removesuffix(".part")):
        raise InvalidArgument(f"The report {origin_of(report)} is a folder. Give --report a file's name.")


def _open(url: str, mode: str) -> fsspec.spec.AbstractBufferedFile:
    try:
        return fsspec.open(url, mode, expand=False).open()
    except (OSError, ValueError, ImportError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InvalidArgument(f"The report {origin_of(url)} cannot be opened: {cause}. Check --report.") from None
