"""langchain-openviking, with a scripted chat model."""

import asyncio
import json

import langchain_openviking as viking
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.config import get_config

from viking_ray import SyncOpenViking


@pytest.fixture
def ours(connection, root):
    with SyncOpenViking(**connection._asdict()) as client:
        client.write(f"{root}/tides.md", "The moon makes the tides.", wait=True)
        yield client


def listening(heard):
    class Model(FakeListChatModel):
        def _call(self, messages, *args, **options):
            heard.append(str(messages))
            return "Noted."

    return Model(responses=[])


@pytest.mark.parametrize("mode", ["find", "search"])
def test_retriever(connection, ours, root, mode):
    retriever = viking.OpenVikingRetriever(**connection._asdict(), target_uri=root, search_mode=mode)
    for documents in (retriever.invoke("why tides?"), asyncio.run(retriever.ainvoke("why tides?"))):
        assert documents[0].page_content == "The moon makes the tides."


def test_tools(connection, ours, root, folder):
    tools = {each.name: each for each in viking.create_openviking_tools(**connection._asdict(), profile="admin")}

    def call(name, **fields):
        return str(tools.pop(f"viking_{name}").invoke(fields))

    assert json.loads(call("health"))["healthy"]
    assert "tides.md" in call("find", query="moon", target_uri=root) and "tides.md" in call("search", query="moon")
    assert "tides.md" in call("browse", uri=root) and "tides.md" in call("grep", uri=root, pattern="moon")
    assert "The moon" in call("read", uris=[f"{root}/tides.md"])
    call("add_resource", path=str(folder({"nets.md": "Mend the nets."})), to=f"{root}/more", wait=True)
    assert ours.read(f"{root}/more/nets.md") == "Mend the nets."
    call("add_skill", data={"name": "sailing", "description": "Sails.", "content": "Hoist."})
    assert ours.get_skill("sailing").description == "Sails."
    call("store", messages=[{"role": "user", "content": "I prefer rye bread."}], session_id="tools")
    ours.wait_processed()
    assert "rye" in ours.find("bread").memories[0].abstract
    assert "I prefer rye" in call("archive_search", session_id="tools", query="rye bread")
    assert "I prefer rye" in call("archive_expand", session_id="tools", archive_id="archive_001")
    call("forget", uri=f"{root}/tides.md")
    assert ours.glob("*.md", root).matches == [] and not tools


def test_store(connection):
    store, place = viking.OpenVikingStore(**connection._asdict()), ("users", "ada")
    store.put(place, "drink", {"likes": "coffee"})
    first = store.get(place, "drink")
    store.put(place, "drink", {"likes": "black tea"})
    store.put(place, "pet", {"has": "a dog"})
    second = store.get(place, "drink")
    assert (second.value, second.created_at) == ({"likes": "black tea"}, first.created_at)
    assert store.search(("users",), query="black tea")[0].key == "drink"
    assert [item.key for item in store.search(place, filter={"has": "a dog"})] == ["pet"]
    assert store.list_namespaces() == [place]
    store.delete(place, "drink")
    assert store.get(place, "drink") is None


def test_chat_history(connection):
    history = viking.OpenVikingChatMessageHistory("history", **connection._asdict())
    asking = AIMessage("", tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": "call-1"}])
    history.add_messages([HumanMessage("Rain?"), asking, ToolMessage("Wet.", tool_call_id="call-1"), AIMessage("Yes.")])
    read = viking.OpenVikingChatMessageHistory("history", **connection._asdict()).messages
    assert [message.content for message in read if message.content] == ["Rain?", "Wet.", "Yes."]
    assert read[1].tool_calls[0]["args"] == {"city": "Oslo"}
    history.clear()
    assert history.messages == []


def test_a_runnable_with_context(connection, ours, root):
    model = listening(heard := [])
    chain = viking.with_openviking_context(model, **connection._asdict(), session_id="chain", target_uri=root)
    chain.invoke([HumanMessage("Why are there tides?")])
    chain.invoke([HumanMessage("And then?")])
    assert "The moon makes" in heard[0] and "Why are there tides?" in heard[1]
    assert ours.get_session("chain").message_count == 4


def test_middleware(connection, ours):
    middleware = viking.OpenVikingContextMiddleware(
        **connection._asdict(),
        commit_on_after_agent=True,
        session_id_resolver=lambda state, runtime: get_config()["configurable"]["thread_id"],
    )
    agent = create_agent(listening(heard := []), middleware=[middleware])
    for thread, text in {"monday": "I prefer window seats.", "tuesday": "Which seats do I prefer?"}.items():
        agent.invoke({"messages": [HumanMessage(text)]}, {"configurable": {"thread_id": thread}})
        ours.wait_processed()
    assert "window seats" in heard[1] and ours.get_session("monday").commit_count == 1
