"""Calling a parser in another process, so that a file that hangs it, bloats it or crashes it fails alone.

A child serves one call at a time and is kept for the next, since its imports take seconds. It is a fresh interpreter
on two pipes: `multiprocessing` would run the user's script again, and a fork would copy Ray's threads' locks.
"""

import faulthandler
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from viking_ray.formats.outcome import Limits, Unreadable, Unsupported
from viking_ray.limits import MIB

IDLE_SECONDS = 60.0
_WATCH_SECONDS = 0.05
_turns = threading.Semaphore(4)  # A child with its libraries takes about 150 MB.
_idle: list["_Child"] = []  # Whoever removes a child from here owns it.


def call(function: str, limits: Limits, *arguments: object) -> Any:
    """Call "module:name". Waiting for a turn does not count against the limits."""
    with _turns:
        child = _take()
        try:
            result = child.call(function, limits, arguments)
        except BaseException:
            child.kill()
            raise
        if child.mib < limits.memory_mib / 2:
            _idle.append(child)
        else:  # What it did not give back would count against the next file.
            child.kill()
    if isinstance(result, Exception):
        raise result
    return result


def _take() -> "_Child":
    with suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:
            pass
        return child
    return _Child()


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout
        self.mib = 0.0
        self._verdict = ""  # Which limit it was killed for.
        self._limits: Limits | None = None  # Of the call in progress.
        self._since, self._judging = time.monotonic(), threading.Lock()
        # On Windows the process that we started may be only a launcher, so the interpreter says which it is.
        threading.Thread(target=self._watch, args=[pickle.load(self._replies)], daemon=True).start()

    def call(self, function: str, limits: Limits, arguments: tuple[object, ...]) -> object:
        with self._judging:
            self._since, self._limits = time.monotonic(), limits
        try:
            pickle.dump((function, limits.seconds, arguments), self._requests)
            self._requests.flush()
            return pickle.load(self._replies)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            raise Unreadable(self._verdict or "crashed its parser. Open it and save a new copy") from None
        finally:
            with self._judging:
                self._since, self._limits = time.monotonic(), None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _watch(self, pid: int) -> None:
        """Memory is sampled, since only Linux would enforce a limit, and on address space rather than on use."""
        import psutil

        with suppress(psutil.Error, OSError), self.process:
            interpreter = psutil.Process(pid)
            while self.process.poll() is None:
                time.sleep(_WATCH_SECONDS)
                self.mib = interpreter.memory_info().rss / MIB
                with self._judging:
                    self._judge(time.monotonic() - self._since)

    def _judge(self, seconds: float) -> None:
        if not (limits := self._limits):
            if seconds > IDLE_SECONDS:
                with suppress(ValueError):  # A caller has just taken it.
                    _idle.remove(self)
                    self.kill()
        elif seconds > limits.seconds or self.mib > limits.memory_mib:
            limit = f"{limits.seconds:g} s" if seconds > limits.seconds else f"{limits.memory_mib} MiB of memory"
            self._verdict = f"was not parsed within the limit of {limit}. Split it, or raise the limit"
            self.kill()


def serve() -> None:
    """The child's side."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1, 2):  # What libraries print must reach neither the pipe nor the user's terminal.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, and is not the file's fault.
    calls: queue.SimpleQueue[tuple[str, float, tuple[object, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:  # The pipe closes however the parent ends.
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    reply: object = os.getpid()
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = _answer(*calls.get())


def _answer(function: str, seconds: float, arguments: tuple[object, ...]) -> object:
    # This ends an orphan whose parser hangs while it holds the interpreter's lock, which `listen` needs.
    faulthandler.dump_traceback_later(min(seconds, 1e6) + 5, exit=True)
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except (Unreadable, Unsupported) as error:
        return error
    except Exception as error:  # Parsers raise whatever a damaged file leads them to.
        return Unreadable(f"cannot be parsed ({type(error).__name__}: {str(error)[:200]}). Open it and save a new copy")
    finally:
        faulthandler.cancel_dump_traceback_later()
