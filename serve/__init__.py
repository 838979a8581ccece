"""How the engine is reached: the HTTP routes, and the Ray Serve deployment that carries them."""

import os

import viking_ray.actors  # noqa: F401  It sets what Ray must know before it is imported.

# Ray repeats what the actors log. Each line must stay JSON, and none be dropped for being like another.
os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
os.environ.setdefault("RAY_DEDUP_LOGS_ALLOW_REGEX", '^{"time"')
