"""What the clients asked and were told, and the checker of it.

The load works in rooms: small subtrees that no write spans. A room's history is right if its calls can be put in one
order in which each takes effect at a moment between its start and its end, and every answer is what a dict would have
given. That rules out lost and repeated writes, stale reads, torn batches and moves, and incomplete lists at once. A
write that failed may take effect at any time after its start, or never.

One thing less is asked of `find` and `grep`. Their shards look at the log one after another, so of a write that is
made while a search runs, it may show some files and not others. It may never show half of a move.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

WRITES = ("replace", "create", "append", "batch", "import", "mv", "rm")
READS = ("read", "ls", "grep", "find")
REFUSALS = {"create": ("ALREADY_EXISTS",), "mv": ("NOT_FOUND", "CONFLICT")}
# Ours, the proxy's (which has no route while it starts), and the connection's.
FAILURES = ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "no reply", "not sent")
FAILURES += tuple(f"HTTP {status}" for status in (404, 429, 502, 503, 504))


@dataclass(eq=False)
class Call:
    kind: str
    room: str  # Empty for a read of every room. Paths are relative to it.
    start: float
    end: float
    outcome: str = "ok"  # Or partial, or the error.
    files: dict = field(default_factory=dict)  # The texts written or seen. ls sees their sizes.
    path: str = ""  # What was read, removed or moved.
    to: str = ""
    message: str = ""

    @property
    def answered(self):
        return self.outcome == "ok" or self.outcome in REFUSALS.get(self.kind, ())

    @property
    def doubtful(self):
        return self.kind in WRITES and not self.answered and self.outcome != "not sent"


class Violation(NamedTuple):
    call: Call
    reason: str

    def __repr__(self):
        return f"{self.reason}\n  {self.call}"


def violations(calls):
    found = []
    for call in calls:
        if not call.answered and call.outcome not in (*FAILURES, "partial"):
            found.append(Violation(call, "An unexpected error."))
        elif call.kind in ("read", "grep", "find"):
            lines = Counter(line for text in call.files.values() for line in text.splitlines())
            if twice := [line for line, times in lines.items() if times > 1]:
                found.append(Violation(call, f"{twice} was written once, and is there twice."))
    for room in _by_room([call for call in calls if call.answered or call.doubtful]):
        found += _unexplained(list(_split_searches(room)))
    return found


def shortfalls(calls, least):
    """A history in which little succeeded is right, and shows nothing."""
    done = Counter(call.kind for call in calls if call.outcome == "ok")
    few = [f"{kind} succeeded {done[kind]} times" for kind in WRITES + READS if done[kind] < least]
    made = [call for call in calls if call.outcome != "not sent"]
    return few + ["most calls failed"] * (2 * sum(call.answered for call in made) < len(made))


def _after(call, files):
    """What a dict does: the files after a call, and its outcome."""
    under = {path: text for path, text in files.items() if _within(path, call.path)}
    rest = {path: text for path, text in files.items() if path not in under}
    match call.kind:
        case "create" if call.files.keys() & files.keys():
            return files, "ALREADY_EXISTS"
        case "replace" | "create" | "batch" | "import":
            return files | call.files, "ok"
        case "append":
            return files | {path: files.get(path, "") + text for path, text in call.files.items()}, "ok"
        case "rm":
            return rest, "ok"
        case "mv" if not under:
            return files, "NOT_FOUND"
        case "mv" if any(path.startswith(call.to + "/") for path in files):
            return files, "CONFLICT"
        case "mv":
            return rest | {call.to + path.removeprefix(call.path): text for path, text in under.items()}, "ok"
    seen = {path: len(text) for path, text in under.items()} if call.kind == "ls" else under
    return files, "ok" if seen == call.files else "another answer"


def _within(path, top):
    return not top or path == top or path.startswith(top + "/")


def _by_room(calls):
    rooms = defaultdict(list)
    for call in calls:
        rooms[call.room].append(call)
    wide = sorted(rooms.pop("", []), key=lambda call: call.start)
    shares = {call: defaultdict(dict) for call in wide}
    for call in wide:
        for path, seen in call.files.items():
            room, _, below = path.partition("/")
            shares[call][room][below] = seen
    for room in sorted({*rooms, *(room for share in shares.values() for room in share)}):
        own, latest = rooms[room], {}
        opened, closed = min((call.start for call in own), default=0), max((call.end for call in own), default=0)
        for call in wide:  # Outside the room's time, an answer that repeats the last of its kind tells nothing new.
            files, when = shares[call].get(room, {}), (call.end < opened, closed < call.start)
            if not any(when) or latest.get((call.kind, when)) != files:
                own.append(replace(call, room=room, files=files))
            latest[call.kind, when] = files
        yield own


def _split_searches(calls):
    """A search during any write but a move counts as a read of each file."""
    writes = [call for call in calls if call.kind in WRITES and call.kind != "mv"]
    paths = {path for call in calls for path in call.files}
    moves = [call for call in calls if call.kind == "mv"]
    paths |= {move.to + path.removeprefix(move.path) for move in moves for path in paths if _within(path, move.path)}
    for call in calls:
        during = (write.start < call.end and (write.doubtful or call.start < write.end) for write in writes)
        if call.kind in ("find", "grep") and any(during):
            for path in paths:
                yield replace(call, path=path, files={path: call.files[path]} if path in call.files else {})
        else:
            yield call


def _unexplained(calls):
    """The first answer that no order explains.

    It follows every world that the answers so far allow: the files, and which of the open calls have taken effect.
    """
    events = [(call.start, False, call) for call in calls]
    events += [(math.inf if call.doubtful else call.end, True, call) for call in calls]
    worlds, active = {(frozenset(), frozenset())}, set()
    for moment, ends, call in sorted(events, key=lambda event: event[:2]):
        if not ends:
            active.add(call)
            worlds = {_observed(files, done, [call]) for files, done in worlds}
        elif moment < math.inf:
            if not (following := _finishing(call, worlds, active)):
                writes = [each for each in calls if each.kind in WRITES and each.start < call.end]
                recent = "".join(f"\n  {each}" for each in sorted(writes, key=lambda each: each.start)[-8:])
                held = dict(sorted(next(iter(worlds))[0]))
                return [Violation(call, f"No order explains the last of these. The room held {held}.{recent}")]
            active.remove(call)
            worlds = following
    return []


def _finishing(call, worlds, active):
    """The worlds in which `call` has taken effect, after any of the other open writes."""
    writes = [each for each in active if each.kind in WRITES and (each.doubtful or each.outcome == "ok")]
    seen, todo, finished = set(worlds), list(worlds), set()
    while todo:
        files, done = todo.pop()
        if call in done:
            finished.add((files, done - {call}))
            continue
        for write in (write for write in writes if write not in done):
            after, outcome = _after(write, dict(files))
            if outcome == "ok" and (world := _observed(frozenset(after.items()), done | {write}, active)) not in seen:
                seen.add(world)
                todo.append(world)
    # A doubtful write need never happen, so a world that has spent one to no effect adds nothing.
    return {(f, done) for f, done in finished if not any(w.doubtful and (f, done - {w}) in finished for w in done)}


def _observed(files, done, calls):
    """A read or a refusal changes nothing, so it may as well take effect as soon as it is true."""
    looks = (
        call for call in calls if call not in done and call.answered and (call.kind in READS or call.outcome != "ok")
    )
    return files, done | {call for call in looks if _after(call, dict(files))[1] == call.outcome}
