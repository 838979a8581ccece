"""Verifying an account: its floor, checkpoint and log, every blob, and every reference to one."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from viking_ray import uris
from viking_ray.errors import Damaged
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.blobs import by_object
from viking_ray.store.failures import Erased
from viking_ray.store.objects import Objects, damaged
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.summaries import summarise


class Damage(NamedTuple):
    object: str
    problem: str
    uris: list[str]

    @classmethod
    def of_account(cls, error: Damaged) -> "Damage":
        return cls(error.details["object"], str(error), [uris.SCHEME])


def check(objects: Objects, name: str) -> tuple[int, list[Damage]]:
    """How many files the account has, and what is damaged."""
    try:
        account = Account(objects, name)
        for index in range(1, account.floors.recent().index):
            if account.floors.at(index) is None:
                raise damaged(account.floors.name(index), "is missing")
    except Damaged as error:
        return 0, [Damage.of_account(error)]
    sound = set[str]()
    while True:
        try:
            return _check_blobs(account, account.look(), sound)
        except Erased:  # A vacuum is at work, so it goes on from a later state.
            continue


def _check_blobs(account: Account, state: State, sound: set[str]) -> tuple[int, list[Damage]]:
    problems, lost = dict[str, str](), dict[bytes, str]()
    for name, blobs in by_object(each for each in state.blobs.entries() if each[1].object not in sound).items():
        whole = account.objects.get(name)
        for key, location in blobs:
            try:
                read = account.blobs.opened if name in problems else account.blobs.checked
                read(whole and whole[location.start : location.end], location)
            except Damaged as error:
                problems[name], lost[key] = str(error), name
        sound |= {name} - set(problems)
    affected = defaultdict[str, dict[str, None]](dict)
    for uri, key in _references(state):
        if key not in state.blobs:
            problems[lost.setdefault(key, f"{account.folder}/log")] = "It refers to a blob that it does not hold."
        if key in lost:
            affected[lost[key]][uri] = None
    return state.root.files, [Damage(name, problem, list(affected[name])) for name, problem in problems.items()]


def _references(state: State) -> Iterator[tuple[str, bytes]]:
    for path, node in tree.walk(state.root, ()):
        document, keys = (node.document, [*node.blobs]) if isinstance(node, File) else (summarise(node).key, [])
        keys += [run.blob for tag in state.widths for run in state.vectors.get(tag + document, ())]
        if isinstance(node, File) and (described := state.descriptions.get(node.content)):
            keys += described.blobs
        for key in keys:
            for part_key in state.blobs.get_part_keys(key):
                yield uris.show(path), part_key
