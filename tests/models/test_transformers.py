"""The real embedder, reranker, summariser and image captioner."""

import numpy as np
import pytest

from viking_ray.errors import FailedPrecondition
from viking_ray.models.kinds import Prompt, Refused, Truncated, metered
from viking_ray.models.spec import Model
from viking_ray.models.torch_models import TransformersChat, TransformersEmbedder, TransformersReranker

TEXTS = ["Sourdough rises overnight.", "Magma reaches the surface as lava.", "tide " * 5000, "", "half a pair \ud83d"]


def model(name, **fields):
    return Model(provider="transformers", model=name, **fields)


def test_the_embedder_finds_by_meaning_with_the_prefixes_of_e5():
    embedder = TransformersEmbedder(model("intfloat/e5-small-v2"))
    with metered() as usage:
        vectors, query = embedder.embed(TEXTS), embedder.embed(["volcano"], queries=True)
    assert (vectors.shape, vectors.dtype, usage.calls) == ((5, 384), np.float32, 0)
    assert (vectors @ query[0]).argmax() == 1

    bare = TransformersEmbedder(model("intfloat/e5-small-v2", query_prefix="", passage_prefix=""))
    assert np.allclose(bare.embed(["query: volcano"]), query, atol=1e-4)
    assert bare.fingerprint != embedder.fingerprint


def test_weights_are_not_loaded_until_they_are_needed(tmp_path):
    embedder = TransformersEmbedder(model(str(tmp_path)))
    assert embedder.fingerprint
    with pytest.raises(FailedPrecondition, match="could not be loaded"):
        embedder.embed(["a"])


def test_the_reranker_puts_the_answer_first():
    scores = TransformersReranker(model("cross-encoder/ms-marco-MiniLM-L6-v2")).score("What is lava?", TEXTS)
    assert (len(scores), np.argmax(scores)) == (5, 1)


def test_the_summariser_answers_a_batch_around_its_bad_prompts(disc):
    chat = TransformersChat(model("HuggingFaceTB/SmolLM2-135M-Instruct", context_tokens=1024))
    text = "Herons are wading birds. They stand still in rivers and catch fish with their long beaks."
    with metered() as usage:
        summary, long, image, japan, truncated = chat.complete(
            [
                Prompt("Be brief.", f"Summarise in one sentence: {text}", 100),
                Prompt("Be brief.", "otter " * 2000, 20),
                Prompt("Be brief.", "What is this?", 20, image=disc("red")),
                Prompt("Be brief.", "What is the capital of Japan?", 100),
                Prompt("Summarise the text in one sentence.", text, 3),
            ]
        )
    assert "heron" in summary.lower() and "Tokyo" in japan
    assert isinstance(long, Refused) and isinstance(image, Refused)
    assert usage.calls == 3 and 0 < usage.output_tokens <= 203
    assert isinstance(truncated, Truncated)


def test_the_captioner_sees_each_image(disc):
    chat = TransformersChat(model("HuggingFaceTB/SmolVLM-256M-Instruct"))
    chat._parts[1].image_processor.do_image_splitting = False  # One tile instead of seventeen, for speed.
    asked = [
        Prompt("Be brief.", "What colour is the circle?", 100, image=image) for image in (disc("red"), disc("blue"))
    ]
    red, blue, broken, text = chat.complete([*asked, asked[0]._replace(image=b"\x89PNG"), Prompt("", "Hello", 100)])
    assert "red" in red.lower() and "blue" in blue.lower()
    assert isinstance(broken, Refused) and isinstance(text, str)
