"""A command that is killed leaves nothing of its private Ray cluster behind."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import COMMAND, eventually

from viking_ray.ports import free_port


def get_command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("subcommand", "awaited_process"), [("ingest", "ray::IDLE"), ("serve", "ray::ServeReplica")])
def test_sigkill_leaves_no_process_of_the_cluster(tmp_path, folder, subcommand, awaited_process):
    source = folder({f"{number}.md": f"Heron {number}." for number in range(200)})
    arguments = [source] if subcommand == "ingest" else ["--port", str(free_port())]
    command = [COMMAND, subcommand, *arguments, "--data", tmp_path / "store", "--embedder", "static"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as driver:

        def list_descendants():
            return psutil.Process(driver.pid).children(recursive=True)

        try:
            eventually(
                lambda: any(get_command_line(each).startswith(awaited_process) for each in list_descendants()), 400
            )
            descendants = list_descendants()
            command_lines = " ".join(map(get_command_line, descendants))
        finally:
            driver.kill()
    try:
        eventually(lambda: not any(map(is_alive, descendants)), 60)
    finally:
        for process in filter(is_alive, descendants):
            print("Still running:", get_command_line(process))
            process.kill()
    assert not Path(re.search(r"(/tmp/viking-\w+)/session", command_lines)[1]).exists()
