"""OpenViking's ov.conf in the terms of our configuration."""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from viking_ray.errors import Unimplemented

log = logging.getLogger(__name__)
_MODEL = {
    **{key: key for key in ("provider", "model", "api_base", "api_key", "api_version", "batch_size", "timeout")},
    "dimension": "dimensions",
    "max_retries": "retries",
    "max_concurrent": "concurrency",
    "extra_headers": "headers",
    "input": "multimodal",
    "temperature": "options.temperature",
}
_ROLES = {"embedding": "embedding.dense", "llm": "vlm", "rerank": "rerank"}
KEYS = {
    "server.port": "port",
    "server.root_api_key": "root_key",
    "server.auth_mode": "auth_mode",
    "server.observability.metrics.enabled": "metrics",
    "memory.extraction_enabled": "extract_memories",
    "storage.workspace": "data",
    "allow_private_networks": "allow_private_networks",
    "embedding.max_concurrent": "embedding.concurrency",
    **{f"{theirs}.{key}": f"{ours}.{field}" for ours, theirs in _ROLES.items() for key, field in _MODEL.items()},
}
# By provider: OpenViking's defaults, and our names for its settings.
_ROOT_KEYS = {
    "local": ({"key_file": "~/.openviking/master.key"}, {"key_file": "key_file"}),
    "vault": (
        {"vault_key": "openviking-root-key"},
        {
            "address": "vault_address",
            "token": "vault_token",
            "mount_point": "vault_mount",
            "root_key_name": "vault_key",
        },
    ),
}


def translate(text: str) -> dict[str, Any]:
    import json5  # Published examples have comments and trailing commas.

    if not isinstance(given := json5.loads(text), dict):
        raise ValueError("it must be one object")
    config: dict[str, Any] = {"data": "./data"}
    leaves, known, unused = dict(_leaves(given, "")), KEYS, []
    if leaves.pop("encryption.enabled", False):
        if (provider := str(leaves.pop("encryption.provider", "local"))) not in _ROOT_KEYS:
            raise Unimplemented(
                f"The key provider {provider} is not supported. Use local or vault, or see docs/encryption.md."
            )
        config["encryption"], names = dict(_ROOT_KEYS[provider][0]), _ROOT_KEYS[provider][1]
        known = KEYS | {f"encryption.{provider}.{theirs}": f"encryption.{ours}" for theirs, ours in names.items()}
    for key, value in leaves.items():
        if key not in known:
            unused.append(key)
        elif value not in (None, ""):
            *sections, field = known[key].split(".")
            section = config
            for name in sections:
                section = section.setdefault(name, {})
            if isinstance(value, str) and (
                unset := re.search(r"\$\{\w+\}|^\$\w+$", value := os.path.expandvars(value))
            ):
                raise ValueError(f"{key} names a variable that is not set" + f", {unset[0]}" * ("{" in unset[0]))
            section[field] = value == "multimodal" if field == "multimodal" else value
    if unused:
        log.warning("These settings of ov.conf have no effect here: %s", ", ".join(unused))
    config["data"] = f"{config['data']}/viking-ray"  # Beside OpenViking's own files, not among them.
    config = {key: value for key, value in config.items() if key not in _ROLES or "model" in value}
    return config | ({"vision": config["llm"]} if "llm" in config else {})


def _leaves(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and prefix + key not in KEYS:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
