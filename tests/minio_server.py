"""A real MinIO on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from conftest import eventually, free_port

KEY, SECRET = "tester", "only-for-tests"


@contextmanager
def minio(folder):
    """Yields the AWS_* variables that lead to it. It has no bucket yet."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH")
    port = free_port()
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--quiet", folder / "minio", "--address", f"127.0.0.1:{port}"]

    def listening():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster", trust_env=False, verify=False).is_success

    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(listening)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()
