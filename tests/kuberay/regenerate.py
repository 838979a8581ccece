"""Makes schemas.json.xz: `python tests/kuberay/regenerate.py CLONE v1.7.0`, with a clone of ray-project/kuberay.

That file holds the ray.io/v1 schemas of RayService and RayJob from KubeRay v1.7.0, by the KubeRay authors, under the
Apache License 2.0. Only their `status` is left out.
"""

import json
import lzma
import subprocess
import sys
from pathlib import Path

import yaml

clone, tag = sys.argv[1:]
schemas = {}
for plural in ("rayservices", "rayjobs"):
    file = f"{tag}:ray-operator/config/crd/bases/ray.io_{plural}.yaml"
    definition = yaml.safe_load(subprocess.check_output(["git", "-C", clone, "show", file]))["spec"]
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in definition["versions"] if each["name"] == "v1")
    del schema["properties"]["status"]
    schemas[definition["names"]["kind"]] = schema
Path(__file__).with_name("schemas.json.xz").write_bytes(lzma.compress(json.dumps(schemas).encode()))
