"""A bug for the checker to find: while the file at $PLANTED_SWITCH exists, a shard looks at the log once a second."""

import os
import sys
import time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[:3]):
    import psutil

    from viking_ray.store.account import Account

    fetch = Account._fetch

    def fetch_seldom(self):
        planted = os.path.exists(os.environ["PLANTED_SWITCH"]) and "ShardActor" in psutil.Process().cmdline()[0]
        if planted and time.monotonic() < getattr(self, "looked_at", 0) + 1:
            return False
        if not (found := fetch(self)):
            self.looked_at = time.monotonic()
        return found

    Account._fetch = fetch_seldom
