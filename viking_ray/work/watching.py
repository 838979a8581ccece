"""Runs the imports that repeat, one at a time."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from viking_ray import requests, uris
from viking_ray.catalog import watches
from viking_ray.errors import VikingError
from viking_ray.identity import Identity
from viking_ray.store.records import PutWatch
from viking_ray.work.intake import Intake, add

WATCHING_AFTER = 5  # Seconds. A command that opens the store for a moment should not take a watch's turn.


class Watcher:
    def __init__(self, intake: Intake, commit: Callable[..., Any]) -> None:
        self._intake, self._account, self._commit = intake, intake.account, commit
        self._started, self.thread = time.monotonic(), threading.Thread()

    def tick(self) -> None:
        settled = time.monotonic() - self._started > WATCHING_AFTER
        if not self.thread.is_alive() and (due := watches.due(self._account.state, time.time() if settled else 0)):
            self.thread = threading.Thread(target=self._repeat, args=due[:1], daemon=True)
            self.thread.start()

    def _repeat(self, watch: PutWatch) -> None:
        user = self._account.state.users.get(watch.user)  # If the claim succeeds, they have not been deleted since.
        if self._commit(watches.claim, watch):
            try:
                local = watch.local and self._intake.config.mode == "dev"
                who = Identity(self._account.name, watch.user, local, proof=user.incarnation if user else b"")
                request = requests.Add.parse(watch.request | {"to": uris.show(watch.path)})
                error = "; ".join(add(self._intake, uuid.uuid4().hex, who, request, watch)["errors"][:10])
            except VikingError as failure:
                error = str(failure)
            self._commit(watches.finish, watch.id, error)
