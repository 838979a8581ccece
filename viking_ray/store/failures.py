"""What a failure of storage means: that a retry may pass, or that the set-up must change."""

import errno
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from viking_ray.errors import FailedPrecondition, Unavailable

R = TypeVar("R")
P = ParamSpec("P")
ATTEMPTS, PATIENCE_SECONDS = 4, 10  # No attempt starts later than that.
THROTTLING_TIMEOUT_SECONDS = 30  # How long a request is retried while the store answers 503 or 429.
MAX_BACKOFF_SECONDS = 4
_SET_UP = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENOTSUP, errno.ENOSYS)
_FULL = (errno.ENOSPC, errno.EDQUOT, "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "NoSuchUpload")
Rollback = Callable[[Exception], None]
_rollbacks = ContextVar[list[Rollback] | None]("rollbacks", default=None)
log = logging.getLogger(__name__)


class Full(Unavailable):
    pass


class Erased(Unavailable):
    """A vacuum took what this request was using. It will find what it needs if it starts again."""


class Contended(Unavailable):
    """Other writers won every race for the next log record. The change was not applied."""


def retrying(name: str, attempt: Callable[[], R], outage_timeout_seconds: float = 0) -> R:
    """Call `attempt`, with exponential backoff. Any transient error is retried for `outage_timeout_seconds`."""
    started, error_count = time.monotonic(), 0
    backoff_seconds, is_logged = 0.08, False
    while True:
        try:
            return attempt()
        except Exception as error:  # Each driver has errors of its own.
            cause = str(getattr(error, "strerror", "") or error).rstrip(".") or type(error).__name__
            failed = f"Storage failed at {name}: {cause}."
            if code_of(error) in _FULL:
                cure = "Free some space, or remove files and run `viking-ray vacuum`, then retry."
                raise Full(f"{failed} {cure}") from error
            if is_set_up(error):
                cure = "Check the store's address, keys and permissions. A mount must have hard links."
                raise FailedPrecondition(f"{failed} {cure}") from error
            elapsed_seconds = time.monotonic() - started
            if _is_throttling(error):
                is_exhausted = elapsed_seconds > THROTTLING_TIMEOUT_SECONDS
                cure = f"The store throttled this request for {elapsed_seconds:.0f} s. Reduce the load, then retry."
            else:
                error_count += 1
                is_exhausted = error_count >= ATTEMPTS or elapsed_seconds > PATIENCE_SECONDS
                cure = "Check that the store is up, then retry."
            if is_exhausted and elapsed_seconds >= outage_timeout_seconds:
                raise Unavailable(f"{failed} {cure}") from error
            if is_exhausted and not is_logged:
                log.warning("%s Retrying for up to %.0f s.", failed, outage_timeout_seconds)
                is_logged = True
            time.sleep(random.uniform(backoff_seconds / 4, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)


def starting_again(function: Callable[P, R]) -> Callable[P, R]:
    """For an operation that begins with a look. Each attempt that fails runs its rollbacks."""

    def run_attempt(*args: P.args, **options: P.kwargs) -> R:
        token = _rollbacks.set(rollbacks := list[Rollback]())
        try:
            return function(*args, **options)
        except Exception as error:
            for rollback in rollbacks:
                rollback(error)
            raise
        finally:
            _rollbacks.reset(token)

    @wraps(function)
    def run(*args: P.args, **options: P.kwargs) -> R:
        for _ in range(ATTEMPTS - 1):
            with suppress(Erased):
                return run_attempt(*args, **options)
        return run_attempt(*args, **options)

    return run


def add_rollback(rollback: Rollback) -> None:
    """Have `rollback(error)` called if the enclosing `starting_again` operation fails. Outside one, do nothing."""
    if (rollbacks := _rollbacks.get()) is not None:
        rollbacks.append(rollback)


def code_of(error: Exception) -> str | int | None:
    """S3's own code, which s3fs keeps only in the cause, or else the system's."""
    return _reply(error).get("Error", {}).get("Code") or getattr(error, "errno", None)


def is_set_up(error: Exception) -> bool:
    if status := _reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode"):
        refused = status == 501 or (300 <= status < 500 and status not in (408, 409, 412, 429, 499))
        return refused and code_of(error) not in _PASSING
    unusable = type(error).__name__.endswith(("CredentialsError", "ValidationError", "ProfileNotFound", "SSLError"))
    return (
        unusable or isinstance(error, PermissionError | ValueError | NotImplementedError) or code_of(error) in _SET_UP
    )


def _is_throttling(error: Exception) -> bool:
    return _reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode") in (429, 503)


def _reply(error: Exception) -> dict[str, dict[str, int]]:
    reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return reply if isinstance(reply, dict) else {}
