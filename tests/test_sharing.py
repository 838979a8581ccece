"""Accounts share the processes and the models. None waits for another, and an idle one costs next to nothing."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, closing

import pytest
from conftest import eventually

from viking_ray import hosts
from viking_ray.assembly import embedded
from viking_ray.config import load_config
from viking_ray.engine import request_type
from viking_ray.hosts import LocalHost, lengthy
from viking_ray.identity import Identity
from viking_ray.models.spec import model_named
from viking_ray.work.pool import Pool

ANN, BEN, EVE = Identity("acme", "ann", local=True), Identity("acme", "ben"), Identity("other", "eve")
DOCS, NOTE = "viking://resources/docs", "viking://resources/note.md"


@pytest.fixture
def opened(tmp_path, gate):
    """Opens this test's store, as another process would."""
    with ExitStack() as stack:

        def opened(*sections):
            (file := tmp_path / "config.toml").write_text("\n".join(sections))
            return stack.enter_context(embedded(load_config(str(file), "static", data=str(tmp_path / "store"))))

        yield opened
        gate.set()


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def ask(engine, who, operation, **fields):
    return asyncio.run(asyncio.wait_for(getattr(engine, operation)(who, request_type(operation).parse(fields)), 120))


def found(engine, who, query):
    return [hit["uri"] for hit in ask(engine, who, "find", query=query, level=2)["resources"]]


@pytest.mark.parametrize("writer", [BEN, EVE], ids=["another user", "another account"])
def test_f27_an_import_with_a_slow_llm_holds_up_no_write(opened, provider, folder, gate, writer):
    provider.fault = lambda route, body: None if "Report" not in str(body) or gate.wait(120) else 500
    engine = opened(provider.section("llm", concurrency=4))
    source = folder({f"d{n % 50}/{n}.md": f"Report number {n}." for n in range(5000)})
    ask(engine, ANN, "add_resource", path=str(source), to=DOCS)
    eventually(lambda: len(provider.prompts) == 3)
    ask(engine, writer, "write", uri=NOTE, content="Herons wade.", wait=True)
    assert "Herons wade." in provider.prompts[3]
    assert found(engine, writer, "heron")[0] == NOTE
    ask(engine, writer, "add_message", session_id="chat", role="user", content="I prefer tea.")
    task_id = ask(engine, writer, "commit_session", session_id="chat", wait=True)["task_id"]
    assert ask(engine, writer, "get_task", task_id=task_id)["result"]["memories_extracted"] == {"preferences": 1}
    assert ask(engine, ANN, "list_tasks")[0]["status"] == "running"


def test_a_free_place_goes_to_the_owner_with_the_fewest_and_then_to_a_small_job():
    class Held(Pool):
        def submit(self, name):
            return running.setdefault(name, Future())

    running, pool = {}, Held(model_named("static"), 2)
    for name in ("a1", "a2", "a3", "a4", "b1", "b2", "c1"):
        pool.in_turn(name[0], name == "c1", (name,))
    for name in ("a1", "c1", "b1", "a2"):
        running[name].set_result(None)
    assert list(running) == ["a1", "a2", "c1", "b1", "b2", "a3"]


@pytest.mark.parametrize("stuck", ["opening", "ticking", "calls", "lengthy calls"])
def test_an_account_that_is_stuck_holds_up_no_other(gate, stuck):
    entered, ticked = threading.Event(), threading.Event()

    def reach(point, account):
        if (point, account) == (stuck, "acme"):
            entered.set()
            gate.wait(120)
        elif (point, account) == ("ticking", "other") and entered.is_set():
            ticked.set()
        return account

    def call(account):
        return reach(stuck if "calls" in stuck else "", account)

    with closing(LocalHost(lambda name: reach("opening", name), lambda role: reach("ticking", role))) as host:
        calls = [host.submit("acme", lengthy(call) if "lengthy" in stuck else call) for _ in range(100)]
        assert entered.wait(60)
        assert host.submit("other", str).result(60) == "other" and ticked.wait(60)
        if stuck == "lengthy calls":
            assert host.submit("acme", str).result(60) == "acme"
        gate.set()
        assert {each.result(60) for each in calls} == {"acme"}


@pytest.fixture
def hasty(monkeypatch):
    for name in ("TICK", "SLOWEST_TICK", "IDLE", "ALARM"):
        monkeypatch.setattr(hosts, f"{name}_SECONDS", 0.05)
    monkeypatch.setattr("viking_ray.assembly.ALARM_SECONDS", 0.05)
    monkeypatch.setattr("viking_ray.work.watching.WATCHING_AFTER", 0)
    monkeypatch.setenv("VIKING_RAY_UPKEEP__INTERVAL_SECONDS", "0.01")  # So that every tick checks on it.


def held(engine):
    return {
        account for host in (engine.hosts.catalog, *engine.hosts.shards, engine.hosts.worker) for account in host.roles
    }


def test_an_idle_account_leaves_memory_and_its_first_query_waits_for_it(hasty, opened):
    engine = opened()
    ask(engine, EVE, "write", uri=NOTE, content="Herons wade.", wait=True)
    account = weakref.ref(engine.hosts.catalog.role(EVE.account))
    assert found(engine, EVE, "heron") == [NOTE]
    eventually(lambda: held(engine) == {"default"} and (gc.collect(), account())[1] is None)
    assert found(engine, EVE, "birds") == [NOTE]


def test_an_account_stays_while_its_model_works(hasty, opened, provider, gate):
    provider.fault = lambda route, body: None if "Herons" not in str(body) or gate.wait(120) else 500
    engine = opened(provider.section("llm"))
    ask(engine, ANN, "write", uri=NOTE, content="Herons wade.")
    eventually(lambda: provider.prompts)
    worker = engine.hosts.worker.role(ANN.account)
    ask(engine, EVE, "write", uri=NOTE, content="Otters swim.", wait=True)
    eventually(lambda: EVE.account not in held(engine))
    assert engine.hosts.worker.roles[ANN.account] is worker


def test_work_that_another_process_left_is_found_unasked(hasty, opened, provider):
    engine, plain = opened(provider.section("llm")), opened()
    for text in ("Herons wade.", "Otters swim."):  # In an account that it has never seen, and in one that it dropped.
        ask(plain, EVE, "write", uri=NOTE, content=text)
        eventually(lambda text=text: any(text in prompt for prompt in provider.prompts))
        eventually(lambda: EVE.account not in held(engine))


def test_a_dropped_account_comes_back_for_its_watch(hasty, opened, folder):
    engine = opened()
    ask(engine, ANN, "add_resource", path=str(folder({"a.md": "Herons."})), to=DOCS, watch_interval=0.05, wait=True)
    eventually(lambda: ANN.account not in held(engine))
    folder({"b.md": "Otters."})
    eventually(lambda: f"{DOCS}/b.md" in found(engine, ANN, "otter"))
