"""Downloading one page or file, within limits of size and time."""

import asyncio
import logging
import mimetypes
import re
from contextlib import aclosing, suppress
from contextvars import ContextVar
from email.message import EmailMessage
from pathlib import PurePosixPath
from typing import IO

import httpx
import webencodings
from anyio.from_thread import start_blocking_portal

from viking_ray import limits
from viking_ray.errors import DeadlineExceeded, InvalidArgument, NotFound, PermissionDenied, Unavailable
from viking_ray.ingest import addresses, guard
from viking_ray.ingest.archives import archive_suffix
from viking_ray.parsing.text import text_of

SECONDS, SILENT_SECONDS, REDIRECTS = 600, 30, 10
_SIGN_IN = re.compile(r"/(?:log[_-]?in|sign[_-]?in|sso|saml2?|authorize)(?:[/.]|$)", re.I)
_VAGUE = ("text/plain", "application/octet-stream")
_SCRIPTS = ("", ".php", ".asp", ".aspx", ".jsp", ".cgi", ".do")
_ARCHIVES = {
    "application/x-zip-compressed": ".zip",
    "application/gzip": ".tar.gz",
    "application/x-gzip": ".tar.gz",
    "application/x-bzip2": ".tar.bz2",
    "application/x-xz": ".tar.xz",
}

# These log each URL and each redirect's target, either of which can hold a signature.
_downloading = ContextVar("downloading", default=False)
for _logger in ("httpx", "httpcore.http11"):
    logging.getLogger(_logger).addFilter(lambda _: not _downloading.get())


def download(location: str, file: IO[bytes], guarded: bool) -> str:
    """Fill `file`, and return a name whose extension tells its format."""
    origin = addresses.origin_of(location)
    try:
        # Only a task can be stopped at a deadline, however slowly the server drips its answer.
        with start_blocking_portal() as portal:
            return portal.call(_download, location, file, guarded)
    except TimeoutError:
        raise DeadlineExceeded(f"{origin} took over {SECONDS} s. Download it yourself, and add the file.") from None
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError, OverflowError):
        raise InvalidArgument(f"{origin} is not, or does not lead to, a valid web address. Check it.") from None
    except (httpx.HTTPError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise Unavailable(f"{origin} cannot be downloaded ({cause}). Check the address, then retry.") from None


class _Guarded(httpx.AsyncBaseTransport):
    """Connects to the address that was checked, never through a proxy. The certificate must still be the name's."""

    def __init__(self) -> None:
        # Two names can share an address, but must not share a connection that was verified for one of them.
        self._direct = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        host = request.url.raw_host.decode()
        url = request.url.copy_with(host=guard.checked_address(host))
        extensions = {**request.extensions, "sni_hostname": host}
        pinned = httpx.Request("GET", url, headers=request.headers, extensions=extensions)
        return await self._direct.handle_async_request(pinned)


async def _download(location: str, file: IO[bytes], guarded: bool) -> str:
    _downloading.set(True)
    origin, login = addresses.origin_of(location), addresses.login_of(location)
    headers = {"User-Agent": "viking-ray", "Accept-Encoding": "gzip"}
    client = httpx.AsyncClient(transport=_Guarded() if guarded else None, headers=headers, timeout=SILENT_SECONDS)
    async with asyncio.timeout(SECONDS), client:
        first = request = client.build_request("GET", addresses.without_login(location))
        for _ in range(REDIRECTS):  # httpx would follow them too, but reads each one's body without a limit.
            if (request.url.port or 0) > 65535:
                raise httpx.InvalidURL("port")
            async with aclosing(await client.send(request, stream=True, auth=login)) as reply:
                if reply.next_request is None:
                    _check(reply, first.url, origin)
                    return await _save(reply, file, origin)
                request, login = reply.next_request, None  # It keeps the login only for the same host.
    raise InvalidArgument(f"{origin} redirects more than {REDIRECTS} times. Give the final address.")


def _check(reply: httpx.Response, asked: httpx.URL, origin: str) -> None:
    status = reply.status_code
    if status in (401, 403) or (_SIGN_IN.search(reply.url.path) and not _SIGN_IN.search(asked.path)):
        raise PermissionDenied(
            f"{origin} asks to sign in, or refuses access ({status}). Put credentials in the URL, or download it "
            "yourself. If it is a repository, put git+ before the address."
        )
    if status in (404, 410):
        raise NotFound(f"There is nothing at {origin} ({status}). Check the address.", type="url", resource=origin)
    if status == 429 or status >= 500:
        raise Unavailable(f"{origin} answered {status}. Retry later.")
    if not reply.is_success:
        raise InvalidArgument(f"{origin} answered {status}. Check the address.")
    if re.search(",|br|zstd", reply.headers.get("Content-Encoding", ""), re.I):  # One chunk could fill the memory.
        raise InvalidArgument(f"{origin} is compressed more than once, or not by gzip. Download it, and add the file.")


async def _save(reply: httpx.Response, file: IO[bytes], origin: str) -> str:
    name = _file_name(reply, origin)
    limit = limits.ARCHIVE_BYTES if archive_suffix(name) else limits.FILE_BYTES
    declared = int(reply.headers.get("Content-Length", 0))
    async for chunk in reply.aiter_bytes():
        if max(declared, file.tell() + len(chunk)) > limit:
            raise InvalidArgument(f"{origin} is over the limit of {limit // limits.MIB} MiB. Split it.")
        file.write(chunk)
    encoding = webencodings.lookup(reply.charset_encoding or "")
    if encoding and encoding.name != "utf-8" and not archive_suffix(name):
        file.seek(0)
        if text_of(content := file.read()) is not None:  # Some servers give every file a charset.
            with suppress(UnicodeError):
                text = webencodings.decode(content, encoding, errors="strict")[0]
                file.seek(0)
                file.truncate()
                file.write(text.encode("utf-8-sig"))  # The mark outranks a <meta charset>, which is now wrong.
    file.seek(0)
    return name


def _file_name(reply: httpx.Response, origin: str) -> str:
    message = EmailMessage()
    message["Content-Disposition"] = reply.headers.get("Content-Disposition", "inline")
    given = PurePosixPath((message.get_filename() or "").replace("\\", "/")).name
    # The address that was asked for comes first: a redirect often ends at an opaque key.
    names = [name for name in (given, *(PurePosixPath(u.path).name for u in (httpx.URL(origin), reply.url))) if name]
    name = next((name for name in names if _suffix(name) not in _SCRIPTS), "")
    stem = given or addresses.name_of(origin)
    kind = reply.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if kind in ("text/html", "application/xhtml+xml"):
        if archive_suffix(name) or _suffix(name) in (".pdf", ".docx", ".pptx", ".xlsx"):
            raise InvalidArgument(f"{origin} gave a web page, not the file; perhaps to sign in. Give a direct link.")
        return re.sub(r"(?i)\.html?$", "", stem) + ".html"
    extension = _ARCHIVES.get(kind) or (kind not in _VAGUE and mimetypes.guess_extension(kind))
    return name or next((n for n in names if _suffix(n) and not extension), stem + (extension or ".txt"))


def _suffix(name: str) -> str:
    """The end of 2401.12345v2 is no extension."""
    return match[0].lower() if (match := re.search(r"\.[a-zA-Z]\w*$", name)) else ""
