"""The requests that a load sends."""

import itertools
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from viking_ray.benchmarks.load import request
from viking_ray.benchmarks.servers import Server
from viking_ray.benchmarks.sets import Set

from viking_ray.errors import FailedPrecondition


class Traffic:
    """Endless requests for each operation. No query comes twice, and nothing else before all the rest has come."""

    def __init__(self, labelled: Set, seed: int, scoped: bool = True) -> None:
        self.target = labelled.root if scoped else ""
        self._root, self._files, chance = labelled.root, labelled.files, random.Random(seed)
        titles = itertools.cycle(query.query.strip().splitlines()[0][:200] for query in labelled.queries)
        self.queries = (f"{title} {number}" for number, title in enumerate(titles, chance.randrange(10**5, 10**6)))
        paths = {path for path, text in labelled.files.items() if text.strip()}
        words = {word for path in paths for word in re.findall(r"[^\W\d]{8,40}", labelled.files[path])}
        values = {"read": paths, "ls": {path.rpartition("/")[0] for path in paths}, "grep": words or {"e"}}
        self._values = {name: chance.sample(sorted(own), len(own)) for name, own in values.items()}
        self._asked = Counter[tuple[Server, str]]()

    def requests(self, server: Server, operation: str) -> Iterator[bytes]:
        while True:
            self._asked[server, operation] += 1
            yield request(operation, **self.fields(operation, self._asked[server, operation]))

    def fields(self, operation: str, number: int = 0) -> dict[str, Any]:
        if operation not in self._values:
            return {"query": next(self.queries), "target_uri": self.target, "limit": 10}
        value = self._values[operation][number % len(self._values[operation])]
        if operation == "grep":
            return {"uri": self._root, "pattern": value}
        return {"uri": f"{self._root}/{value}".rstrip("/")}

    def check(self, contenders: list[Server], operation: str) -> list[Server]:
        """Those that give real answers, since an empty one is quick. The first must. A path one lacks is left out."""
        by_path, able = operation in ("read", "ls"), list[Server]()
        numbers = range(min(len(self._values[operation]), 2000)) if by_path else range(-20, 0)
        for server in contenders:
            real = [number for number in numbers if self._answers(server, operation, self.fields(operation, number))]
            if len(real) < 0.8 * len(numbers):
                complaint = f"{server.name} answers only {len(real)} of {len(numbers)} {operation} requests"
                if not able:
                    raise FailedPrecondition(f"{complaint}. Name another set with --timed.")
                print(f"{complaint}, so it is not timed on them.", file=sys.stderr)
                continue
            able.append(server)
            if by_path:
                self._values[operation], numbers = [self._values[operation][n] for n in real], range(len(real))
        return able

    def _answers(self, server: Server, operation: str, fields: dict[str, Any]) -> bool:
        try:
            result = server.call(operation, **fields)
        except FailedPrecondition:
            return False
        if operation == "read":
            return result.split() == self._files[fields["uri"].removeprefix(self._root + "/")].split()
        return bool(result if operation == "ls" else result["matches" if operation == "grep" else "resources"])
