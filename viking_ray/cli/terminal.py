"""Results as a person reads them."""

import re
import shutil
import sys
import textwrap
from collections import Counter, defaultdict
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
PASSAGE_LINES = 3
MAX_REMOVED_LINES = 20


def inert(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text)


def echo(text: str) -> None:
    """A pipe gets the text exactly. A terminal gets no control characters, so stored text cannot command it."""
    if sys.stdout.isatty() and text:
        text = inert(text).removesuffix("\n") + "\n"
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def line(text: str) -> str:
    return text + "\n"


def added(result: Any) -> str:
    meta = result["meta"]
    counts = ((meta[f"{kind}_count"], kind) for kind in ("created", "updated", "unchanged", "removed"))
    lines = [f"{result['root_uri']}: {', '.join(f'{count} {kind}' for count, kind in counts if count)}"]
    if reasons := Counter(file["reason"] for file in meta["skipped_files"]):
        lines.append(f"Left out: {', '.join(f'{reason} ({count})' for reason, count in reasons.most_common())}")
    by_reason = defaultdict(list)
    for file in meta["unsupported_files"]:
        by_reason[file["reason"]].append(file["path"])
    for reason, (first, *others) in by_reason.items():
        lines.append(f"Not imported: {first} {reason}" + f" (and {len(others)} more)" * bool(others))
    removed_files = meta.get("removed_files", [])  # A server of an earlier version reports neither list.
    lines += [f"Removed: {file['path']} ({file['reason']})" for file in removed_files[:MAX_REMOVED_LINES]]
    if meta["removed_count"] > MAX_REMOVED_LINES:
        lines.append(f"Removed: {meta['removed_count'] - MAX_REMOVED_LINES} more")
    lines += [f"Conflict: {file['path']} {file['reason']}" for file in meta.get("conflict_files", [])]
    return _lines(lines + [f"Failed: {file['path']} {file['reason']}" for file in meta["failed_files"]])


def tally(result: Any) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in sorted(result.files.items())) or "nothing to do"
    lines = [f"{'A real run would leave' if result.cost is not None else 'Files'}: {counts}"]
    if reasons := Counter(result.skipped).most_common(10):
        lines.append(f"Skipped: {'; '.join(f'{reason} ({count})' for reason, count in reasons)}")
    lines += [f"{row['status'].capitalize()}: {row['uri']} {row['reason']}" for row in result.failures]
    if more := result.files.get("failed", 0) + result.files.get("conflict", 0) - len(result.failures):
        lines.append(f"Failed: {more} more")
    units = {"embedding": "passages to embed", "summarising": "summary calls", "describing": "images or scans to read"}
    if result.cost is not None:
        lines.append(f"It would cost: {', '.join(f'{count} {units[stage]}' for stage, count in result.cost.items())}")
    return _lines(lines + [_usage(stage, *counts) for stage, counts in (result.usage or {}).items()])


def watches(result: Any) -> str:
    return _lines(
        [
            f"{watch.to_uri}  every {watch.watch_interval:g} min from {watch.path}"
            + "  paused" * (not watch.is_active)
            + f"\n  Failed: {watch.last_error}" * bool(watch.last_error)
            for watch in result.tasks
        ]
        or ["No import repeats. `add --watch MINUTES` starts one."]
    )


def found(result: Any) -> str:
    lines = []
    for hit in sorted(result.memories + result.resources + result.skills, key=lambda hit: -hit.score):
        passage = hit.get("passage")
        lines.append(f"{hit.score:.2f}  {hit.uri}" + (_place(passage) if passage else ""))
        shown = [line for line in (passage.text if passage else hit.abstract).splitlines() if line.strip()]
        lines += [_fit("      " + line) for line in textwrap.dedent("\n".join(shown[:PASSAGE_LINES])).splitlines()]
    lines = (lines or ["Nothing found."]) + result.get("warnings", [])
    for provenance in result.get("provenance", ()):
        lines += ["", "Path:", *(_fit(f"  {_step(step)}") for step in provenance.thinking_trace.events)]
    if why := result.get("why"):
        lines += ["", f"{why.uri}: {why.explanation}"]
        scored = [{"file": each.uri, **each.scores} for each in (why, why.get("rival")) if each and "scores" in each]
        lines += table(scored).splitlines() if scored else []
    return _lines(lines)


