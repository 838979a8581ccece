"""The wheel, outside the checkout, on a machine that cannot reach the model hub."""

import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import free_port

from viking_ray.models import minilm

CHECKOUT = Path(__file__).parent.parent
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment of its own for the wheel. It borrows the libraries, but not the link to the checkout."""
    home = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(CHECKOUT, home / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([UV, "build", "-q", "--wheel", source, "-o", home / "dist"], check=True)
    shutil.rmtree(source)
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, home / "env"], check=True)
    subprocess.run([UV, "pip", "install", "-q", "-p", home / "env", "--no-deps", *home.glob("dist/*.whl")], check=True)
    (packages,) = home.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return home / "env/bin"


def run(installed, tmp_path, hub_port, *arguments):
    env = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{hub_port}"}
    command = [installed / "viking-ray", *arguments, "--data", tmp_path / "store"]
    return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)


def test_the_wheel_has_every_module(installed):
    sources = {path.relative_to(CHECKOUT / "viking_ray") for path in CHECKOUT.glob("viking_ray/**/*.py")}
    sources |= {
        path.relative_to(CHECKOUT)
        for top in ("actors", "benchmarks", "jobs", "serve")
        for path in CHECKOUT.glob(f"{top}/**/*.py")
    }
    (package,) = installed.parent.glob("lib/*/site-packages/viking_ray")
    assert {path.relative_to(package) for path in package.glob("**/*.py")} == sources


def test_with_the_model_in_a_folder_nothing_is_downloaded(installed, tmp_path, folder):
    model = folder(
        {name: minilm._locate(name, "").read_bytes() for name in (minilm.WEIGHTS, minilm.VOCABULARY)}, "model"
    )
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        try:
            source = folder({"a.md": "Sourdough rises.", "b.md": "Magma rises."})
            added = run(installed, tmp_path, hub.server_port, "add", source, "--embedder", f"minilm:{model}")
            found = run(installed, tmp_path, hub.server_port, "find", "volcano")
        finally:
            hub.shutdown()
    assert added.returncode == 0, added.stderr
    assert (found.stdout.split()[1], asked) == ("viking://resources/source/b.md:1-1", [])


def test_with_no_model_it_says_what_is_missing(installed, tmp_path):
    done = run(installed, tmp_path, free_port(), "serve", "--port", str(free_port()))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "onnx/model_quantized.onnx" in done.stderr and "minilm:FOLDER" in done.stderr
