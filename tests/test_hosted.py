"""Hosted models against a scripted endpoint on this machine."""

import json
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from viking_ray.errors import FailedPrecondition, InvalidArgument, Unavailable
from viking_ray.models import endpoint, hosted, starting
from viking_ray.models.hosted import HostedChat, HostedEmbedder, HostedReranker
from viking_ray.models.kinds import Prompt, Refused, metered
from viking_ray.models.presets import GENERIC, PRESETS, resolve
from viking_ray.models.spec import Model
from viking_ray.models.torch_models import TransformersEmbedder
from viking_ray.models.vllm_engine import VllmChat

KEY = "sk-very/secret-0123456789"
PNG = b"\x89PNG picture"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}


def usual(body):
    """A vector starts with its text's length, and a chat repeats what it was told. Lists come back reversed."""
    if "messages" in body:
        message = {"content": str(body["messages"][-1]["content"]), "reasoning_content": "Hmm."}
        return {"choices": [{"message": message}], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    if "documents" in body:
        return {"results": [{"index": i, "relevance_score": -len(t)} for i, t in enumerate(body["documents"])][::-1]}
    return {"data": [{"index": i, "embedding": [len(text), 1, 0]} for i, text in enumerate(body["input"])][::-1]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, at=time.monotonic()))
        reply = (self.server.replies.pop(0) if self.server.replies else self.server.script(body)) or usual(body)
        status, content, headers = (*reply, {})[:3] if isinstance(reply, tuple) else (200, reply, {})
        self.send_response(status)
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *_):
        pass


