"""An LLM of fixed latency, to measure how the pool scales without a GPU. Its options are `seconds` and `log`."""

import hashlib
import json
import os
import time
from collections.abc import Sequence

from viking_ray.models.kinds import Prompt, Refused, report_call
from viking_ray.models.spec import Model


class ScriptedEngine:
    def __init__(self, spec: Model) -> None:
        self._seconds, self._log = spec.options.get("seconds", 0), spec.options.get("log", os.devnull)

    def complete(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        digests = [hashlib.sha256(prompt.user.encode()).hexdigest()[:12] for prompt in prompts]
        entry = {"time": time.time(), "pid": os.getpid(), "gpus": os.getenv("CUDA_VISIBLE_DEVICES"), "prompts": digests}
        with open(self._log, "a") as log:
            log.write(json.dumps(entry) + "\n")
        time.sleep(self._seconds)
        for prompt in prompts:
            report_call(len(prompt.user) // 4, 10)
        return [json.dumps({"abstract": f"Scripted summary {digest}.", "overview": "Scripted."}) for digest in digests]
