"""The keys of the excerpts that a session's last searches returned, for `dedup_turns`.

They are held in memory by the catalog's process, which every gateway reaches and which runs at normal priority. The
worker would not do: it runs at idle priority. A restart loses the keys, which only causes repeated excerpts.
"""

import threading
from collections.abc import Hashable

from cachetools import TTLCache

from viking_ray.store.account import Account

_keys_by_session: TTLCache[Hashable, list[list[Hashable]]] = TTLCache(10_000, 86400)
_lock = threading.Lock()


def get_recent_keys(account: Account, session: Hashable, turn_count: int) -> set[Hashable]:
    """The keys that were recorded for the last `turn_count` searches of `session`."""
    with _lock:
        turns = _keys_by_session.get((account.objects.url, account.name, session), [])
    return {key for keys in turns[:turn_count] for key in keys}


def record_keys(account: Account, session: Hashable, turn_count: int, keys: list[Hashable]) -> None:
    """Record one search's `keys`, and keep only the last `turn_count` searches of `session`."""
    cache_key = (account.objects.url, account.name, session)
    with _lock:
        _keys_by_session[cache_key] = [keys, *_keys_by_session.get(cache_key, [])][:turn_count]
