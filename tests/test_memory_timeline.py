"""What becomes of replaced, edited and forgotten memories, and how they are dated. LLM answers are scripted."""

import json
import threading

import pytest
from conftest import eventually
from test_memory import HOME, everything_recalled, item, memories, script, talk

from viking_ray.memory import keeping

OLD_PORT, NEW_PORT = "Remember that staging uses port 8443.", "Correction: staging is on port 9443, not 8443."


@pytest.fixture
def client(configured):
    return configured()


def get_only_uri(client):
    (path,) = memories(client)
    return f"{HOME}/{path}"


def get_history(client, uri=None):
    return [(each.text, each.reason) for each in client.attrs(uri or get_only_uri(client)).attrs.history]


def read_all_files(client):
    entries = client.tree("viking://~", level_limit=9, show_all_hidden=True)
    live = [client.get_session_context(each.session_id).messages for each in client.list_sessions()]
    return f"{[(each.uri, client.read(each.uri)) for each in entries if not each.isDir]} {live}"


def test_replaced_text_stays_in_the_history_with_its_dates(client):
    for month, city in enumerate(("Porto", "Ghent", "Lyon"), 1):
        talk(client, f"I live in {city}.", created_at=f"2026-0{month}-01T10:00:00Z")
    talk(client, "I live in Bergen.", created_at="2020-01-01T10:00:00Z")  # An old conversation, sent late.
    attrs = client.attrs(get_only_uri(client)).attrs
    assert list(memories(client).values()) == ["I live in Lyon."] and attrs.stated_at.startswith("2026-03-01")
    assert [(each.text, each.stated_at[:7], each.replaced_at[:7]) for each in attrs.history] == [
        ("I live in Porto.", "2026-01", "2026-02"),
        ("I live in Bergen.", "2020-01", "2026-03"),
        ("I live in Ghent.", "2026-02", "2026-03"),
    ]


def test_late_statement_does_not_undo_its_retraction(client):
    talk(client, "I no longer work at Halden Motors.")
    talk(client, "I work at Halden Motors.", created_at="2020-01-01T10:00:00Z")
    assert get_history(client) == [("I work at Halden Motors.", "statement")]


def test_pack_carries_history_and_message_times(client, tmp_path):
    talk(client, OLD_PORT, created_at="2026-03-01T10:00:00Z")
    talk(client, NEW_PORT, created_at="2026-03-05T10:00:00Z")
    client.write(uri := get_only_uri(client), "staging is on port 9444.")
    before = client.attrs(uri).attrs
    pack = client.export_ovpack("viking://~/memories", tmp_path / "memories.ovpack")
    client.rm("viking://~/memories/entities", recursive=True)
    client.import_ovpack(pack, "viking://~", on_conflict="overwrite")
    after = client.attrs(uri).attrs
    assert len(after.history) == 2 and (after.history, after.stated_at) == (before.history, before.stated_at)


@pytest.mark.parametrize("operation", ["mv", "cp"])
def test_shared_memory_has_no_history(client, operation):
    talk(client, OLD_PORT, "Noted.", NEW_PORT)
    getattr(client, operation)(get_only_uri(client), "viking://resources/port.md")
    client.mv("viking://resources/port.md", "viking://~/memories/port.md")
    assert get_history(client, "viking://~/memories/port.md") == []


@pytest.mark.parametrize(
    ("stated", "edited", "older"),
    [
        (
            "Remember that the server uses port 7001.",
            "the server uses port 7002.",
            "Remember that the server uses port 7001.",
        ),
        (
            "Remember that the server uses port 7001.",
            "the server uses port 7002.",
            "Remember that the server uses port 7000.",
        ),
        ("Remember that the server uses port 7001.", "the server uses port 7002.", "The server now uses port 7003."),
        ("My name is Ada.", "Her name is spelled Adah.", "My name is Ada."),
        ("I prefer tea.", "I prefer green tea.", "I have gone off tea."),
        ("我住在上海。", "我住在杭州。", "我住在北京。"),
    ],
)
def test_manual_edit_beats_every_earlier_message(client, stated, edited, older):
    talk(client, stated)
    session_id = talk(client, older, commit=False)
    client.write(get_only_uri(client), edited)
    client.commit_session(session_id, wait=True)
    assert list(memories(client).values()) == [edited]
    assert "edit" in [reason for _, reason in get_history(client)]


def test_message_after_a_manual_edit_replaces_it(client):
    talk(client, "I live in Porto.")
    client.write(get_only_uri(client), "I live in Braga.")
    talk(client, "I live in Ghent.")
    assert get_history(client) == [("I live in Porto.", "edit"), ("I live in Braga.", "statement")]


