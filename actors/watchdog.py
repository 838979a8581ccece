"""Cleans up after a private Ray cluster whose driver was killed. Ray's agents would otherwise keep running.

The watchdog is a shell that blocks on a pipe from the driver. The kernel closes the pipe however the driver ends, and
only then does the shell start Python. The cluster's processes are identified by a variable in their environment, so
those that were started just before the kill are found too.
"""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

CLUSTER_ID_VARIABLE = "PRIVATE_RAY_CLUSTER_ID"
_POLL_SECONDS = 0.1


@contextmanager
def watch_driver(*directories: str) -> Iterator[dict[str, str]]:
    """Yields environment variables. If this process dies in the block, every process that has them is killed, and
    `directories` are removed."""
    cluster_id = secrets.token_hex(16)
    cleanup_command = [sys.executable, "-P", "-m", __name__, cluster_id, *directories]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line; exec "$@"', "viking-ray-watchdog", *cleanup_command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to the driver's process group must not reach it.
    ) as watchdog:
        try:
            # Without SPT_NOENV, Ray's setproctitle overwrites the environment that other processes can read.
            yield {CLUSTER_ID_VARIABLE: cluster_id, "SPT_NOENV": "1"}
        finally:
            watchdog.kill()


def find_processes(cluster_id: str) -> list[psutil.Process]:
    """The running processes whose environment has `cluster_id`, and their descendants."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid() and process.environ().get(CLUSTER_ID_VARIABLE) == cluster_id:
                processes += [process, *process.children(recursive=True)]
    return processes


def clean_up_cluster(cluster_id: str, directories: list[str]) -> None:
    while processes := find_processes(cluster_id):  # Repeated, since one may have started another meanwhile.
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_POLL_SECONDS)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    clean_up_cluster(sys.argv[1], sys.argv[2:])
