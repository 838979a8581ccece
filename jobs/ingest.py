"""Bulk import. Ray Data streams sources through a pool that lists and reads, and a pool that parses and commits.

Listing runs on the driver's machine, which has the operator's folders and credentials. The bytes of changed files go
through Ray to parsers on any machine. Each batch is committed as soon as it is parsed, and the coordinator's pools
embed and summarise it from there. So nothing but the store is needed to resume.
"""

import logging
import os
import pickle
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import ray.data
from viking_ray.actors.cluster import on_this_node
from viking_ray.jobs.coordinator import Coordinator, Terms
from viking_ray.jobs.job import Job
from viking_ray.jobs.report import Report, Tally

from viking_ray import requests, scratch, uris
from viking_ray.assembly import Settings
from viking_ray.catalog import importing
from viking_ray.errors import VikingError
from viking_ray.hosts import Host
from viking_ray.identity import Identity
from viking_ray.ingest import admission
from viking_ray.ingest.addresses import has_credentials
from viking_ray.ingest.destinations import Entry
from viking_ray.ingest.locations import open_location
from viking_ray.ingest.prepare import Content, Listing, Outcome, batches, compute_content_keys, prepare, read
from viking_ray.ingest.sources import Source
from viking_ray.store.blobs import Stager
from viking_ray.store.reach import Reach
from viking_ray.uris import Path

Row = dict[str, bytes]  # One pickled batch.
_KEPT_BACK = ("RAY_", "CUDA_", "VIKING_RAY_ENCRYPTION", "VAULT_TOKEN")


class Context(NamedTuple):
    coordinator: Host[Coordinator]
    terms: Terms
    who: Identity
    store: Reach
    fence: int = 0  # The account's, when the job began.

    def call(self, function: Any, *args: Any) -> Any:
        return self.coordinator.run(self.who.account, function, *args)


class Batch(NamedTuple):
    source: int
    key: str  # Of its commit, which Ray may repeat.
    request: requests.Add
    contents: list[Content | Outcome]
    renamed_paths: list[Path]


class Done(NamedTuple):
    source: int
    outcomes: list[Outcome]
    listed: int | None = None  # With the first of a source's outcomes: how many files will follow.
    commit: str = ""
    parsed_count: int = 0  # Files in this batch. A file may have more than one outcome.


def ingest(
    settings: Settings,
    who: Identity,
    entries: list[Entry],
    report_to: str | None = None,
    dry_run: bool = False,
    kept: list[Any] | None = None,
) -> Tally:
    """With `kept`, the rows of an earlier report that stand, it is a retry."""
    terms = Terms(settings, who.account, [entry.root for entry in entries], dry_run)
    listed: dict[int, int] = {}
    parsed = Counter[int]()
    with Report(entries) as report, Job(terms) as job:
        if kept is not None:
            job.call(Coordinator.redo, False, False)
        context = Context(job.host, terms, who, Reach.of(terms.objects()), job.call(Coordinator.get_fence))
        for done in _stream(context, entries):
            report.add(done.source, done.outcomes, done.commit)
            if done.listed is None:
                parsed[done.source] += done.parsed_count
            else:
                listed[done.source] = done.listed
            if parsed[done.source] == listed.get(done.source):
                job.being_read.discard(entries[done.source].root)
            job.show("Listing", "source", len(listed), len(entries))
            job.show("Parsing", "file", parsed.total(), max(sum(listed.values()), parsed.total()))
        job.close_bars("Listing", "Parsing")
        for number in range(len(entries)):
            if parsed[number] < listed.get(number, 1):
                report.add(number, [Outcome("", (), "failed", "was not imported whole: its workers kept dying")], "")
        job.await_models()
        cost = job.call(Coordinator.cost) if dry_run else None
        undone, usage = job.call(Coordinator.end)
        return report.finish(undone, report_to, kept or [])._replace(cost=cost, usage=usage)