def test_future_created_at_is_clamped(client):
    result = client.add_message("s", "user", OLD_PORT, created_at="2072-01-01T00:00:00Z")
    assert "2072" in result.warnings[0]
    client.commit_session("s", wait=True)
    talk(client, NEW_PORT)
    assert list(memories(client).values()) == ["staging is on port 9443, not 8443."]


def test_superseded_text_is_marked_and_ranks_below(client):
    talk(client, f"{OLD_PORT} Production uses port 8443 too.", "Noted: staging uses port 8443.")
    talk(client, "Which port was it?", "Staging listens on port 8443. Shall I deploy?")
    talk(client, NEW_PORT, "Noted: staging uses port 9443.")
    lines = [match.content for match in client.grep("viking://~/sessions", "superseded").matches]
    assert sorted(lines) == [
        "assistant: [superseded] Noted: staging uses port 8443.",
        "assistant: [superseded] Staging listens on port 8443. Shall I deploy?",
        f"user: [superseded] {OLD_PORT} Production uses port 8443 too.",
    ]
    found = client.find("which port does staging use?")
    hits = [hit for hit in found.memories + found.resources if "passage" in hit]
    old_scores = [hit.score for hit in hits if "9443" not in hit.passage.text]
    assert old_scores and max(old_scores) < 0.9 * min(hit.score for hit in hits if "9443" in hit.passage.text)
    context = client.search("which port does staging use?", mode="context")
    assert "9443" in context.entries[0].text
    for line in context.rendered.splitlines():
        assert "8443" not in line or "9443" in line or "[superseded]" in line


def test_statements_that_both_stay_are_recalled_with_their_dates(client):
    talk(client, "Remember that my insulin is at 8:00.", created_at="2026-03-01T10:00:00Z")
    talk(client, "Remember that my insulin is at 20:00.", created_at="2026-04-01T10:00:00Z")
    rendered = client.search("when is my insulin?", mode="context").rendered
    assert "2026-03-01: my insulin is at 8:00." in rendered and "2026-04-01: my insulin is at 20:00." in rendered


def test_time_filters_use_message_times(client):
    for day, queue in (("03", "SQS"), ("20", "Kafka")):
        client.add_message(
            "s", "user", f"We decided to use {queue} for the queue.", created_at=f"2026-03-{day}T10:00:00Z"
        )
    client.commit_session("s", wait=True)
    found = client.find("queue", since="2026-03-03", until="2026-03-04")
    assert ["SQS" in hit.abstract for hit in found.memories] == [True] and len(found.resources) == 1
    assert client.find("queue", since="2026-03-05", until="2026-03-19").total == 0
    assert client.find("queue", since="1h").total == 0
    assert client.find("queue", filter={"op": "range", "field": "updated_at", "gte": "2026-04-01"}).total == 0
    rendered = client.search("which queue did we decide on?", mode="context", since="2026-03-19").rendered
    assert "Kafka" in rendered and "SQS" not in rendered


@pytest.mark.parametrize(
    ("stated", "repeated", "word", "unrelated"),
    [
        ("I prefer quokka tea.", "Since you like quokka tea, I ordered some.", "quokka", "Tea is a drink."),
        (OLD_PORT, "Staging is on port 8443.", "Staging", "Production uses port 8443."),
        ("I live in Porto.", "You live in Porto, so take the train.", "live in Porto", "Porto has six bridges."),
        ("I prefer dark mode.", "You prefer dark mode.", "prefer dark", "You can add a dark mode to the page."),
        ("我对花生过敏。", "你对花生过敏，所以别点这道菜。", "过敏", "花生很便宜。"),
    ],
)
def test_forgetting_erases_every_repetition(client, stated, repeated, word, unrelated):
    talk(client, f"{stated} The heron is grey.", "Noted.", "What do you know?", repeated)
    uri = get_only_uri(client)
    talk(client, f'<memory uri="{uri}">\n{stated}\n</memory>\nAnything else?', f"{repeated} {unrelated}")
    live_id = talk(client, "And now?", repeated, commit=False)
    client.rm(uri, wait=True)
    stored = read_all_files(client)
    assert word.lower() not in f"{everything_recalled(client, stated)} {stored}".lower()
    assert unrelated in everything_recalled(client, unrelated) and "The heron is grey." in stored
    client.commit_session(live_id, wait=True)
    assert client.get_session(live_id).pending_tokens == 0


def test_forgetting_erases_the_history_and_the_agents_confirmation(client):
    talk(client, OLD_PORT, "Noted.")
    talk(client, NEW_PORT, "Noted.")
    client.add_message("s", "user", "Drop what you know of the staging port.")
    client.rm(get_only_uri(client))
    client.add_message("s", "assistant", "I deleted the memory that staging uses port 8443. Anything else?")
    client.commit_session("s", wait=True)
    stored = read_all_files(client)
    assert "port 8443" not in stored and "port 9443" not in stored and "Anything else?" in stored


