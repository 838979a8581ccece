"""A worker that Ray ends prints no traceback, since its output is forwarded to the user's terminal."""

import subprocess
import sys

FINALIZERS = """
import viking_ray.actors
from ray._raylet import raise_sys_exit_with_custom_error_message

class Terminated:
    def __del__(self):
        raise_sys_exit_with_custom_error_message("The process receives a SIGTERM.", exit_code=1)

class Faulty:
    def __del__(self):
        raise ValueError("a real fault")

Terminated()
Faulty()
"""


def test_sigterm_inside_a_finalizer_is_not_reported():
    output = subprocess.run([sys.executable, "-c", FINALIZERS], capture_output=True, text=True, check=True).stderr
    assert "ValueError: a real fault" in output and "SystemExit" not in output
