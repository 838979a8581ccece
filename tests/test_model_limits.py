"""Truncated answers and prompts, errors in a 200 response, and reranker scales. The endpoint is scripted."""

import io
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from viking_ray.config import parse_config
from viking_ray.errors import FailedPrecondition, ProcessingError, Unavailable
from viking_ray.models import endpoint
from viking_ray.models.hosted import HostedChat, HostedEmbedder
from viking_ray.models.kinds import Prompt, Refused, Truncated
from viking_ray.models.spec import Model
from viking_ray.models.vllm_engine import VllmChat
from viking_ray.retrieval.rerank import CalibratedReranker
from viking_ray.work import prompts

ROOT = "viking://resources/d"
SUMMARY = json.dumps({"abstract": "Birds that wade.", "overview": "Herons."})


def build_completion(content, finish_reason="stop", prompt_tokens=90, completion_tokens=10):
    return {
        "choices": [{"message": {"content": content}, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
    }


def build_model(server, **fields):
    return Model(model="m", api_base=server.url, **fields)


@pytest.mark.parametrize(
    ("finish_reason", "completion_tokens", "expected_type"),
    [
        ("stop", 50, str),
        (None, 49, str),
        (None, 50, Truncated),
        ("length", 10, Truncated),
        ("MAX_TOKENS", 10, Truncated),
        ("model_context_window_exceeded", 10, Truncated),
        ("insufficient_system_resource", 10, Truncated),
        ("content_filter", 10, Refused),
    ],
)
def test_endpoint_returns_only_finished_answers(provider, finish_reason, completion_tokens, expected_type):
    provider.fault = lambda route, body: build_completion("This module implem", finish_reason, 90, completion_tokens)
    (answer,) = HostedChat(build_model(provider)).complete([Prompt("", "a", 50)])
    assert type(answer) is expected_type


@pytest.mark.parametrize(
    ("finish_reason", "token_count", "expected_type"),
    [("stop", 9, str), ("length", 9, Truncated), ("length", 5, Refused), ("abort", 5, Refused)],
)
def test_vllm_returns_only_finished_answers(finish_reason, token_count, expected_type):
    chat = object.__new__(VllmChat)  # The engine is not started: its output is scripted.
    chat._model = Model(provider="vllm", model="m")
    completion = SimpleNamespace(text="This module", finish_reason=finish_reason, token_ids=[0] * token_count)
    answer = chat._read(SimpleNamespace(prompt_token_ids=[0], outputs=[completion]), Prompt("", "a", 9))
    assert type(answer) is expected_type


def test_truncated_summary_is_retried_with_higher_limit(configured, provider):
    truncated = build_completion("This module implem", "length")
    provider.fault = lambda route, body: truncated if body["max_tokens"] < 1000 else SUMMARY
    client = configured(provider.section("llm"))
    client.write(f"{ROOT}/a.md", "Herons wade.", wait=True)
    assert client.ls(ROOT)[0].abstract == "Birds that wade."
    assert [body["max_tokens"] for _, body in provider.calls[:2]] == [300, 1200]


def test_summary_that_is_always_truncated_is_recorded_as_failed(configured, provider):
    provider.fault = lambda route, body: build_completion("This module implem", "length")
    client = configured(provider.section("llm"))
    with pytest.raises(ProcessingError, match="cut off at the limit of 4096"):
        client.write(f"{ROOT}/a.md", "Herons wade.", wait=True)
    assert client.ls(ROOT)[0].abstract == "Herons wade."


@pytest.mark.parametrize("name", ["scan.pdf", "photo.png"])
def test_truncated_description_is_never_stored(configured, provider, folder, name):
    Image.new("RGB", (80, 60), "white").save(image := io.BytesIO(), name[-3:])
    provider.fault = lambda route, body: build_completion("An invoice fo", "length")
    client = configured(provider.section("vision"))
    with pytest.raises(ProcessingError, match="cut off"):
        client.add_resource(folder({name: image.getvalue()}), to=ROOT, wait=True)
    assert not client.grep(ROOT, "invoice").matches

    provider.fault = lambda route, body: (
        build_completion("An invoice fo", "length") if body["max_tokens"] < 4000 else "An invoice for oars."
    )
    assert client.reindex(ROOT).failed_records == 0
    assert "An invoice for oars." in client.read(f"{ROOT}/{name}")


def test_complete_with_retry_stops_at_half_of_context(provider):
    provider.fault = lambda route, body: build_completion("Partial", "length")
    with pytest.raises(Truncated):
        prompts.complete_with_retry(HostedChat(build_model(provider)), lambda limit: Prompt("", "a", limit), 300, 4096)
    assert [body["max_tokens"] for _, body in provider.calls] == [300, 1200, 2048]


def test_ollama_context_size_is_the_default_unless_configured():
    assert parse_config({"llm": {"provider": "ollama", "model": "m"}}, "").llm.context_tokens == 4096
    configured = parse_config({"llm": {"provider": "ollama", "model": "m", "context_tokens": 8192}}, "")
    assert configured.llm.context_tokens == 8192


@pytest.mark.parametrize("truncated_count", [4096, 2050, 1500])
def test_truncated_prompt_is_detected_from_usage(provider, truncated_count):
    def count_words(route, body):
        word_count = len(body["messages"][-1]["content"].split())
        return build_completion("OK", prompt_tokens=word_count if word_count <= 4096 else truncated_count)

    provider.fault = count_words
    chat = HostedChat(build_model(provider))
    too_long, suspicious, ordinary = chat.complete([Prompt("", "word " * count, 9) for count in (4200, 2048, 3000)])
    assert f"read only {truncated_count} tokens" in str(too_long) and type(too_long) is Refused
    assert (suspicious, ordinary) == ("OK", "OK")
    assert len(provider.calls) == 5


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ({"vectors": None, "base_resp": {"status_code": 1002, "status_msg": "rate limit"}}, Unavailable),
        ({"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}, FailedPrecondition),
        ({"error": {"code": 429, "message": "rate limit"}}, Unavailable),
    ],
)
def test_error_in_200_response_is_not_blamed_on_the_input(provider, monkeypatch, body, expected_error):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.001)
    success = {"vectors": [[1, 2]], "base_resp": {"status_code": 0}}
    provider.fault = lambda route, request: body if request["texts"] == ["a"] else success
    embedder = HostedEmbedder(build_model(provider, provider="minimax", retries=1))
    with pytest.raises(expected_error):
        embedder.embed(["a"])
    assert len(provider.calls) == (2 if expected_error is Unavailable else 1)
    assert embedder.embed(["b"]).tolist() == [[1, 2]]


def test_omit_removes_request_fields(provider):
    HostedChat(build_model(provider, omit=["temperature"])).complete([Prompt("", "a", 50)])
    assert provider.calls[0][1].keys() == {"model", "messages", "max_tokens"}


@pytest.mark.parametrize(
    ("probe_scores", "expected"), [([0.9, 0.05], [0.8, 0, 0.02]), ([8, -11], [0.55, 0.497, 0.501])]
)
def test_reranker_scale_is_decided_per_model(probe_scores, expected):
    queries = []

    def score(query, texts):
        queries.append(query)
        return [0.8, -0.05, 0.02] if query == "q" else probe_scores

    reranker = CalibratedReranker(SimpleNamespace(score=score))
    for _ in range(2):
        assert reranker.score_texts("q", "abc")[1] == pytest.approx(expected, abs=0.001)
    assert len(queries) == 3


def test_planning_retries_truncated_answer_and_then_uses_rules(configured, provider):
    plan = json.dumps({"queries": [{"query": "wading birds", "context_type": "resource"}]})
    provider.fault = lambda route, body: build_completion(plan, "length" if body["max_tokens"] < 1000 else "stop")
    client = configured(provider.section("llm"))
    assert "wading birds" in str(client.search("herons").query_plan)

    provider.fault = lambda route, body: build_completion(plan, "length")
    result = client.search("otters")
    assert "wading birds" not in str(result.query_plan) and "cut off" in str(result.query_plan)
