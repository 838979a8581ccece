"""A file that is too much for its parser fails alone, and parsers leave nothing behind."""

import io
import os
import struct
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from conftest import eventually
from PIL import Image
from samples import PROSE, endless_pdf, pdf, raw_pdf, saved, word, workbook

from viking_ray.formats import child
from viking_ray.formats.convert import Limits, Unreadable, convert

GOOD = pdf([PROSE])


def script(folder, source):
    """A user's script, with no `__main__` guard."""
    (folder / "script.py").write_text(f"from viking_ray.formats.convert import *\n{source}")
    env = {name: value for name, value in os.environ.items() if name != "DO_NOT_TRACK"}
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_file_that_hangs_its_parser_fails_alone():
    with ThreadPoolExecutor(6) as threads:
        started = time.monotonic()
        endless = threads.submit(convert, "endless.pdf", endless_pdf(), Limits(seconds=2))
        good = threads.map(lambda n: convert("a.pdf", pdf([f"Page of {n}"])).text, range(10))
        assert list(good) == [f"<!-- page 1 -->\nPage of {n}\n" for n in range(10)]
        with pytest.raises(Unreadable, match="was not parsed within the limit of 2 s"):
            endless.result()
    assert time.monotonic() - started < 30
    assert PROSE in convert("a.pdf", GOOD).text


def test_a_file_that_needs_too_much_memory_fails_alone():
    with pytest.raises(Unreadable, match="within the limit of 300 MiB of memory"):
        convert("a.pdf", raw_pdf("/Next Do", ["/Next Do " * 10] * 9), Limits(memory_mib=300))
    assert PROSE in convert("a.pdf", GOOD).text


def test_a_child_is_kept_until_it_dies_or_is_idle(monkeypatch):
    first = child.call("os:getpid", Limits())
    child.call("os:write", Limits(), 1, b"What a library prints is not a reply.")
    assert child.call("os:getpid", Limits()) == first != os.getpid()
    with pytest.raises(Unreadable, match="crashed its parser"):
        child.call("os:_exit", Limits(), 1)

    second = child.call("os:getpid", Limits())
    psutil.Process(second).kill()
    eventually(lambda: not psutil.pid_exists(second), 10)

    third = child.call("os:getpid", Limits())
    monkeypatch.setattr(child, "IDLE_SECONDS", 0)
    eventually(lambda: not psutil.pid_exists(third), 10)
    assert PROSE in convert("a.pdf", GOOD).text


def test_a_busy_child_dies_with_its_parent(tmp_path):
    source = f"""from viking_ray.formats import child
convert("a.pdf", {GOOD!r})
print(child.call("os:getpid", Limits()), flush=True)
convert("a.pdf", {endless_pdf()!r})"""
    with script(tmp_path, source) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.3)
        parent.kill()
    eventually(lambda: has_ended(pid), 10)


def test_text_needs_no_parser_and_no_child(tmp_path):
    source = """import sys, psutil
convert("a.md", b"# Tides"), convert("a.json", b"{}"), convert("a.html", b"<p>{{ tide }}</p>")
print({"PIL", "pypdfium2", "unstructured", "pandas", "clevercsv"} & set(sys.modules), psutil.Process().children())"""
    assert script(tmp_path, source).communicate()[0] == "set() []\n"


def test_parsers_ask_nothing_of_the_network(tmp_path):
    (tmp_path / "a.docx").write_bytes(word(PROSE))
    (tmp_path / "watch.py").write_text("""import sys
seen = []
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect", "urllib.Request"):
        seen.append(event)
        raise OSError(event)
def start(): sys.addaudithook(refuse)
def report(): return seen, "spacy" in sys.modules""")
    source = """from viking_ray.formats import child
child.call("watch:start", Limits())
print(convert("a.docx", open("a.docx", "rb").read()).text, child.call("watch:report", Limits()), sep="")"""
    assert script(tmp_path, source).communicate()[0] == f"{PROSE}\n([], False)\n"


def test_a_missing_extra_names_its_install_command(tmp_path):
    (tmp_path / "unstructured.py").write_text("raise ModuleNotFoundError(name='unstructured')")
    source = """try: convert("a.html", b"<html><p>Tides</p></html>")
except Unreadable as error: print(error, convert("a.csv", b"a,b").text)"""
    assert script(tmp_path, source).communicate()[0] == (
        "needs unstructured, which is not installed. Run `pip install '.[documents]'` in viking-ray's checkout "
        "Columns: a, b\n\n"
    )


def test_what_would_expand_hugely_is_refused():
    file = io.BytesIO(word(PROSE))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("word/media/zeros", b"")
        archive.getinfo("word/media/zeros").file_size = 2**30
    with pytest.raises(Unreadable, match="expands to more than the limit of 512 MiB"):
        convert("a.docx", file.getvalue())

    bitmap = bytearray(saved(Image.new("1", (8, 8)), "BMP"))
    struct.pack_into("<ii", bitmap, 18, 50_000, 50_000)
    with pytest.raises(Unreadable, match="over the limit of 180 megapixels"):
        convert("a.bmp", bytes(bitmap))

    with pytest.raises(Unreadable, match="more text than the limit of 64 MiB"):
        convert("a.csv", b"sep=,\n" + b"name" * 25_000 + b",b\n" + b"1,2\n" * 700)


def test_a_workbook_over_the_cell_limit_is_refused():
    rows = [{16_000: "wide"}, *[["narrow"]] * 200]
    assert "narrow" in convert("a.xlsx", workbook(First=rows)).text
    with pytest.raises(Unreadable, match="is over the limit of 5,000,000 cells"):
        convert("a.xlsx", workbook(First=rows, Second=rows))
