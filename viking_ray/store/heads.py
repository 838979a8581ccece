"""Head markers. A log ends at its first absent record, so it cannot show by itself that its newest records are lost.

The empty object `heads/<n>` says that record n was committed. A marker is written only after its record is durable, so
no crash leaves one that is ahead of the log. The empty object `account-markers/<account>` says the same of record 1.
It is outside the account's directory, so the loss of that whole directory is detected too.
"""

import re

from viking_ray.store.objects import ACCOUNT_MARKERS, Objects
from viking_ray.store.reserve import ReserveAccess, use_reserve


def write_head_marker(objects: Objects, account_prefix: str, number: int) -> None:
    objects.sync_directory(f"{account_prefix}/log")
    with use_reserve(ReserveAccess.CHECKPOINT):
        objects.create(f"{account_prefix}/heads/{number:020}", b"")
        if not _has_account_marker(objects, account_prefix):
            objects.create(_get_account_marker_name(account_prefix), b"")


def find_last_record_number(objects: Objects, account_prefix: str) -> int:
    """The highest record number that a record, a checkpoint or a marker shows to have been committed."""
    prefixes = [f"{account_prefix}/{kind}" for kind in ("log", "checkpoints", "heads")]
    numbers = [number for prefix in prefixes for number in list_numbers(objects, prefix)]
    return max(numbers) if numbers else int(_has_account_marker(objects, account_prefix))


def list_numbers(objects: Objects, prefix: str) -> list[int]:
    """The numbers of the numbered objects below `prefix`, in ascending order."""
    return [int(name) for name in objects.names(prefix) if re.fullmatch("[0-9]{20}", name)]


def _has_account_marker(objects: Objects, account_prefix: str) -> bool:
    return objects.get(_get_account_marker_name(account_prefix)) is not None


def _get_account_marker_name(account_prefix: str) -> str:
    return f"{ACCOUNT_MARKERS}/{account_prefix.removeprefix('accounts/')}"
