"""What only the wire has: the envelope, the guard, uploads and the OpenAPI document."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from viking_ray.routes import PREFIX, ROUTES


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url + PREFIX, trust_env=False, timeout=60) as opened:
        yield opened


def error_of(reply):
    assert reply.json()["status"] == "error"
    return reply.status_code, reply.json()["error"]["code"]


def test_health_and_readiness(server, http):
    health, ready = http.get(server.url + "/health"), http.get(server.url + "/ready")
    assert health.json()["auth_mode"] == "dev" and {"x-request-id", "x-process-time"} <= set(health.headers)
    assert (ready.json()["status"], ready.json()["checks"]["embedding"]) == ("ready", "ok")


def test_one_connection_carries_answers_with_and_without_a_body(server, http):
    for method in ("HEAD", "GET", "HEAD", "GET"):
        reply = http.request(method, server.url + "/health", headers={"X-Request-ID": "mine"})
        assert (reply.headers["x-request-id"], bool(reply.content)) == ("mine", method == "GET")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.invalid"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Host": "example.invalid"},
        {"Host": "localhost.example.invalid", "Origin": "http://localhost.example.invalid"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_web_page_reaches_no_route(http, headers):
    for method, route in [*ROUTES.values(), ("POST", "resources/temp_upload")]:
        assert error_of(http.request(method, route, headers=headers)) == (403, "PERMISSION_DENIED")


def test_a_path_on_the_server_is_for_programs_only(server, http, root, folder):
    body = {"path": str(folder({"a.md": "text"}) / "a.md"), "target": root}
    assert error_of(http.post("resources", json=body, headers={"Origin": server.url})) == (403, "PERMISSION_DENIED")
    assert http.post("resources", json=body).json()["result"]["root_uri"] == f"{root}/a"


def test_an_upload_is_used_once_and_names_nothing_else(http, root):
    upload = http.post("resources/temp_upload", files={"file": ("a.md", b"text")}).json()["result"]
    assert error_of(http.post("resources", json={"temp_file_id": "../../log", "to": root})) == (404, "NOT_FOUND")
    assert http.post("resources", json={"temp_path": upload["temp_path"], "to": root}).is_success
    assert error_of(http.post("resources", json={**upload, "to": root})) == (404, "NOT_FOUND")
    broken = {"Content-Type": "multipart/form-data; boundary=x"}
    for request in ({"json": {}}, {"content": b"junk", "headers": broken}):
        assert error_of(http.post("resources/temp_upload", **request)) == (400, "INVALID_ARGUMENT")


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"query": "\xff"}', b'{"query": "\\ud800"}', b"[" * 99_999, b'{"limit": 1e30}']
)
def test_malformed_bodies_are_400(http, body):
    reply = http.post("search/find", content=body)
    assert error_of(reply) == (400, "INVALID_ARGUMENT")
    assert set(reply.json()["error"]["details"]["validation_errors"][0]) == {"loc", "message", "type"}


def test_unknown_fields_are_ignored_and_unknown_routes_named(http):
    assert http.post("search/find", json={"query": "a", "telemetry": True, "tags": None}).is_success
    assert error_of(http.get("nowhere")) == (404, "NOT_FOUND")
    for route in ("sessions/a/tool-results", "snapshot/log"):
        assert error_of(http.get(route)) == (501, "UNIMPLEMENTED")


def test_a_download_is_an_attachment_whatever_its_name(http, root):
    uri = f'{root}/a"; b=<é>.html'
    http.post("content/write", json={"uri": uri, "content": "<script>"})
    headers = http.get("content/download", params={"uri": uri}).headers
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%3B%20b%3D%3C%C3%A9%3E.html"
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")


def test_the_documentation_has_every_route_and_needs_no_other_host(server, http):
    assert {PREFIX + route for _, route in ROUTES.values()} < set(
        http.get(server.url + "/openapi.json").json()["paths"]
    )
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get(server.url + "/docs").text)
    assert links and all(link.startswith("/") and http.get(server.url + link).is_success for link in links)


def test_coalesced_queries_each_get_their_own_answer(http, root):
    operations = [{"uri": f"{root}/d{n % 3}/{n}.md", "content": f"Ticket {1000 + n}"} for n in range(48)]
    http.post("content/batch-write", json={"root_uri": root, "operations": operations})

    def best(n):
        body = {"query": f"{1000 + n}", "target_uri": f"{root}/d{n % 3}" if n % 2 else root, "limit": 1 + n % 2}
        return http.post("search/find", json=body).json()["result"]["resources"][0]["uri"]

    with ThreadPoolExecutor(48) as pool:
        assert list(pool.map(best, range(48))) == [operation["uri"] for operation in operations]


def test_a_path_that_looks_like_its_template_is_routed_alike_each_time(gateway):
    (ada,) = gateway.account("routed", "ada")
    ada.create_session("{session_id}")
    for _ in range(2):
        answer = gateway.http.get("sessions/{session_id}", headers={"X-API-Key": ada.key}).json()
        assert answer["result"]["session_id"] == "{session_id}"
