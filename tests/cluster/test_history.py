"""The checker, on histories whose verdict is known."""

import random
from collections import Counter

import pytest

from cluster.faults import SMALL, schedule
from cluster.history import READS, WRITES, Call, shortfalls, violations

A, B, C = "one\n", "two two\n", "three three\n"


def at(start, kind, outcome="ok", until=None, room="r", path="", to="", **files):
    return Call(kind, room, start, until or start + 0.5, outcome, files, path, to)


BOTH = at(0, "batch", a=A, b=B)
# In each, the last call is the wrong one.
WRONG = {
    "a lost write": [at(0, "replace", a=A), at(1, "read", path="a")],
    "a lost append": [at(0, "append", a=A, until=2), at(1, "append", a=B), at(3, "read", path="a", a=B)],
    "a lost room": [BOTH, at(1, "ls", room="")],
    "a room lost much later": [
        BOTH,
        *(at(n, "grep", room="", **{"r/a": A, "r/b": B}) for n in (1, 2)),
        at(3, "grep", room=""),
    ],
    "a stale read": [at(0, "replace", a=A), at(1, "replace", a=B), at(2, "read", path="a", a=A)],
    "a stale find": [at(0, "replace", a=A), at(1, "replace", a=B), at(2, "find", a=A)],
    "a stale grep during another write": [
        BOTH,
        at(1, "rm", path="a"),
        at(2, "replace", c=C, until=9),
        at(3, "grep", a=A, b=B),
    ],
    "a stale size": [at(0, "replace", a=A), at(1, "replace", a=B), at(2, "ls", a=len(A))],
    "a read that goes back": [at(0, "replace", a=A, until=9), at(1, "read", path="a", a=A), at(2, "read", path="a")],
    "a failed write that is undone": [at(0, "replace", "no reply", a=A), at(1, "grep", a=A), at(2, "grep")],
    "an append made twice": [at(0, "append", "UNAVAILABLE", a=A), at(1, "read", path="a", a=A + A)],
    "a replace made twice": [at(0, "replace", "no reply", a=A), at(1, "find", a=A), at(2, "rm"), at(3, "find", a=A)],
    "an import made twice": [at(0, "import", **{"m/a": A}), at(1, "ls", **{"m/a": len(A), "m_1/a": len(A)})],
    "a create that meets itself": [at(0, "create", "ALREADY_EXISTS", a=A)],
    "two creates that win": [at(0, "create", a=A, until=2), at(1, "create", a=B, until=3)],
    "a write that was never sent": [at(0, "replace", "not sent", a=A), at(1, "read", path="a", a=A)],
    "a read of the future": [at(2, "replace", a=A), at(0, "read", path="a", a=A)],
    "a torn batch": [at(0, "batch", "no reply", a=A, b=B), at(1, "ls", a=len(A))],
    "a batch that stays torn": [BOTH, at(1, "grep", a=A)],
    "a move seen at both ends": [BOTH, at(1, "mv", path="a", to="c", until=9), at(2, "grep", a=A, b=B, c=A)],
    "a move seen at neither end": [BOTH, at(1, "mv", path="a", to="c", until=9), at(2, "find", b=B)],
    "half a folder moved": [
        at(0, "batch", **{"d/a": A, "d/b": B}),
        at(1, "mv", "no reply", path="d", to="t"),
        at(2, "ls", **{"d/a": len(A), "t/b": len(B)}),
    ],
    "an incomplete find": [BOTH, at(1, "replace", "no reply", c=C), at(2, "find", a=A)],
    "an incomplete grep of every room": [BOTH, at(1, "grep", room="", **{"r/a": A})],
    "an incomplete ls": [BOTH, at(1, "ls", b=len(B))],
    "a room that nobody wrote": [at(0, "grep", room="", **{"other/a": A})],
    "a 500": [at(0, "replace", "INTERNAL", a=A)],
    "a 500 in no envelope": [at(0, "find", "HTTP 500")],
    "damage": [BOTH, at(1, "read", "DATA_LOSS", path="a")],
}
RIGHT = {
    "a failed write that never happens": [at(0, "replace", "no reply", a=A), at(1, "read", path="a")],
    "a failed write that happens late": [at(0, "replace", "HTTP 502", a=A), at(1, "replace", a=B), at(2, "find", a=A)],
    "appends in either order": [at(0, "append", a=A, until=2), at(1, "append", a=B), at(3, "grep", a=B + A)],
    "an old read during a write": [at(0, "replace", a=A), at(1, "rm", until=9), at(2, "read", path="a", a=A)],
    "a search during a batch": [at(0, "batch", a=A, b=B, until=9), at(1, "grep", b=B)],
    "a marked or failed search": [BOTH, at(1, "find", "partial", a=A), at(2, "grep", "UNAVAILABLE")],
    "refusals": [BOTH, at(1, "create", "ALREADY_EXISTS", a=C), at(2, "mv", "NOT_FOUND", path="c", to="a")],
    "a move over a file": [BOTH, at(1, "mv", path="a", to="b"), at(2, "find", room="", **{"r/b": A})],
}


@pytest.mark.parametrize("name", WRONG)
def test_it_names_the_wrong_answer(name):
    *before, last = WRONG[name]
    assert violations(before) == []
    assert {(found.call.kind, found.call.start) for found in violations([*before, last])} == {(last.kind, last.start)}


@pytest.mark.parametrize("name", RIGHT)
def test_it_allows(name):
    assert violations(RIGHT[name]) == []


@pytest.mark.parametrize("seed", range(20))
def test_it_allows_whatever_a_dict_does_for_overlapping_calls(seed):
    rng, text, calls = random.Random(seed), "", []
    for moment in range(60):  # Each takes effect at its moment, unless it is lost.
        kind, fate = rng.choice(["append", "replace", "read"]), rng.choices(["ok", "late", "lost"], [30, 1, 1])[0]
        line = f"{moment}\n"
        if kind != "read" and fate != "lost":
            text = text * (kind == "append") + line
        files = {"a": line} if kind != "read" else {"a": text} if text else {}
        start, end = moment - 3 * rng.random(), moment + 3 * rng.random()
        calls.append(
            Call(kind, "r", start, end if fate == "ok" else start, "ok" if fate == "ok" else "no reply", files)
        )
    assert violations(calls) == []


def test_a_run_in_which_little_succeeds_falls_short():
    each = [at(0, kind) for kind in WRITES + READS]
    assert shortfalls(each, 1) == []
    assert shortfalls([*each[:-1], at(0, "find", "partial")], 1) == ["find succeeded 0 times"]
    assert shortfalls(each + [at(0, "read", "UNAVAILABLE")] * 20, 1) == ["most calls failed"]


def test_a_schedule_has_every_kind_of_fault():
    rounds = schedule(100, 7)
    counts = Counter(kind for kinds in rounds for kind in kinds)
    assert (counts.total(), counts["head"], counts["node"]) == (100, 3, 6)
    assert min(counts[kind] for kind in SMALL) == 10 and {len(kinds) for kinds in rounds} == {1, 2}
    assert rounds == schedule(100, 7) != schedule(100, 8)
    assert sorted(kind for kinds in schedule(len(SMALL) + 1, 7) for kind in kinds) == sorted([*SMALL, "node"])