class Stub(ThreadingHTTPServer):
    """Gives its `replies` in turn, then what `script` returns, or else the usual."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.seen, self.replies, self.script = f"http://127.0.0.1:{self.server_port}", [], [], lambda _: None

    def model(self, **fields):
        return Model(**{"model": "m", "api_base": self.url + "/v1", "api_key": KEY} | fields)

    def handle_error(self, *_):
        pass  # A client that gave up.


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.01)
    with Stub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, preset in PRESETS.items():
        if preset.key_variable:
            monkeypatch.setenv(preset.key_variable, f"key-of-{name}\n")


@pytest.mark.parametrize(
    ("fields", "provider", "keyed"),
    [
        ({"model": "gpt-5-mini"}, "openai", True),
        ({"model": "text-embedding-3-small"}, "openai", True),
        ({"model": "text-embedding-v4"}, "dashscope", True),
        ({"model": "qwen3-max"}, "dashscope", True),
        ({"model": "MiniMax-M2.5"}, "minimax", True),
        ({"model": "claude-haiku-4-5"}, "anthropic", True),
        ({"model": "m", "provider": " Doubao"}, "volcengine", True),
        ({"model": "m", "api_base": "https://api.deepseek.com/v1/"}, "deepseek", True),
        ({"model": "gpt-4o", "api_base": "https://other.example/v1"}, GENERIC, False),
        ({"model": "m", "provider": "unheard-of", "api_base": "https://other.example"}, GENERIC, False),
        ({"model": "m", "provider": "openai", "api_base": "https://api.openai.com.example/v1"}, "openai", False),
        ({"model": "m", "provider": "openai", "api_base": "http://api.openai.com/v1"}, "openai", False),
        ({"model": "m", "provider": "azure", "api_base": "https://ours.example"}, "azure", True),
        ({"model": "m", "provider": "vllm", "api_base": "http://gpu.example:8000"}, "vllm-server", True),
        ({"model": "m", "provider": "ollama"}, "ollama", False),
        ({"model": "m", "provider": "vLLM"}, "vllm", False),
        ({"provider": "static"}, "static", False),
    ],
)
def test_the_provider_is_found_and_its_key_goes_to_no_other_host(fields, provider, keyed):
    model = resolve(Model(**fields))
    assert (model.provider, model.api_key.get_secret_value()) == (provider, f"key-of-{provider}" if keyed else "")
    assert resolve(model) == model


@pytest.mark.parametrize(
    ("fields", "cure"),
    [
        ({"model": "llama3"}, "Set provider"),
        ({"model": "deepseek-r1:7b"}, "Set provider"),
        ({"model": "deepseek-ai/DeepSeek-V3"}, "Set provider"),
        ({"model": "gpt-oss-20b"}, "Set provider"),
        ({"model": "gpt-4o", "provider": "opnai"}, "no provider 'opnai'"),
        ({"provider": "openai"}, "Set model"),
        ({"model": "m", "provider": "azure"}, "Set api_base"),
        ({"model": "jina-clip-v2"}, "Set JINA_API_KEY"),
        ({"model": "m", "api_base": "localhost:8000"}, "must look like"),
        ({"model": "m", "api_base": "https://me:secret@other.example"}, "no password"),
        ({"model": "gpt-4o", "api_key": "secret…"}, "Copy it again"),
    ],
)
def test_an_unclear_model_is_refused_with_the_cure(fields, cure, monkeypatch):
    monkeypatch.delenv("JINA_API_KEY")
    with pytest.raises(InvalidArgument, match=cure) as caught:
        resolve(Model(**fields))
    assert "secret" not in str(caught.value)


def test_texts_are_split_prefixed_and_put_back_in_order(stub):
    embedder = HostedEmbedder(stub.model(provider="dashscope", query_prefix="q: ", options={"user": "me"}))
    assert stub.seen == []
    with metered() as usage:
        vectors = embedder.embed(["x" * length for length in range(25)])
    assert vectors[:, 0].tolist() == [1, *range(1, 25)]  # The empty text was not sent as it is.
    assert sorted(len(request.body["input"]) for request in stub.seen) == [5, 10, 10]
    assert usage.calls == 3 and usage.input_tokens > 75
    embedder.embed(["half a pair \ud83d"], queries=True)
    last = stub.seen[-1]
    assert (last.path, last.headers["authorization"]) == ("/v1/embeddings", f"Bearer {KEY}")
    assert (last.body["input"], last.body["user"]) == (["q: half a pair ?"], "me")
    assert len(embedder.embed([])) == 0


def test_the_fingerprint_follows_the_vectors_not_the_address(stub):
    def of(**fields):
        return HostedEmbedder(stub.model(**fields)).fingerprint

    assert of() == of(api_base="https://other.example", api_key="other", provider="litellm", query_prefix="")
    assert len({of(), of(model="n"), of(dimensions=3), of(query_prefix="q"), of(passage_prefix="q")}) == 5


def test_a_long_input_is_refused_and_the_set_up_is_checked_once(stub):
    stub.script = lambda body: len(body["input"][0]) > 9 and (400, "")
    embedder = HostedEmbedder(stub.model(dimensions=3))
    for _ in range(3):
        with pytest.raises(Refused):
            embedder.embed(["x" * 10])
    embedder.embed(["x"])
    assert len(stub.seen) == 5 and stub.seen[-1].body["dimensions"] == 3

    stub.script = lambda body: (400, "Your credit balance is too low")
    with pytest.raises(FailedPrecondition, match="credit balance"):
        embedder.embed(["x"])


def test_refusing_everything_is_a_fault_of_the_set_up(stub):
    stub.script = lambda body: (400, "no such model")
    with pytest.raises(FailedPrecondition, match=r"no such model.*trivial input"):
        HostedChat(stub.model()).complete([Prompt("", "a", 9)])


@pytest.mark.parametrize("fields", [{"dimensions"}, {"encoding_format"}, {"dimensions", "encoding_format"}])
def test_rejected_fields_are_left_out_from_then_on(stub, fields):
    stub.script = lambda body: fields & body.keys() and (400, "")
    embedder = HostedEmbedder(stub.model(dimensions=3))
    with ThreadPoolExecutor(4) as pool:
        assert [vectors.shape for vectors in pool.map(embedder.embed, [["a"]] * 4)] == [(1, 3)] * 4
    stub.seen.clear()
    embedder.embed(["a"])
    (request,) = stub.seen
    assert {"dimensions", "encoding_format"} - request.body.keys() == fields
    with pytest.raises(FailedPrecondition, match="3 dimensions, not 4"):
        HostedEmbedder(stub.model(dimensions=4)).embed(["a"])


@pytest.mark.parametrize(
    "reply",
    [
        (200, "<html>Sign in</html>", {"content-type": "text/html"}),
        [1],
        {"error": "no"},
        {"data": []},
        {"data": [{"embedding": []}]},
        {"data": [{"embedding": "AAAA"}]},
        {"data": [{"embedding": [float("nan"), 1]}]},
        {"data": [{"embedding": [None, 1]}]},
        {"data": [{"index": 5, "embedding": [1, 1]}]},
    ],
)
def test_an_endpoint_that_talks_nonsense_is_a_fault_of_the_set_up(stub, reply):
    stub.script = lambda body: reply
    for call in (
        lambda: HostedEmbedder(stub.model()).embed(["a"]),
        lambda: HostedReranker(stub.model()).score("q", ["a"]),
        lambda: HostedChat(stub.model()).complete([Prompt("", "a", 9)]),
    ):
        with pytest.raises(FailedPrecondition, match=r"unusable answer|not answer in JSON"):
            call()


@pytest.mark.parametrize("rows", [[[1, 2, 3]], [[1, 2, 3], [float("nan"), 2, 3]]])
def test_a_short_or_nan_answer_to_one_batch_fails_that_batch(stub, rows):
    stub.replies = [{"data": [{"embedding": row} for row in rows]}]
    with pytest.raises(Refused, match=r"for 2 inputs|NaN"):
        HostedEmbedder(stub.model()).embed(["a", "b"])


@pytest.mark.parametrize(
    ("status", "text", "error", "requests"),
    [
        *((status, "", FailedPrecondition, 1) for status in (301, 401, 402, 404)),
        (403, "", FailedPrecondition, 2),
        (500, "", Unavailable, 6),
        (429, "insufficient_quota", FailedPrecondition, 1),
        *((status, "", Unavailable, 3) for status in (200, 429, 503)),
        (422, "", FailedPrecondition, 3),
    ],
)
def test_a_failure_says_whose_fault_it_is_and_never_the_key(stub, caplog, status, text, error, requests):
    caplog.set_level("DEBUG")
    stub.script = lambda body: (status, f"{text} {KEY} other-secret " + KEY.replace("/", r"\/") + f" {KEY}" * 99)
    with pytest.raises(error) as caught, metered() as usage:
        HostedEmbedder(stub.model(retries=2, headers={"x-token": "Token other-" + "secret"})).embed(["a"])
    shown = "".join(traceback.format_exception(caught.value, limit=0)) + caplog.text
    assert "secret" not in shown and "sk-" not in shown
    assert (len(stub.seen), usage.calls) == (requests, 0)


@pytest.mark.parametrize("asked", ["0.2", "86400", formatdate(time.time() + 86400, usegmt=True)], ids=list("abc"))
def test_retry_after_is_obeyed_up_to_a_limit(stub, monkeypatch, asked):
    monkeypatch.setattr(endpoint, "_LONGEST_WAIT", 0.3)
    stub.replies = [(429, "", {"retry-after": asked}), (503, "", {"retry-after": "soon"})]
    HostedEmbedder(stub.model()).embed(["a"])
    assert 0.2 <= stub.seen[1].at - stub.seen[0].at < 3


def test_a_query_does_not_wait_long(stub, monkeypatch):
    monkeypatch.setattr(hosted, "_PATIENCE", 0.3)
    embedder, release = HostedEmbedder(stub.model(concurrency=1)), threading.Event()
    stub.replies, stub.script = [(429, "", {"retry-after": "30"})], lambda body: release.wait(20) and None
    started = time.monotonic()
    with pytest.raises(Unavailable, match="429"):
        embedder.embed(["a"], queries=True)
    with pytest.raises(Unavailable, match="Timeout"):
        HostedReranker(stub.model()).score("q", ["a"])
    with ThreadPoolExecutor() as pool:
        pool.submit(embedder.embed, ["bulk"])
        while stub.seen[-1].body.get("input") != ["bulk"]:
            time.sleep(0.01)
        with pytest.raises(Unavailable, match="busy"):
            embedder.embed(["a"], queries=True)
        release.set()
    assert time.monotonic() - started < 5


def test_requests_from_all_threads_share_the_limit(stub):
    running, counts, three = [], [], threading.Barrier(3, timeout=10)

    def script(body):
        running.append(1)
        three.wait()
        time.sleep(0.02)
        counts.append(len(running))
        running.pop()

    stub.script, chat = script, HostedChat(stub.model(concurrency=3))
    with ThreadPoolExecutor() as pool:
        list(pool.map(chat.complete, [[Prompt("", "a", 9)] * 3] * 3))
    assert max(counts) == 3


def test_loopback_is_reached_without_the_proxy(stub, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", stub.url)
    HostedEmbedder(stub.model()).embed(["a"])
    assert stub.seen[0].path == "/v1/embeddings"  # A proxy is sent the whole address.


def test_a_refused_prompt_fails_alone(stub):
    silent = {"choices": [{"message": {"content": None, "reasoning_content": "Hmm."}}]}
    stub.script = lambda body: {"long": (413, ""), "silent": silent}.get(body["messages"][-1]["content"])
    with metered() as usage:
        one, long, empty = HostedChat(stub.model()).complete([Prompt("s", t, 9) for t in ("one", "long", "silent")])
    assert (one, type(long), empty) == ("one", Refused, "")
    assert (usage.calls, usage.output_tokens) == (3, 6)  # With the trivial prompt, which is paid for too.


@pytest.mark.parametrize(
    ("provider", "limit", "kind", "temperature"),
    [
        ("azure", "max_completion_tokens", "json_schema", 0),
        ("openai", "max_tokens", "json_schema", 0),  # At another address.
        ("moonshot", "max_tokens", "json_object", None),
        ("anthropic", "max_tokens", None, 0),
    ],
)
def test_a_prompt_is_sent_as_its_provider_wants(stub, provider, limit, kind, temperature):
    HostedChat(stub.model(provider=provider)).complete([Prompt("Describe.", "This.", 9, SCHEMA, PNG)])
    body = stub.seen[0].body
    assert (body[limit], body.get("response_format", {}).get("type"), body.get("temperature")) == (9, kind, temperature)
    system, user = body["messages"]
    assert system["content"].startswith("Describe.") and json.dumps(SCHEMA) in system["content"]
    assert user["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_chat_works_without_the_fields_that_are_rejected(stub):
    stub.script = lambda body: {"response_format", "temperature", "max_tokens"} & body.keys() and (400, "")
    assert HostedChat(stub.model()).complete([Prompt("", "a", 9, SCHEMA)]) == ["a"]
    assert stub.seen[-1].body["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("version", "path"),
    [("", "/openai/v1/embeddings"), ("2024-10-21", "/openai/deployments/m/embeddings?api-version=2024-10-21")],
)
def test_azure_has_its_own_paths_and_header(stub, version, path):
    HostedEmbedder(stub.model(provider="azure", api_base=stub.url + "/openai/v1/", api_version=version)).embed(["a"])
    assert (stub.seen[0].path, stub.seen[0].headers["api-key"]) == (path, KEY)


def test_volcengine_is_sent_one_input_at_a_time(stub):
    stub.script = lambda body: {"data": {"embedding": [len(body["input"]), body["input"][0]["type"] == "text"]}}
    embedder = HostedEmbedder(stub.model(provider="doubao", model="doubao-embedding-vision-250615"))
    assert embedder.embed(["a", "b"]).tolist() == [[1, 1], [1, 1]]
    assert embedder.embed_images([PNG]).tolist() == [[1, 0]]
    assert {request.path for request in stub.seen} == {"/v1/embeddings/multimodal"}


def test_jina_is_sent_images_and_the_task(stub):
    HostedEmbedder(stub.model(provider="jina", model="jina-embeddings-v4")).embed_images([b"abc"], queries=True)
    assert (stub.seen[0].body["input"], stub.seen[0].body["task"]) == ([{"image": "YWJj"}], "retrieval.query")
    with pytest.raises(FailedPrecondition, match="does not embed images"):
        HostedEmbedder(stub.model(provider="jina", model="jina-embeddings-v3")).embed_images([PNG])


def test_minimax_has_its_own_shape(stub):
    stub.script = lambda body: {"vectors": [[len(text), body["type"] == "db"] for text in body["texts"]]}
    assert HostedEmbedder(stub.model(provider="minimax")).embed(["a", "bb"]).tolist() == [[1, 1], [2, 1]]


@pytest.mark.parametrize(
    ("provider", "model", "base", "path"),
    [
        ("jina", "m", "/v1", "/v1/rerank"),
        ("openai", "m", "/v2/reranks", "/v2/reranks"),
        ("dashscope", "qwen3-rerank", "/compatible-mode/v1", "/compatible-api/v1/reranks"),
        ("dashscope", "gte-rerank-v2", "/compatible-mode/v1", "/api/v1/services/rerank/text-rerank/text-rerank"),
    ],
)
def test_scores_come_back_in_the_order_of_the_texts(stub, provider, model, base, path):
    stub.script = lambda body: "input" in body and {"output": usual(body["input"])}
    reranker = HostedReranker(stub.model(provider=provider, model=model, api_base=stub.url + base))
    assert (reranker.score("q", ["aa", "a", "aaa"]), stub.seen[0].path) == ([-2, -1, -3], path)


@pytest.mark.parametrize("kind", [HostedEmbedder, HostedReranker])
def test_a_provider_without_that_kind_of_model_is_refused(kind):
    with pytest.raises(InvalidArgument, match="anthropic has no"):
        kind(Model(model="claude-haiku-4-5"))


@pytest.mark.parametrize(("kind", "extra"), [(VllmChat, "vllm"), (TransformersEmbedder, "transformers")])
def test_a_missing_extra_names_its_install_command(kind, extra, monkeypatch):
    monkeypatch.setattr(starting, "find_spec", lambda name: None)
    with pytest.raises(FailedPrecondition, match=rf"pip install '\.\[{extra}\]'"):
        kind(Model(provider=extra, model="m"))
