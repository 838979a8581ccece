"""What the command line calls."""

import pkgutil
import traceback
from typing import Any

from viking_ray.benchmarks import servers
from viking_ray.benchmarks.compare import compare
from viking_ray.benchmarks.report import report
from viking_ray.benchmarks.run import Run

from viking_ray.errors import VikingError

__all__ = ["compare", "measure", "report"]


def measure(sections: list[str], options: dict[str, Any]) -> list[str]:
    """Bad input is refused before any work. After that, a section that fails does not stop the next."""
    run, failures = Run(**options), []
    run.load()
    run.examiners()
    for overrides in ({}, *run.variants().values()):
        run.config(overrides)
    if "openviking" in run.peers and {"quality", "serving"} & set(sections):
        servers.installed_peer(run)
    for name in sections:
        try:
            with run.section(name):
                pkgutil.resolve_name(f"viking_ray.benchmarks.{name}:measure")(run)
        except Exception as error:
            failures.append(f"{name} failed: {error if isinstance(error, VikingError) else traceback.format_exc()}")
    return failures
