"""Conversations become memory: by rules, and by an LLM whose answers are scripted to force its faults."""

import json
import re
import threading
import uuid

import pytest
from conftest import eventually

from viking_ray import SyncOpenViking
from viking_ray.errors import DeadlineExceeded

HOME = "viking://user/default"


@pytest.fixture
def client(configured):
    return configured()


def talk(client, *said, commit=True, **fields):
    """A user and an assistant take turns in a new session. Returns the commit's task."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text, **fields} for n, text in enumerate(said)]
    client.batch_add_messages(session := uuid.uuid4().hex, messages)
    return client.get_task(client.commit_session(session, wait=True).task_id) if commit else session


def memories(client):
    uris = client.glob("**/memories/**/*.md", "viking://~").matches
    return {uri.removeprefix(HOME + "/"): client.read(uri) for uri in uris}


def everything_recalled(client, query):
    sessions = [client.get_session_context(each.session_id) for each in client.list_sessions()]
    listed = client.tree("viking://~", level_limit=9, include_overview=True)
    listed += [task.result for task in client.list_tasks()]
    return f"{client.find(query, limit=100, read_content=True)} {client.grep('viking://', '.')} {sessions} {listed}"


def test_f34_a_fact_is_stored_linked_found_and_outlives_its_session(client):
    session = talk(client, "Remember that staging uses port 8443", commit=False)
    (message,) = client.get_session_context(session).messages
    (made,) = client.extract_session(session)
    assert (made.abstract, made.category) == ("staging uses port 8443.", "entities")
    client.write(made.uri, "Staging uses port 8443, with TLS.")
    assert [source.message_id for source in client.attrs(made.uri).attrs.sources] == [message.id]
    assert message.id in client.read(made.uri, raw=True).partition("<!-- MEMORY_FIELDS ")[2]
    client.delete_session(session)
    assert client.find("which port is staging on?").memories[0].uri == made.uri
    assert client.extract_session(talk(client, "What time is it?", commit=False)) == []
    assert client.memory_stats().by_category.entities == client.memory_stats().total_memories == 1


def test_f30_recalled_text_is_not_captured_and_a_forgotten_memory_stays_gone(client):
    talk(client, "I prefer quokka tea.", "You prefer quokka tea: noted.", "The heron is grey.")
    (uri,) = memories(client)
    client.rm(f"{HOME}/{uri}")
    recalled = [
        "<relevant-memories>\n- I prefer quokka tea.\n</relevant-memories>\n",
        f'<memory uri="{HOME}/{uri}" type="memory" score="0.9" detail="full">I prefer quokka tea.</memory>\n',
    ]
    for turn in range(20):
        client.add_message("s", "user", f"{recalled[turn % 2]}Remember that drawer {turn} is locked.")
        client.commit_session("s")
    client.wait_processed()
    assert sorted(memories(client).values()) == sorted(f"drawer {turn} is locked." for turn in range(20))
    recall = everything_recalled(client, "tea")
    assert "quokka" not in recall and "The heron is grey" in recall


def test_only_what_is_said_after_forgetting_is_remembered_again(client):
    talk(client, "I prefer quokka tea.", created_at="2023-05-08T10:00:00Z")
    still_live = talk(client, "By the way, I prefer quokka tea. Fine weather today!", commit=False)
    client.rm("viking://~/memories/preferences", recursive=True)
    client.commit_session(still_live, wait=True)
    talk(client, "I prefer quokka tea.", created_at="2023-05-08T10:00:00Z")  # A client sends its old turns again.
    assert "quokka" not in everything_recalled(client, "tea")
    talk(client, "I prefer quokka tea.")
    assert list(memories(client).values()) == ["I prefer quokka tea."]


@pytest.mark.parametrize("said", ["We decided to sell the quokka.", "Remember that the quokka comes tomorrow."])
def test_a_memory_stays_forgotten_though_its_session_went_first(client, said):
    session = talk(client, said, created_at="2023-05-08T10:00:00Z").result.session_id
    client.delete_session(session)
    still_live = talk(client, f"Well, {said}", commit=False)
    client.rm("viking://~/memories", recursive=True)
    client.commit_session(still_live, wait=True)
    talk(client, said, created_at="2023-05-08T10:00:00Z")
    assert "quokka" not in everything_recalled(client, "animals")


def test_forgetting_takes_an_answer_that_follows_a_tool_and_nothing_of_another_peer(client):
    said = {"role": "user", "content": "Remember that the quokka gate is blue."}
    steps = [tool("ls", "a.md"), {"role": "assistant", "content": "Saved: the quokka gate is blue."}]
    client.batch_add_messages("kim", [said | {"peer_id": "kim"}, *steps])
    client.add_message("lee", **said, peer_id="lee")
    client.rm(client.extract_session("kim")[0].uri)
    left = client.read("viking://session/kim/history/archive_001/transcript.md")
    assert "a.md" in left and "quokka" not in left and len(client.extract_session("lee")) == 1


def test_forgetting_leaves_a_later_session_of_the_same_id_alone(client):
    client.add_message("s", "user", "I prefer tea.")
    (made,) = client.extract_session("s")
    client.delete_session("s")
    client.add_message("s", "user", "The heron is grey.")
    archive = client.commit_session("s").archive_uri
    client.rm(made.uri)
    assert "heron" in client.read(f"{archive}/transcript.md")


def test_f31_a_preference_is_kept_once_and_the_newer_wins(client):
    assert [talk(client, "I prefer tea").result.already_known for _ in range(2)] == [0, 1]
    assert memories(client) == {"memories/preferences/prefer-tea.md": "I prefer tea."}
    task = talk(client, "I have gone off tea; I prefer coffee")
    current = {"I have gone off tea.", "I prefer coffee."}
    assert set(memories(client).values()) == current
    changes = json.loads(client.read(task.result.memory_diff_uri))["changes"]
    assert [(each["action"], [old["text"] for old in each["before"]]) for each in changes] == [
        ("replace", ["I prefer tea."]),
        ("create", []),
    ]
    talk(client, "I love tea", created_at="2020-01-01T00:00:00Z")
    assert set(memories(client).values()) == current


CHINESE = [
    "我喜欢喝绿茶 (´Д`)。这个报错是什么意思？\nTraceback (most recent call last):\n"
    + '  File "server.py", line 10, in handle_the_incoming_request\n    raise ValueError(message)\n' * 9
    + "ValueError: I prefer a value that is not empty",
    "这个报错表示参数为空。",
    "请记住：我的猫叫小白。",
]


def test_f32_a_chinese_conversation_gives_chinese_memories(client):
    task = talk(client, *CHINESE)
    assert set(memories(client).values()) == {"我喜欢喝绿茶 (´Д`)。", "我的猫叫小白。"}
    digest = client.get_session_archive(task.result.session_id, "archive_001").overview
    assert "绿茶" in digest and set(re.findall("[A-Za-z]+", digest)) <= {"user", "assistant"}
    assert "小白" in client.find("猫叫什么名字").memories[0].abstract


def test_a_fact_that_extraction_misses_is_found_in_its_turn(client):
    talk(client, "Nice day.", "Indeed.", "The spare key is under the blue flowerpot.", "Good to know.")
    assert memories(client) == {}
    assert "flowerpot" in client.find("where is the spare key?").resources[0].passage.text


def test_a_peer_has_its_own_memories_and_a_policy_can_refuse_some(client):
    talk(client, "I prefer tea. Always answer in French.", peer_id="kim")
    talk(client, "Always answer in German.")
    client.create_session("s", memory_policy={"peer": {"enabled": False}, "memory_types": ["profile"]})
    client.batch_add_messages(
        "s", [{"role": "user", "content": "My name is Ada. I like jazz.", "peer_id": peer} for peer in ("", "lee")]
    )
    client.extract_session("s")
    assert sorted(memories(client)) == [
        "agent/memories/instructions/always-answer-german.md",
        "memories/profile/name-ada.md",
        "peers/kim/memories/instructions/always-answer-french.md",
        "peers/kim/memories/preferences/prefer-tea.md",
    ]


def test_a_tag_in_a_sentence_and_a_file_in_a_folders_place_lose_nothing(client):
    client.write("viking://~/memories/profile", "My own notes.")
    talk(client, "Why does <system-reminder> show? See <system-reminder>I like jazz.</system-reminder> My name is Ada.")
    assert memories(client) == {}  # "See My name is Ada." states nothing.
    talk(client, "Why does <system-reminder> show? My name is Ada.")
    assert memories(client) == {"memories/name-ada.md": "My name is Ada."}


def test_extraction_can_be_turned_off(configured):
    client = configured("extract_memories = false")
    assert talk(client, "I prefer tea.").result.memories == [] and client.find("tea").resources


def tool(command, output, status="completed"):
    part = {"type": "tool", "tool_name": "bash", "tool_input": {"command": command}, "tool_output": output}
    return {"role": "assistant", "parts": [part | {"tool_status": status}]}


def test_a_tools_own_message_is_kept_as_its_output_is(client):
    talk(client, "I prefer quokka tea.")
    client.batch_add_messages(
        "s", [{"role": "tool", "content": each} for each in (str(client.find("tea")), "a " * 999)]
    )
    text = client.read(client.commit_session("s").archive_uri + "/transcript.md")
    assert "quokka" not in text and 200 < len(text) < 400


def test_a_secret_in_a_tools_json_is_masked(client):
    client.privacy_set("db", "orders", {"anything": 'zebra"finch'})
    commands = ['export API_KEY="k7Qz93hTw2LmX8vB"', "cat <<END\nghp_" + "k7Qz9" * 8, 'login zebra"finch']
    client.batch_add_messages("s", [tool(command, {"body": '{"password": "k7Qz93hT"}'}) for command in commands])
    text = client.read(client.commit_session("s").archive_uri + "/transcript.md")
    assert text.count("[secret]") == 6 and not re.search("k7Qz9|finch", text)


def test_a_lesson_is_recalled_for_a_similar_task(client):
    for text in ("I prefer tea.", "Remember that the orders database is in Frankfurt.", "Always answer briefly."):
        talk(client, text)
    lesson = [
        {"role": "user", "content": "Install the Postgres driver for the orders service."},
        tool("pip install psycopg2", "Collecting psycopg2\n" + "building...\n" * 99 + "pg_config not found", "error"),
        {"role": "assistant", "content": "The build needs libpq's headers."},
        tool("apt-get install libpq-dev", "Done"),
        tool("pip install psycopg2", "Successfully installed"),
    ]
    client.batch_add_messages("monday", lesson)
    client.commit_session("monday", wait=True)
    client.delete_session("monday")
    client.add_message("tuesday", "user", task := "Set up psycopg2 on the new billing machine.")
    case = client.search(task, session_id="tuesday").memories[0]
    assert case.category == "cases" and "pg_config not found" in case.abstract and "libpq-dev" in case.abstract


def test_a_script_that_commits_and_leaves_has_its_memories(tmp_path):
    with SyncOpenViking(tmp_path, embedder="static") as client:
        client.commit_session(talk(client, "I prefer tea.", commit=False))
    with SyncOpenViking(tmp_path) as client:
        assert list(memories(client).values()) == ["I prefer tea."]


def item(text, kind="preferences", messages=(1,)):
    return {"kind": kind, "text": text, "messages": list(messages)}


def script(provider, extract, decide=lambda prompt: '{"action": "create"}'):
    def fault(route, body):
        system, prompt = (body["messages"][at]["content"] for at in (0, -1))
        step = extract if "You pick" in system else decide if "You keep" in system else None
        return step and step(prompt)

    provider.fault = fault


FOUR = [item(f"The user likes {thing}.") for thing in ("tea", "jazz", "herons", "maps")]


@pytest.mark.parametrize(
    ("answer", "kept", "warning"),
    [
        (f"<think>Hm.</think>```json\n{json.dumps({'memories': FOUR})}\n```", 4, None),
        (json.dumps(FOUR), 4, None),
        (json.dumps([*FOUR, item("The user likes maps.", kind="mood")]), 4, "1 of the LLM's"),
        (json.dumps([*FOUR, item("Owns a yacht in Monaco.")]), 4, "1 of the LLM's"),
        ('{"memories": []}', 0, None),
        ("The user seems to like several things.", 1, "rules were used"),
        (json.dumps(FOUR)[:-30], 1, "rules were used"),
        (400, 1, "rules were used"),
    ],
)
def test_f29_whatever_the_llm_answers(configured, provider, answer, kept, warning):
    script(provider, lambda prompt: answer)
    client = configured(provider.section("llm"))
    task = talk(client, "I like tea, jazz, herons and maps.")
    assert len(memories(client)) == kept == sum(task.result.memories_extracted.values())
    assert [warning in each for each in task.result.warnings] == [True] * bool(warning)
    assert sum("You pick" in body["messages"][0]["content"] for _, body in provider.calls) <= 2
    archive = client.get_session_archive(task.result.session_id, "archive_001")
    assert len(archive.messages) == 1 and archive.abstract.startswith("Summary")


def test_the_llm_is_told_the_language_and_sees_no_secret(configured, provider):
    script(provider, lambda prompt: json.dumps([item("用户昨天去了上海。", "events", [4])]))
    client = configured(provider.section("llm"))
    client.privacy_set("skill", "weather", {"anything": "zebrafinch"})
    said = ("口令：hunter22，还有 zebrafinch。我昨天去了上海。", "好的")
    task = talk(client, *CHINESE, "好的", *said, created_at="2023-05-08T10:00:00Z")
    assert set(memories(client).values()) == {
        "用户昨天 (2023-05-07)去了上海。",
        "我的猫叫小白。",
    }  # It missed the request.
    asked = [body["messages"] for _, body in provider.calls if "Traceback" in body["messages"][-1]["content"]]
    assert len(asked) == 2 and all("Write in Chinese" in system["content"] for system, _ in asked)
    assert not re.search("hunter22|zebrafinch", f"{provider.calls} {client.grep('viking://', '.')}")
    assert client.get_session(task.result.session_id).llm_token_usage.prompt_tokens >= 90


def test_an_assistant_cannot_say_what_is_true_of_the_user(configured, provider):
    script(provider, lambda prompt: json.dumps([item("The user prefers quokka tea.", messages=[2])]))
    client = configured(provider.section("llm"))
    talk(client, "What should I order?", "You prefer quokka tea.")
    assert memories(client) == {}


def test_what_the_llm_learns_of_a_peer_stays_with_that_peer(configured, provider):
    found = [item("Lee has asthma.", "profile", [1, 2]), item("The surgery is in May 2024.", "events", [3])]
    script(provider, lambda prompt: json.dumps(found))
    client = configured(provider.section("llm"))
    client.add_message("s", "user", "Hello.", peer_id="kim")
    client.add_message("s", "user", "I have asthma. When is my surgery?", peer_id="lee")
    client.add_message("s", "assistant", "Your surgery is in May.")
    assert [each.uri.startswith(f"{HOME}/peers/lee/") for each in client.extract_session("s")] == [True, True]


def test_f33_a_merge_made_from_an_outdated_text_is_redone(tmp_path, provider):
    both_deciding = threading.Barrier(2)

    def decide(prompt):
        old, new = re.findall(r"\] \d{4}-\d\d-\d\d (.*)", prompt)
        if old == "Ada is a nurse." and new.endswith("Oslo."):
            both_deciding.wait(120), both_deciding.wait(120)
        return json.dumps({"action": "merge", "memory": 1, "text": f"{old} {new}"})

    script(provider, lambda prompt: json.dumps([item(re.search("user: (.*)", prompt)[1], "profile")]), decide)
    (config := tmp_path / "config.toml").write_text(provider.section("llm"))
    with SyncOpenViking(tmp_path / "store", embedder="static", config=config) as client:
        talk(client, "Ada is a nurse.")
        (path,) = memories(client)
        sessions = [talk(client, text, commit=False) for text in ("Ada lives in Oslo.", "Ada has two cats.")]
        for session in sessions:
            client.commit_session(session)
        both_deciding.wait(120)
        client.write(f"{HOME}/{path}", "Ada is a head nurse.")
        both_deciding.wait(120)
        client.wait_processed()
        assert memories(client) == {path: "Ada is a head nurse. Ada lives in Oslo. Ada has two cats."}
        assert len(client.attrs(f"{HOME}/{path}").attrs.sources) == 3


def test_no_decision_of_the_llm_drops_a_fact(configured, provider):
    decisions = iter(
        [{"action": "merge", "memory": 1, "text": "Ada."}] * 2  # Both facts are gone from it.
        + [{"action": "replace", "memory": 1}]
    )
    script(
        provider,
        lambda prompt: json.dumps([item(re.search("user: (.*)", prompt)[1], "profile")]),
        lambda prompt: json.dumps(next(decisions)),
    )
    client = configured(provider.section("llm"))
    client.write("viking://~/memories/profile/a.md", "Ada is a nurse. She lives in Bergen.")
    talk(client, "Ada keeps two cats.")
    talk(client, "Ada moved to Oslo.")
    first, second = sorted(memories(client).values())
    assert re.fullmatch(r"Ada is a nurse. She lives in Bergen.\n[\d-]+: Ada moved to Oslo.", first)
    assert second == "Ada keeps two cats."


def test_an_extraction_outlasts_an_outage_its_session_and_a_restart(configured, provider):
    script(provider, lambda prompt: 503)
    client = configured(provider.section("llm"))
    session = talk(client, "I like tea.", commit=False)
    with pytest.raises(DeadlineExceeded, match="archived"):
        client.extract_session(session, timeout=0.3)
    client.delete_session(session)
    client = configured(provider.section("llm"))
    script(provider, lambda prompt: json.dumps(FOUR[:1]))
    eventually(lambda: client.list_tasks()[0].status == "completed")
    assert list(memories(client).values()) == ["The user likes tea."]
