"""How bulk work runs: Ray Data pipelines over the same stage functions that an upload uses."""

import viking_ray.actors  # noqa: F401  It sets what Ray must know before it is imported.
