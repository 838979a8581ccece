"""Real models, on the CPU. `make test-models` runs these in an environment of their own."""

import io
import os

import pytest
from PIL import Image, ImageDraw

from viking_ray.models.spec import Model

# Set on import, so that a Ray started by a test passes them to its workers.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)


@pytest.fixture(scope="session")
def vllm_model():
    options = {"dtype": "float32", "enforce_eager": True}  # bfloat16 is slow on a CPU with AVX2 alone.
    return Model(provider="vllm", model="HuggingFaceTB/SmolLM2-135M-Instruct", context_tokens=2048, options=options)


@pytest.fixture
def disc():
    def disc(colour):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).ellipse((40, 40, 216, 216), colour)
        image.save(saved := io.BytesIO(), "PNG")
        return saved.getvalue()

    return disc
