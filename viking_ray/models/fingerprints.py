"""The fingerprint of an embedder that is known by its name."""

import hashlib
import json
import re


def fingerprint(name: str, *settings: object) -> str:
    """Readable, since errors show it, and safe as a file name. `settings` are whatever else changes the vectors."""
    digest = hashlib.sha256(json.dumps([name, *settings]).encode()).hexdigest()[:12]
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[-64:] + "-" + digest
