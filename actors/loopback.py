"""Run first in each process of a private cluster, so that no port but ours leaves loopback.

Serve has no settings for that. It is not imported here, since most of those processes never need it.
"""

import os
import sys
from typing import Any

from ray._common import tls_utils
from ray._private.authentication import http_token_authentication as metrics

FRONT = "VIKING_HAPROXY_HOST"  # Serve has one host for HAProxy and for all behind it, and is told loopback.


def keep_to_loopback() -> None:
    def add_port(server: Any, address: str, add: Any = tls_utils.add_port_to_grpc_server) -> Any:
        """Each replica opens one for gRPC."""
        return add(server, address.replace("[::]:", "127.0.0.1:"))

    def serve_metrics(*args: Any, start: Any = metrics.start_metrics_wsgi_server, **options: Any) -> Any:
        """Called just before HAProxy starts."""
        sys.modules["ray.serve._private.haproxy"].HAProxyConfig.frontend_host = os.environ[FRONT]
        return start(*args, **options | {"addr": "127.0.0.1"})

    vars(tls_utils)["add_port_to_grpc_server"] = add_port
    vars(metrics)["start_metrics_wsgi_server"] = serve_metrics
