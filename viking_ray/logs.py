"""A server's log: one JSON object a line, on standard error. It holds no key, query or URI."""

import json
import logging
import os
import re
import sys
import threading
import traceback
from datetime import UTC, datetime
from typing import Any

from viking_ray.errors import VikingError

_FRAME = re.compile(r'File "([^"]+\.py)", line (\d+), in ([\w<>]+)')


class Json(logging.Formatter):
    """An unforeseen error's message may quote anything, so only its type and its frames are kept."""

    def format(self, record: logging.LogRecord) -> str:
        args = tuple(map(_safe, record.args or ()))
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.msg % args if args else record.msg,
            **getattr(record, "fields", {}),
            "logger": record.name,
            "pid": record.process,
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An actor's frames are only in the text. So is any traceback that a user pasted, whose files are not here.
            text = "".join(traceback.format_exception(error))
            frames = [frame for frame in _FRAME.findall(text) if os.path.isfile(frame[0])]
            line |= {"exception": type(error).__name__, "stack": ["{}:{} {}".format(*frame) for frame in frames]}
        return json.dumps(line)


def write_json() -> None:
    handler, logger = logging.StreamHandler(sys.__stderr__), logging.getLogger("viking_ray")
    handler.setFormatter(Json())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    threading.excepthook = _died


def _died(thread: threading.ExceptHookArgs) -> None:
    if thread.exc_type is not SystemExit:
        logging.getLogger(__name__).error("A thread died", exc_info=thread.exc_value)


def _safe(value: Any) -> Any:
    if isinstance(value, VikingError):  # A name may hold spaces, so nothing tells where a URI ends.
        return re.sub(r"(?s)viking://.*", "[a URI, and the rest]", str(value))
    return type(value).__name__ if isinstance(value, BaseException) else value
