"""A real vLLM engine. A model this small proves the plumbing, not the quality."""

import json
import os
from contextlib import closing

import psutil
import pytest

from viking_ray.errors import FailedPrecondition
from viking_ray.models.kinds import Prompt, Refused, metered
from viking_ray.models.vllm_engine import VllmChat

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}, "in_europe": {"type": "boolean"}},
    "required": ["city", "in_europe"],
    "additionalProperties": False,
}


def engine_processes():
    return [child for child in psutil.Process().children(recursive=True) if "VLLM" in " ".join(child.cmdline())]


def test_a_batch_is_answered_around_its_bad_prompts_and_the_engine_ends(vllm_model, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # As on a GPU.
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    with closing(VllmChat(vllm_model)) as chat:
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        assert (processes := engine_processes())
        with metered() as usage:
            france, long, tight, image, japan = chat.complete(
                [
                    Prompt("Answer in JSON.", "What is the capital of France?", 60, SCHEMA),
                    Prompt("Answer in JSON.", "heron otter " * 2000, 60, SCHEMA),
                    Prompt("", "a " * 2012, 60, SCHEMA),
                    Prompt("Be brief.", "What is this?", 10, image=b"\x89PNG"),
                    Prompt("Be brief. \ud83d", "What is the capital of Japan?", 100),
                ]
            )
    assert {name: type(value) for name, value in json.loads(france).items()} == {"city": str, "in_europe": bool}
    assert isinstance(long, Refused) and isinstance(image, Refused) and "no room" in str(tight)
    assert "Tokyo" in japan
    assert usage.calls == 3 and usage.input_tokens > 30 and usage.output_tokens > 10
    assert psutil.wait_procs(processes, timeout=20)[1] == []


def test_a_vision_model_sees_each_image(vllm_model, disc):
    options = vllm_model.options | {
        "mm_processor_kwargs": {"size": {"longest_edge": 512}},  # One tile, for speed.
        "limit_mm_per_prompt": {"image": 1},
    }
    vision = vllm_model.model_copy(update={"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "options": options})
    with closing(VllmChat(vision)) as chat:
        images = disc("red"), b"\x89PNG", disc("blue")
        red, broken, blue = chat.complete([Prompt("", "What colour is the circle?", 99, image=one) for one in images])
    assert "red" in red.lower() and "blue" in blue.lower() and isinstance(broken, Refused)


def test_a_folder_without_a_model_is_a_fault_of_the_set_up(vllm_model, tmp_path):
    with pytest.raises(FailedPrecondition, match="could not be loaded"):
        VllmChat(vllm_model.model_copy(update={"model": str(tmp_path)}))
