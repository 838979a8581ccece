"""The command line and the Python client."""

import asyncio
import json
import os
import pty
import subprocess
import sys

import pytest
from conftest import COMMAND, free_port

from viking_ray import AsyncOpenViking


@pytest.fixture
def run(server):
    def run(*arguments, code=0, **options):
        done = subprocess.run([COMMAND, *arguments, "--url", server.url], capture_output=True, text=True, **options)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr * bool(code)

    return run


def test_every_command(run, root, folder):
    source = folder({"README.md": "# Sea\n\nAll about the open sea.\n", "deep/tides.md": "The moon makes tides.\n"})
    assert run("add", source, "--to", root) == f"{root}: 2 created\n"
    assert run("ls", root) == "deep/      The moon makes tides.\nREADME.md  Sea: All about the open sea.\n"
    assert "\n  tides.md  The moon" in run("tree", root)
    assert run("abstract", root) == "Sea: All about the open sea.\n"
    assert "- deep/: The moon makes tides." in run("overview", root)
    assert run("read", f"{root}/README.md", "--offset", "2") == "All about the open sea.\n"
    assert run("grep", "-i", "MOON", root) == f"{root}/deep/tides.md:1:The moon makes tides.\n"
    assert run("glob", "*/", root) == f"{root}/deep/\n"
    found = run("find", "moon", "--in", root, "--trace")
    assert f"{root}/deep/tides.md:1-1\n      The moon makes tides." in found and f"open      {root}/deep" in found
    run("write", f"{root}/new.md", input="from a pipe")
    run("mv", f"{root}/new.md", f"{root}/moved.md")
    assert json.loads(run("read", f"{root}/moved.md", "--json")) == "from a pipe"
    assert "in 2 groups" in (status := run("status")) and "\n  group 1    warm" in status
    assert "Set recursive" in run("rm", root, code=1)
    run("rm", "-r", root)
    assert '"code": "NOT_FOUND"' in run("rm", root, "--json", code=1)


def test_stored_text_cannot_command_a_terminal(run, server, root):
    run("write", f"{root}/a.md", "\x1b[2Jcleared")
    screen, terminal = pty.openpty()
    subprocess.run([COMMAND, "read", f"{root}/a.md", "--url", server.url], stdout=terminal, check=True)
    assert os.read(screen, 100).decode() == "\ufffd[2Jcleared\r\n"
    assert run("read", f"{root}/a.md") == "\x1b[2Jcleared"


def test_no_server_is_a_clear_error():
    done = subprocess.run([COMMAND, "ls", "--url", f"http://127.0.0.1:{free_port()}"], capture_output=True, text=True)
    assert done.returncode == 1 and "Is `viking-ray serve` running" in done.stderr and "Traceback" not in done.stderr


def imported_by(program):
    script = f"{program}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_command_line_imports_nothing_heavy():
    assert not {"ray", "numpy", "pydantic", "fsspec"} & imported_by("import viking_ray.cli")


def test_embedded_needs_no_ray_and_the_model_reports_to_nobody(tmp_path):
    """ONNX Runtime makes a device id under the cache folder whenever its telemetry is on."""
    modules = imported_by(
        "import os, huggingface_hub.constants\n"
        f"os.environ |= dict.fromkeys(['HOME', 'XDG_CACHE_HOME'], {str(tmp_path)!r})\n"
        "del os.environ['ORT_DISABLE_TELEMETRY']\n"
        f"import viking_ray; viking_ray.SyncOpenViking({str(tmp_path / 'store')!r}).find('a')"
    )
    assert "onnxruntime" in modules and "ray" not in modules
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize("remote", [False, True])
def test_the_async_twin(server, tmp_path, root, remote):
    async def use():
        async with (
            AsyncOpenViking(url=server.url) if remote else AsyncOpenViking(tmp_path, embedder="static") as client
        ):
            await asyncio.gather(*(client.write(f"{root}/log.md", f"{n}\n", "append") for n in range(20)))
            return await client.read(f"{root}/log.md"), await client.find("7", root), await client.is_healthy()

    text, found, healthy = asyncio.run(use())
    assert sorted(map(int, text.split())) == list(range(20)) and healthy
    assert found.resources[0].uri == found["resources"][0]["uri"] == f"{root}/log.md"


def test_a_mistyped_store_or_url_is_an_error(tmp_path):
    for place in (["--data", tmp_path / "typo"], ["--url", "http://127.0.0.1:abc"]):
        done = subprocess.run([COMMAND, "ls", *place], capture_output=True, text=True)
        assert done.returncode == 1 and done.stderr.startswith("Error: ")
    assert not (tmp_path / "typo").exists()


def test_the_client_works_after_a_fork(server):
    program = (
        f"import os, viking_ray; client = viking_ray.SyncOpenViking(url='{server.url}'); client.ls()\n"
        "os.wait() if os.fork() else print(client.ls()[0].name)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "agent\n"
