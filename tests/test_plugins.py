"""What two plugins for OpenViking send, as recorded on the wire, and what each needs of the answers.

They are @kevinzhow/openclaw-memory-openviking 0.1.2, and the Claude Code hooks of Castor6/openviking-plugins.
"""

import pytest
from gateway import Gateway


@pytest.fixture(params=["dev", "keyed"])
def send(request, tmp_path):
    keyed = request.param == "keyed"
    settings = {"import_roots": [str(tmp_path / "source")]} if keyed else {"root_key": ""}
    with Gateway(tmp_path / "store", **settings) as gateway:
        key = gateway.account("acme", "aaron", "alice")[1].key if keyed else None

        def send(method, route, status=200, **fields):
            headers = {"X-OpenViking-Agent": "claude-code"} | ({"X-API-Key": key} if key else {})
            url = gateway.url + route if route.startswith("/") else route
            reply = gateway.http.request(
                method, url, headers=headers, **{"json" if method == "POST" else "params": fields}
            )
            assert reply.status_code == status, reply.text
            return reply.json().get("result", reply.json())

        yield send


def test_the_openclaw_plugin_syncs_searches_and_reads(send, folder):
    top, text = "viking://resources/openclaw/main/memory-sync", "# Memory\n\nThe cat is called Mio.\n"
    workspace = folder({"MEMORY.md": text, "memory/2026-02-18.md": "We mended the crane."})
    memory, day = f"{top}/root/MEMORY", f"{top}/memory/2026-02-18"

    def add(file, root):
        fields = {"path": str(workspace / file), "target": root.rpartition("/")[0], "reason": "sync", "wait": False}
        assert send("POST", "resources", **fields)["root_uri"] == root

    def search(query, route="search/search", **fields):
        found = send("POST", route, query=query, limit=6, score_threshold=0, target_uri=top, **fields)
        return found["memories"] + found["resources"] + found["skills"]

    assert send("GET", "/health")["status"] == "ok" and send("GET", "system/status")["initialized"]
    for file, root in {"MEMORY.md": memory, "memory/2026-02-18.md": day}.items():
        parent = root.rpartition("/")[0]
        assert send("GET", "fs/stat", 404, uri=parent)["error"]["code"] == "NOT_FOUND"
        send("POST", "fs/mkdir", uri=parent)
        send("GET", "fs/stat", 404, uri=root)
        add(file, root)
    # Before any wait. It compares this text with its file, to tell whether to send that again.
    assert send("GET", "content/read", uri=f"{memory}/MEMORY.md") == text
    assert "Mio" in send("GET", "content/overview", uri=memory)
    send("POST", "system/wait", timeout=30)
    for hits in (search("the cat's name", session_id="agent:main:main"), search("the cat's name", "search/find")):
        assert hits[0]["uri"] == f"{memory}/MEMORY.md" and "Mio" in hits[0]["abstract"] and 0 < hits[0]["score"] <= 1

    folder({"MEMORY.md": "The dog is called Rex."})
    for root in (memory, day):
        send("GET", "fs/stat", uri=root)
        send("DELETE", "fs", uri=root, recursive=True)
    add("MEMORY.md", memory)
    send("POST", "fs/mv", from_uri=memory, to_uri=f"{top}/root/mapped")  # Where its `mappings` name another place.
    send("POST", "system/wait", timeout=30)
    files = [(hit["uri"], hit["abstract"]) for hit in search("dog, cat and crane") if hit["level"] == 2]
    assert files == [(f"{top}/root/mapped/MEMORY.md", "The dog is called Rex.")]


def test_the_claude_code_hooks_capture_and_recall(send):
    assert send("GET", "/health")["status"] == "ok"
    session = "sessions/" + send("POST", "sessions")["session_id"]
    said = "[user]: I prefer tabs over spaces in Python. Remember that my editor is Helix."
    send("POST", f"{session}/messages", role="user", content=said)
    extracted = send("POST", f"{session}/extract")
    assert isinstance(extracted, list) and len(extracted) == 2
    send("DELETE", session)

    user = send("GET", "system/status")["user"]
    listed = {top: send("GET", "fs/ls", uri=f"viking://{top}", output="original") for top in ("user", "agent")}
    # It would take any other directory for the caller's own space.
    assert {top: [e["name"] for e in entries if e["isDir"]] for top, entries in listed.items()} == {
        "user": [user],
        "agent": ["skills"],
    }

    def recall():
        scopes = (f"viking://user/{user}/memories", f"viking://agent/{user}/memories", f"viking://agent/{user}/skills")
        asked = {"query": "which editor do I use?", "limit": 24, "score_threshold": 0}
        hits = [hit for uri in scopes for hit in send("POST", "search/find", target_uri=uri, **asked)["memories"]]
        return [hit for hit in hits if hit["level"] == 2]

    send("POST", "system/wait", timeout=120)  # The other memory is found by meaning alone.
    best, other = recall()
    assert best["score"] > 0.01 and best["category"] and best["abstract"] != other["abstract"]
    assert send("GET", "content/read", uri=best["uri"]) == "my editor is Helix."
    send("DELETE", "fs", uri=best["uri"], recursive=False)  # Its MCP server's way to forget.
    assert [hit["uri"] for hit in recall()] == [other["uri"]]