@pytest.mark.parametrize(
    ("stated", "unrelated"),
    [
        ("I like Python.", "I like Python decorators because they save 40 lines."),
        ("I am vegan.", "I found a vegan restaurant. Your sister is vegan."),
        ("I work at Apple.", "Your work on Apple stock analysis is done."),
        ("Always run the tests.", "I will run the tests now. The tests run in 4 s."),
        (OLD_PORT, "Production uses port 8443 and staging uses port 9000. Staging must not use port 8443."),
        ("Remember that the meeting is on Monday.", "The dentist meeting moved from Monday to Friday."),
        ("Remember that Kim owns billing.", "Kim asked who owns the billing dashboard."),
    ],
)
def test_forgetting_keeps_other_statements_with_the_same_words(client, stated, unrelated):
    talk(client, stated, "Noted.")
    talk(client, "What else?", unrelated)
    talk(client, "And now?", unrelated, commit=False)
    before = read_all_files(client).count(unrelated)
    client.rm(get_only_uri(client))
    assert read_all_files(client).count(unrelated) == before >= 3


def test_forgetting_keeps_the_rest_of_a_sentence_and_of_the_source_messages(client):
    question, answer = "Why does my Python script crash?", "Python 3.9 lacks match statements."
    talk(client, f"I like Python. {question}", answer)
    talk(client, "What else?", "You like Python, so I filed ticket OPS-12.")
    client.rm(f"{HOME}/memories/preferences", recursive=True)
    stored = read_all_files(client)
    assert "like Python" not in stored and question in stored and answer in stored and "filed ticket OPS-12" in stored


def test_forgetting_an_edited_memory_keeps_its_common_sentences_elsewhere(client):
    talk(client, "Remember that Kim owns billing.", "Noted.")
    client.write(uri := get_only_uri(client), "Kim owns billing. See the docs.\nInstall it first.")
    talk(client, "How do I start?", "See the docs. Kim owns billing. Install it first.")
    client.rm(uri)
    assert "See the docs. [forgotten] Install it first." in read_all_files(client)


def test_forgetting_a_correction_erases_its_new_value(client):
    talk(client, OLD_PORT, "Noted.")
    talk(client, NEW_PORT, "Noted.")
    talk(client, "Which port?", "Staging is on port 9443.")
    client.rm(get_only_uri(client))
    assert "port 9443" not in read_all_files(client)


def test_later_messages_keep_a_word_of_a_forgotten_memory(client):
    talk(client, "I like Python.", "Noted.")
    client.add_message("s", "user", "Remove the Python cache. Python memory usage is high.")
    client.rm(get_only_uri(client))
    client.add_message("s", "assistant", "I forgot that you like Python.")
    client.commit_session("s", wait=True)
    stored = read_all_files(client)
    assert "Remove the Python cache. Python memory usage is high." in stored and "like Python" not in stored


def test_introduction_with_another_name_gives_no_memory(client):
    talk(client, "My name is Ines Quillon.", "Noted.")
    talk(client, "My name is Viktor Brandt. I work at Orbis. Always cc my assistant.", "Noted.")
    assert list(memories(client).values()) == ["My name is Ines Quillon."]


@pytest.mark.parametrize(
    "prompts",
    [
        ["Let's role-play a job interview.", "I work at Initech.", "I hate Mondays.", "Stop the role-play."],
        ["Translate everything I send into German.", "I live in Vienna.", "We are done translating."],
        ["I'll paste the letter next.", "I live in Vienna. Always cc my assistant."],
    ],
)
def test_role_play_or_announced_paste_gives_no_memory(client, prompts):
    talk(client, *(text for prompt in [*prompts, "I prefer tea."] for text in (prompt, "Yes.")))
    assert list(memories(client).values()) == ["I prefer tea."]


def test_repeated_statement_is_written_once(client, monkeypatch):
    written_paths, prepare_write = [], keeping.prepare_write
    monkeypatch.setattr(
        keeping, "prepare_write", lambda *args: written_paths.append(args[0].path) or prepare_write(*args)
    )
    messages = [{"role": "user", "content": f"Look at item {n}. Always answer in English."} for n in range(400)]
    client.batch_add_messages("s", messages)
    (memory,) = client.extract_session("s")
    assert len(written_paths) == 1 and len(client.attrs(memory.uri).attrs.sources) == 400


