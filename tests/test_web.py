"""Pages and files by URL, and the guard on them."""

import gzip
import itertools
import logging
import time
from base64 import b64encode

import pytest
from remotes import QUOTED, TOKEN, certificate_for, pretend_public, refused, serving, take
from test_locations import tarred

from viking_ray import limits
from viking_ray.errors import DeadlineExceeded, InvalidArgument, NotFound, PermissionDenied, Unavailable
from viking_ray.ingest import guard, web
from viking_ray.ingest.addresses import name_of
from viking_ray.parsing.text import text_of

HTML = {"Content-Type": "text/html"}


@pytest.mark.parametrize(
    ("path", "headers", "file"),
    [
        ("/", HTML, "127.0.0.1.html"),
        ("/guide/", HTML, "guide.html"),
        ("/page.php?id=2", HTML, "page.html"),
        ("/README.md", HTML, "README.html"),
        ("/a%20b.py", {"Content-Type": "text/plain"}, "a b.py"),
        ("/2401.12345", {"Content-Type": "application/pdf"}, "2401.12345.pdf"),
        ("/get.php", {"Content-Disposition": "attachment; filename*=UTF-8''..%2F%E6%BD%AE.docx"}, "潮.docx"),
        ("/LICENSE", {}, "LICENSE.txt"),
    ],
)
def test_a_download_is_named_for_its_format(path, headers, file):
    with serving(lambda _: (200, headers, b"text")) as server:
        source, contents = take(url := f"http://{server.host}{path}")
    assert (contents, source.name, source.origin) == ({file: b"text"}, name_of(url), url)


def test_the_headers_charset_is_honoured():
    headers = {"Content-Type": "text/html; charset=ISO-8859-2", "Content-Encoding": "gzip"}
    with serving(lambda _: (200, headers, gzip.compress("łąka".encode("iso8859-2")))) as server:
        source, contents = take(f"http://{server.host}/a", source_name="Release 1.2")
    assert (source.name, text_of(contents["Release 1.2.html"])) == ("Release 1.2", "łąka")


def test_an_archive_behind_a_login_and_a_redirect(caplog):
    caplog.set_level(logging.DEBUG)
    with (
        serving(lambda _: (200, {"Content-Type": "application/gzip"}, tarred({"a.md": b"a"}, "gz"))) as store,
        serving(lambda _: (302, {"Location": f"http://{store.host}/blob?sig=s3cr3t"}, b"")) as front,
    ):
        source, contents = take(f"http://me:{QUOTED}@{front.host}/latest?token=s3cr3t")
    assert (contents, source.name, source.origin) == ({"a.md": b"a"}, "latest", f"http://{front.host}/latest")
    assert front.seen[0].headers["Authorization"] == "Basic " + b64encode(f"me:{TOKEN}".encode()).decode()
    assert "Authorization" not in store.seen[0].headers and "s3cr3t" not in caplog.text


def test_failures_say_why(monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", limits.MIB)
    answers = {
        "/gone": (NotFound, "nothing at", 404, {}, b""),
        "/shut": (PermissionDenied, "sign in", 401, {}, b""),
        "/repo": (PermissionDenied, "git\\+", 302, {"Location": "/users/sign_in"}, b""),
        "/down": (Unavailable, "Retry", 503, {}, b""),
        "/short": (Unavailable, "cannot be downloaded", 200, {"Content-Length": "9"}, b"cut"),
        "/loop": (InvalidArgument, "redirects", 302, {"Location": "/loop"}, b""),
        "/file": (InvalidArgument, "valid web address", 302, {"Location": "file:///a.md"}, b""),
        "/a.pdf": (InvalidArgument, "not the file", 200, HTML, b"Sign in"),
        "/endless": (InvalidArgument, "limit of 1 MiB", 200, {}, itertools.repeat(b"x" * 9000)),
        "/drip": (DeadlineExceeded, "took over", 200, {}, (time.sleep(0.05) or b"x" for _ in itertools.count())),
    }
    with serving(lambda asked: answers.get(asked.path.split("?")[0], (0, 0, 200, HTML, b"Sign in"))[2:]) as server:
        for path, (kind, message, *_) in answers.items():
            monkeypatch.setattr(web, "SECONDS", 0.3 if path == "/drip" else 60)
            refused(kind, message, f"http://me:{QUOTED}@{server.host}{path}?key=s3cr3t")


def test_the_guard_refuses_loopback():
    with serving(lambda _: (200, {}, b"private")) as server:
        for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"):
            refused(PermissionDenied, "allow_private_networks", f"http://{host}:{server.server_port}/", guarded=True)
    assert server.seen == []


def test_the_guard_checks_each_hop_and_connects_where_it_checked(tmp_path, monkeypatch):
    asked = pretend_public(monkeypatch)

    def answer(request):
        places = {"/out": f"https://private.localhost:{server.server_port}/a.md", "/in": "/a.md"}
        return (302, {"Location": places[request.path]}, b"") if request.path in places else (200, {}, b"a")

    with serving(answer, certificate_for("public.test", tmp_path, monkeypatch)) as server:
        site = f"public.test:{server.server_port}"  # No resolver but the guard's knows it.
        assert take(f"https://{site}/in", guarded=True)[1] == {"a.md": b"a"}
        assert (asked, server.seen[0].headers["Host"]) == (["public.test"] * 2, site)
        refused(PermissionDenied, "allow_private_networks", f"https://{site}/out", guarded=True)
        refused(Unavailable, "certificate", f"https://public.localhost:{server.server_port}/a.md", guarded=True)
    assert [request.path for request in server.seen] == ["/in", "/a.md", "/out"]


def test_which_addresses_are_public(monkeypatch):
    """Arithmetic only: nothing is looked up or connected to."""
    private = "10.0.0.1 100.64.0.1 169.254.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1%lo fd00::1 64:ff9b::a00:1 2002:a00:1::"
    assert [address for address in private.split() if guard.is_public(address)] == []
    assert all(map(guard.is_public, ["1.2.3.4", "2a00::1", "64:ff9b::102:304"]))
    monkeypatch.setattr(guard, "resolve", lambda host: ["1.2.3.4", "127.0.0.1"])
    with pytest.raises(PermissionDenied):
        guard.checked_address("mixed.test")
