"""Joining the Ray cluster at RAY_ADDRESS, or running a private one that calls nobody and leaves nothing behind."""

import gc
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray.exceptions import AuthenticationError
from viking_ray.actors import is_private
from viking_ray.actors.watchdog import watch_driver

from viking_ray import scratch
from viking_ray.errors import Unavailable

NAMESPACE = "viking-ray"
JOB_NICENESS = 10


@contextmanager
def connect(environment: dict[str, str] | None = None) -> Iterator[None]:
    """Every worker of this job gets `environment`."""
    environment = environment or {}
    options: dict[str, Any] = {"namespace": NAMESPACE, "logging_level": logging.ERROR}
    if is_private():
        with _private(environment, options):
            yield
        return
    address = os.environ["RAY_ADDRESS"]
    # Any hook imports the package before Ray puts the working directory, which may be a checkout, on a worker's path.
    runtime_env = {"env_vars": environment, "worker_process_setup_hook": "viking_ray.actors.is_private"}
    try:
        ray.init(address, runtime_env=runtime_env, **options)
    except (ConnectionError, AuthenticationError) as error:
        raise Unavailable(f"Cannot join Ray at {address}: {error} Unset RAY_ADDRESS for a private cluster.") from None
    try:
        yield
    finally:
        ray.shutdown()


def on_this_node() -> dict[str, Any]:
    """Options for a task or actor that needs this machine's files or ports."""
    return on_node(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node}}


def living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def collect_seldom() -> None:
    """A batch of queries makes thousands of objects that die by their counts, and need no search for cycles."""
    gc.freeze()
    gc.set_threshold(50_000)


def yield_to_queries() -> None:
    """Give this process the lowest CPU priority."""
    for thread in psutil.Process().threads() if psutil.LINUX else ():  # There, each thread has its own.
        with suppress(OSError):  # It has ended, or a sandbox forbids it.
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))  # A query then takes the core at once.
    os.setpriority(os.PRIO_PROCESS, 0, 19)


def yield_to_a_server() -> None:
    """For a job and its Ray, once that has started: on a busy machine, a start at low priority times out."""
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error, OSError):
            for task in [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]:
                os.setpriority(os.PRIO_PROCESS, task, max(JOB_NICENESS, os.getpriority(os.PRIO_PROCESS, task)))
    if os.getsid(0) == os.getpid():  # Linux may share the CPU among sessions first, and this one is the job's alone.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(JOB_NICENESS))


@contextmanager
def _private(environment: dict[str, str], options: dict[str, Any]) -> Iterator[None]:
    # Whoever reaches one of Ray's ports can run code, and the machine's other users reach loopback.
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Ray keeps sockets in this folder, and their paths may not be long.
    with (
        tempfile.TemporaryDirectory(prefix="viking-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        scratch.folder() as spilled,  # Ray writes there, in the clear, what its object store has no room for.
        watch_driver(folder, spilled) as cluster_variables,
    ):
        others = set(psutil.Process().children(recursive=True))
        # A head that finds no such file in its home asks the cloud providers' metadata addresses where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        runtime_env = {
            "env_vars": {**environment, "HOME": str(Path.home())},
            "worker_process_setup_hook": "viking_ray.actors.loopback.keep_to_loopback",
        }
        try:
            # By default Ray would put every actor, and so every query, behind its own housekeeping.
            with patch.dict(
                os.environ, cluster_variables, HOME=folder, RAY_worker_niceness="0", RAY_AUTH_SKIP_METRICS="0"
            ):
                ray.init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=256 * 2**20,  # Contents travel through the store, not through Ray.
                    object_spilling_directory=spilled,
                    runtime_env=runtime_env,
                    _temp_dir=folder,
                    **options,
                )
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=5)