def context(result: Any) -> str:
    """Nothing but the context, since a pipe may lead to a prompt."""
    sys.stderr.write(_lines(result.stats.warnings))
    return result.rendered + "\n" * bool(result.rendered)


def listing(entries: Any) -> str:
    names = ["  " * entry.get("rel_path", "").count("/") + entry.name + "/" * entry.isDir for entry in entries]
    width = min(max(map(len, names), default=0), 40)
    return _lines(
        [_fit(f"{name:{width}}  {entry.abstract}", len(name)) for name, entry in zip(names, entries, strict=True)]
    )


def status(result: Any) -> str:
    lines = _queues(result) if "queues" in result else []
    if "shards" in result:
        lines.append(f"Shards       {result.shards}, in {result.shard_hosts} group{'s' * (result.shard_hosts > 1)}")
    return _lines(lines + usage(result.get("usage", {})) + (_cluster(result.cluster) if "cluster" in result else []))


def usage(stages: Any) -> list[str]:
    return [_usage(stage, *counts.values()) for stage, counts in stages.items()]


def table(rows: Any) -> str:
    cells = [list(map(str, row)) for row in (*rows[:1], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return _lines(["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells])


def layout(result: Any) -> str:
    hot = [f"{count} for {uri}" for uri, count in result.hot.items()]
    return line(f"Groups: {result.shards}. Replicas of each: {', '.join([str(result.shard_replicas), *hot])}.")


def _queues(result: Any) -> list[str]:
    files, directories = result.queues.Embedding, result.queues.Semantic
    return [
        f"Embedder     {result.embedder}",
        f"Files        {files.processed} embedded, {files.pending} pending, {files.error_count} failed",
        f"Directories  {directories.processed} summarised, {directories.pending} pending",
        f"Passages     {result.passages}, {result.pending_passages} pending",
        *(f"Failed: {error.message}" for error in files.errors + directories.errors),
        *(f"Waiting      {queue.waiting_for}" for queue in (files, directories) if queue.waiting_for),
    ]


def _cluster(cluster: Any) -> list[str]:
    lines = [f"Gateways     {cluster.gateways}"]
    for node in cluster.nodes:
        lines += ["", f"Node {node.id[:8]} at {node.address}: {node.cpus:g} CPUs, {node.gpus:g} GPUs"]
        for actor in (actor for actor in cluster.actors if actor.node == node.id):
            role = actor.role if actor.group is None else f"group {actor.group}"
            lines.append(
                f"  {role:11}{actor.state:9}{actor.get('memory', 0) // 2**20:6} MiB  {actor.lag} records behind"
            )
    lines += [f"The {actor.role} does not answer." for actor in cluster.actors if not actor.node]
    rows = [f"{shard.group:5}  {shard.passages:8}  {shard.start}" for shard in cluster.shards]
    return [*lines, "", "Group  Passages  From", *rows] if cluster.nodes else []


def _usage(stage: str, calls: int, read: int, written: int) -> str:
    return f"{stage.capitalize():13}{calls} calls, {read} tokens in, {written} out"


def _place(passage: Any) -> str:
    return f":{passage.start_line}-{passage.end_line}" + (f" (page {passage.page})" if "page" in passage else "")


def _step(step: Any) -> str:
    match step.step:
        case "position":
            offered = f"{step.candidates} files, {len(step.directories)} directories"
            return f"position  {step.passages} passages in scope → {offered}"
        case "open":
            names = [file.uri for file in step.files] + [uri + "/" for uri in step.subdirectories]
            return f"open      {step.uri} ({step.score:.2f}) → {', '.join(name[len(step.uri) + 1 :] for name in names)}"
        case "settle":
            return f"settle    the top cannot change; {len(step.passed_over)} directories passed over"
    return f"{step.step:10}{', '.join(file.uri for file in step.files)}"


def _fit(text: str, at_least: int = 0) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns, at_least + 1)
    return text.rstrip() if len(text) <= width else text[: width - 1] + "…"


def _lines(lines: list[str]) -> str:
    return "".join(map(line, lines))