def _stream(context: Context, entries: list[Entry]) -> Iterator[Done]:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # Of a job with few sources, and of max_retries, without which a batch could kill workers for ever.
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks|`ray_remote_args` is deprecated")
    data = ray.data.DataContext.get_current()
    data.enable_progress_bars = data.print_on_execution_start = False
    data.target_max_block_size = 1  # Each batch moves on as soon as it is made.
    data.max_errored_blocks = -1
    limits = context.terms.settings.config.ingest
    # In the call, not in the runtime environment, which Ray writes to its logs.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(_KEPT_BACK)}
    rows = [{"data": pickle.dumps(each)} for each in enumerate(entries)]
    dataset = (
        ray.data.from_items(rows, override_num_blocks=len(rows))
        .flat_map(
            partial(list_source, context, environment),
            compute=ray.data.TaskPoolStrategy(size=limits.list_workers),
            num_cpus=0,
            max_retries=5,
            **on_this_node(),
        )
        .map(
            partial(parse, context),
            compute=ray.data.TaskPoolStrategy(size=limits.parse_workers),
            num_cpus=1,
            max_retries=5,
        )
    )
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from map(pickle.loads, batch["data"].to_pylist())  # type: ignore[union-attr]


def list_source(context: Context, environment: dict[str, str], row: Row) -> Iterator[Row]:
    """When Ray repeats this, it skips as many rows as it has had. So the rows depend on the listing alone."""
    number, entry = pickle.loads(row["data"])
    begun = False
    scratch.off_disk |= bool(context.store.key)
    try:
        request = admission.sparing(context.terms.settings.config, entry.request).model_copy(update={"path": ""})
        with patch.dict(os.environ, environment), open_location(entry.request.path, request, guarded=False) as source:
            outcomes, renamed_paths = _begin_import(context, entry, request, source)
            yield {"data": pickle.dumps(Done(number, outcomes, len(source.items), source.commit))}
            begun = True
            for items in batches(source.items):
                # A renamed file is parsed again, because its new extension may name another format.
                paths = {item.place for item in items}
                stored = context.call(Coordinator.stored, entry.root, list(paths - renamed_paths))
                contents = read(items, stored, uris.is_url(entry.origin))
                batch = Batch(number, uuid.uuid4().hex, request, contents, list(paths & renamed_paths))
                yield {"data": pickle.dumps(batch)}
    except Exception as error:  # One source does not end the night's job.
        safe = isinstance(error, VikingError) or not has_credentials(entry.request.path)
        failure = Outcome("", (), "failed", str(error) if safe and str(error) else type(error).__name__)
        yield {"data": pickle.dumps(Done(number, [failure], None if begun else 0))}


def _begin_import(
    context: Context, entry: Entry, request: requests.Add, source: Source
) -> tuple[list[Outcome], set[Path]]:
    """Commit the source's removals and renames. Returns their outcomes, and the new paths of the renamed files."""
    listing = Listing.of(source, context.call(Coordinator.get_commit, entry.root))
    sizes, stamps = [item.size for item in source.items], [item.stamp for item in source.items]
    paths_to_hash = set(context.call(Coordinator.select_paths_to_hash, entry.root, listing, sizes, stamps))
    items_to_hash = [item for item in source.items if item.place in paths_to_hash]
    content_keys = compute_content_keys(items_to_hash, uris.is_url(entry.origin))
    _, outcomes, renamed_paths = context.call(
        Coordinator.commit, entry.key, importing.begin, context.who, request, listing, content_keys
    )
    return _outcomes(outcomes), set(map(tuple, renamed_paths))


def parse(context: Context, row: Row) -> Row:
    if isinstance(batch := pickle.loads(row["data"]), Done):
        return row
    terms, who, request = context.terms, context.who, batch.request
    stager = Stager(terms.objects(), who.account, (), fence=context.fence)
    try:
        context.store.blobs()
        root = who.resolve(request.to)
        prepared = prepare(batch.contents, root, stager, terms.settings.config, request.keep_generated)
        outcomes = context.call(
            Coordinator.commit, batch.key, importing.put, who, request, root, prepared, batch.renamed_paths
        )
    except VikingError as error:
        with suppress(VikingError):
            context.call(Coordinator.discard_packs, stager.pack_names, error)
        outcomes = [Outcome(each.path, each.place, "failed", f"was not stored: {error}") for each in batch.contents]
    return {"data": pickle.dumps(Done(batch.source, _outcomes(outcomes), parsed_count=len(batch.contents)))}


def _outcomes(result: list[Any]) -> list[Outcome]:
    """A repeated commit gives the stored result, which is plain lists."""
    return [Outcome(path, tuple(place), *other_fields) for path, place, *other_fields in result]
