"""Taking the file out of a multipart request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from viking_ray import scratch
from viking_ray.errors import InvalidArgument
from viking_ray.request_fields import ALWAYS_IGNORED_FIELDS, FieldCheck

_FORM_FIELDS = ("file", "upload_mode")  # Every upload is stored where all gateways see it, whatever its mode.


class _Parser(MultiPartParser):
    """Starlette's own would spool the file to disk in the clear."""

    spool: IO[bytes]

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if upload := self._current_part.file:
            self._current_part.file = UploadFile(self.spool, filename=upload.filename)  # type: ignore[arg-type]


@asynccontextmanager
async def uploaded(request: Request) -> AsyncIterator[tuple[str, IO[bytes]]]:
    """Its name and contents."""
    parser, file = _Parser(request.headers, request.stream(), max_files=1, max_fields=20), None
    with scratch.file() as parser.spool:
        try:
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                form = await parser.parse()
                file = form.get("file")
                if unknown_names := [name for name in form if name not in (*_FORM_FIELDS, *ALWAYS_IGNORED_FIELDS)]:
                    FieldCheck(changes_data=True).report_unknown(unknown_names, _FORM_FIELDS)
        except MultiPartException as error:
            raise InvalidArgument(f"The upload is not valid multipart/form-data: {error.message}") from None
        if not isinstance(file, UploadFile):
            raise InvalidArgument("There is no file. Send multipart/form-data with a part named file.")
        yield file.filename or "file", parser.spool