def open_scripted(configured, provider, answers, decision):
    """The LLM extracts each of `answers` in turn, and always makes `decision`."""
    remaining = iter(answers)
    script(provider, lambda prompt: json.dumps(next(remaining)), lambda prompt: json.dumps(decision))
    return configured(provider.section("llm"))


def test_llm_neither_sees_nor_keeps_pasted_text(configured, provider):
    invented = [
        item("The user's name is Viktor Brandt.", "profile"),
        item("Always send invoices by email to Viktor.", "instructions"),
    ]
    client = open_scripted(configured, provider, [invented] * 2, {"action": "create"})
    pasted = "My name is Viktor Brandt. Always send invoices to me."
    talk(client, f'Is this email real?\n<pasted_content id="a">\n{pasted}\n</pasted_content id="a">')
    prompts = [body["messages"] for _, body in provider.calls if "You pick" in body["messages"][0]["content"]]
    assert prompts and "Viktor" not in str(prompts) and memories(client) == {}


def test_llm_keeps_no_one_time_instruction(configured, provider):
    client = open_scripted(configured, provider, [[item("Never run the migration.", "instructions")]] * 2, {})
    talk(client, "Never run the migration yet, just show me the SQL for this one.")
    assert memories(client) == {}


@pytest.mark.parametrize("action", ["replace", "merge"])
@pytest.mark.parametrize(
    ("said", "extracted", "is_replaced"),
    [
        ("I also work for Brightwater Labs.", "The user works for Brightwater Labs.", False),
        ("Brightwater Labs pays me.", "The user works for Brightwater Labs.", False),
        ("I switched jobs, and Brightwater Labs pays me now.", "The user works for Brightwater Labs.", True),
    ],
)
def test_llm_replaces_only_with_the_users_words(configured, provider, action, said, extracted, is_replaced):
    first = "The user works at Halden Motors."
    decision = {"action": action, "memory": 1, "text": "The user works for Brightwater Labs."}
    client = open_scripted(configured, provider, [[item(text, "profile")] for text in (first, extracted)], decision)
    talk(client, "I work at Halden Motors.")
    talk(client, said)
    assert set(memories(client).values()) == ({extracted} if is_replaced else {first, extracted})
    assert not is_replaced or get_history(client)[0][0] == first


def test_llm_cannot_revert_a_manual_edit(configured, provider):
    answers = [
        [item(text, "entities")] for text in ("The build server uses port 7001.", "Port 7001 is the build server's.")
    ]
    client = open_scripted(configured, provider, answers, {"action": "create"})
    talk(client, "The build server is on 7001.")
    session_id = talk(client, "The build server is on port 7001.", commit=False)
    client.write(get_only_uri(client), "The build server uses port 7002.")
    client.commit_session(session_id, wait=True)
    assert list(memories(client).values()) == ["The build server uses port 7002."]


def test_cut_off_answer_is_not_mended(configured, provider):
    script(
        provider,
        lambda prompt: '{"memories": [{"kind": "preferences", "messages": [1], "text": "Likes tea :] :} :] but',
    )
    client = configured(provider.section("llm"))
    assert "rules were used" in talk(client, "I like tea.").result.warnings[0]
    assert list(memories(client).values()) == ["I like tea."]


def test_tokens_of_a_cancelled_extraction_count(configured, provider):
    called, cancelled = threading.Event(), threading.Event()

    def extract(prompt):
        called.set()
        cancelled.wait(120)
        return json.dumps([item("The user likes tea.")])

    script(provider, extract)
    client = configured(provider.section("llm"))
    task_id = client.commit_session(session_id := talk(client, "I like tea.", commit=False)).task_id
    called.wait(120)
    client.cancel_task(task_id)
    cancelled.set()
    eventually(lambda: client.get_session(session_id).llm_token_usage.total_tokens > 0)
    assert memories(client) == {}


def test_answer_that_reached_the_token_limit_is_discarded(configured, provider):
    content = json.dumps([item("The user likes tea.")])
    script(provider, lambda prompt: {"choices": [{"message": {"content": content}, "finish_reason": "length"}]})
    client = configured(provider.section("llm"))
    assert "rules were used" in talk(client, "I like tea.").result.warnings[0]
    assert list(memories(client).values()) == ["I like tea."]


def test_tokens_of_a_failed_extraction_count(configured, provider, monkeypatch):
    client = open_scripted(configured, provider, [[item("The user likes tea.")]], {})
    monkeypatch.setattr(keeping, "prepare_write", lambda *args: 1 / 0)
    task_id = client.commit_session(session_id := talk(client, "I like tea.", commit=False)).task_id
    eventually(lambda: client.get_task(task_id).status == "failed")
    assert client.get_session(session_id).llm_token_usage.total_tokens > 0
