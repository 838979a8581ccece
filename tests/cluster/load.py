"""Several clients that write and read the same few rooms, and record every call. No line is ever written twice."""

import io
import itertools
import random
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
from conftest import eventually

from cluster.history import READS, WRITES, Call
from cluster.nodes import PATIENCE
from viking_ray.routes import PREFIX, ROUTES, UPLOAD

CLIENTS, ROOMS, KEPT_ROOMS = 4, 3, 30
# A room is closed after this many writes, or doubtful ones: each of those multiplies the checker's work.
MOST_WRITES, MOST_DOUBTS = 30, 2
# A folder goes only as a whole, so it exists exactly when it holds a file.
LOOSE, FOLDERS = ["a.md", "g.md", "p.md", "z.md"], ["d", "t"]
FILES = LOOSE + [f"{folder}/{name}.md" for folder in FOLDERS for name in "123"]
WEIGHTS = {"replace": 3, "create": 2, "append": 4, "batch": 3, "import": 1, "mv": 3, "rm": 1}
WEIGHTS |= dict.fromkeys(READS, 4)
WORD, LIMIT = "beacon", 1000  # Every line has the word, so a search for it must give every file.


class Load:
    """It follows `cluster.url`, which may change."""

    def __init__(self, cluster, seed, root="viking://resources/load"):
        self.cluster, self.calls, self._seed, self._root = cluster, [], seed, root
        self._numbers, self._lock, self._stop = itertools.count(), threading.Lock(), threading.Event()
        self._rooms, self._kept = {}, []  # The open ones with their writes, and the closed ones that are still there.
        self._http = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def __enter__(self):
        self._pool = ThreadPoolExecutor(CLIENTS)
        self._clients = [self._pool.submit(self._work, random.Random(f"{self._seed} {n}")) for n in range(CLIENTS)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def wait_for(self, kinds, times=1):
        """Until calls of each kind that start from now on have succeeded."""
        first, now = len(self.calls), time.monotonic()

        def succeeded():
            assert not any(client.done() for client in self._clients), "a client has stopped"
            done = [call.kind for call in self.calls[first:] if call.start > now and call.outcome == "ok"]
            return all(done.count(kind) >= times for kind in kinds)

        eventually(succeeded, PATIENCE)

    def read_everything(self):
        def insist(kind, room="", **fields):
            return eventually(lambda: (call := self.call(kind, room, **fields)).answered and call, PATIENCE)

        for path in insist("ls").files:
            room, _, below = path.partition("/")
            insist("read", room, path=below)
        insist("grep")
        insist("find")

    def _work(self, rng):
        well = True
        while not self._stop.wait(rng.random() * (0.05 if well else 1)):
            # After a failure it reads until it is answered, so that an outage does not use up the rooms.
            kind = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0] if well else rng.choice(READS)
            with self._lock:
                while len(self._rooms) < ROOMS:
                    self._rooms[f"{rng.choice('abcdef')}{next(self._numbers)}"] = []
                room, writes = rng.choice(list(self._rooms.items()))
            wide = kind in ("ls", "grep", "find") and rng.random() < 0.1
            call = self.call(kind, "" if wide else room, **self._fields(kind, rng))
            well = call.answered
            if kind in WRITES:
                writes.append(call)
                if len(writes) >= MOST_WRITES or sum(write.doubtful for write in writes) >= MOST_DOUBTS:
                    self._close(room, rng)

    def _close(self, room, rng):
        """It may remove a closed room, so that shards shrink as well as grow and one answer can hold every file."""
        with self._lock:
            if self._rooms.pop(room, None) is None:
                return
            self._kept.append(room)
            if len(self._kept) <= KEPT_ROOMS and rng.random() < 0.4:
                return
            old = self._kept.pop(rng.randrange(len(self._kept)))
        self.call("grep", old)  # The last chance to see that something of it was lost.
        self.call("rm", old)

    def _fields(self, kind, rng):
        def texts(paths):  # Of many lengths, for ls to tell them apart.
            return {path: f"{WORD} {next(self._numbers)} {'x' * rng.randint(1, 60)}\n" for path in paths}

        match kind:
            case "replace" | "create" | "append":
                return {"files": texts([rng.choice(FILES)])}
            case "batch":
                return {"files": texts(rng.sample(FILES, 4))}
            case "import":
                name = f"m{next(self._numbers)}"
                return {"to": name, "files": texts([f"{name}/1.md", f"{name}/2.md"])}
            case "mv":
                return dict(zip(("path", "to"), rng.sample(rng.choice([LOOSE, FOLDERS]), 2), strict=True))
            case "rm":
                return {"path": rng.choice(LOOSE + FOLDERS)}
        return {"path": rng.choice(FILES)} if kind == "read" else {}

    def call(self, kind, room, **fields):
        call = Call(kind, room, time.monotonic(), 0, **fields)
        try:
            self._make(call, f"{self._root}/{room}".rstrip("/"))
        except _Failed as failure:
            call.outcome, call.message = failure.args
            if kind in READS and kind != "find" and call.outcome == "NOT_FOUND":
                call.outcome = "ok"  # It saw no file.
        call.end = time.monotonic()
        self.calls.append(call)
        return call

    def _make(self, call, top):
        uri = f"{top}/{call.path}".rstrip("/")
        writes = [{"uri": f"{top}/{path}", "content": text} for path, text in call.files.items()]
        seen, partial = [], False
        match call.kind:
            case "replace" | "create" | "append":
                self._send("write", mode=call.kind, **writes[0])
            case "batch":
                self._send("batch_write", root_uri=top, operations=writes, wait=False)
            case "import":  # With no `to`, an import that is made twice lands in a second folder.
                self._send("add_resource", temp_file_id=self._upload(call), parent=top, create_parent=True)
            case "mv":
                self._send("mv", from_uri=uri, to_uri=f"{top}/{call.to}")
            case "rm":
                self._send("rm", uri=uri, recursive=True)
            case "read":
                seen = [(uri, self._send("read", uri=uri)["result"])]
            case "ls":
                answer = self._send("ls", uri=uri, recursive=True, output="original", node_limit=100 * LIMIT)
                seen = [(entry["uri"], entry["size"]) for entry in answer["result"] if not entry["isDir"]]
                partial = answer["has_more"]
            case "grep":
                result = self._send("grep", uri=uri, pattern=WORD, node_limit=100 * LIMIT)["result"]
                seen = [(match["uri"], match["content"] + "\n") for match in result["matches"]]
                partial = result["has_more"] or result.get("partial")
            case "find":
                result = self._send("find", query=WORD, target_uri=uri, level=2, limit=LIMIT, read_content=True)[
                    "result"
                ]
                seen = [(hit["uri"], hit["content"]) for hit in result["resources"]]
                partial = len(seen) == LIMIT or result.get("partial")
        for found, value in seen:  # Added up, so that an entry which is listed twice shows.
            path = found.removeprefix(top + "/")
            call.files[path] = call.files[path] + value if path in call.files else value
        call.outcome = "partial" if partial else "ok"

    def _upload(self, call):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for path, text in call.files.items():
                archive.writestr(path.removeprefix(call.to + "/"), text)
        file = (f"{call.to}.zip", content.getvalue())
        return self._request("POST", UPLOAD, files={"file": file})["result"]["temp_file_id"]

    def _send(self, operation, **fields):
        method, route = ROUTES[operation]
        return self._request(method, route, **{"json" if method == "POST" else "params": fields})

    def _request(self, method, route, **content):
        try:
            reply = self._http.request(method, self.cluster.url + PREFIX + route, **content)
        except httpx.TransportError as error:
            raise _Failed("not sent" if isinstance(error, httpx.ConnectError) else "no reply", repr(error)) from None
        if reply.status_code == 200:
            return reply.json()
        if (reply.status_code, reply.text) == (500, "Internal Server Error"):  # Serve has HAProxy word a 502 so.
            raise _Failed("HTTP 502", reply.text)
        ours = reply.text.startswith('{"status":"error"')
        raise _Failed(reply.json()["error"]["code"] if ours else f"HTTP {reply.status_code}", reply.text[:300])


class _Failed(Exception):
    """The outcome, and the message."""
