"""Conversations go through sessions and commits, and each question asks for context. And what a long session costs."""

import asyncio
import gzip
import html
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import product
from timeit import timeit
from typing import Any

from viking_ray.benchmarks import sets, stores
from viking_ray.benchmarks.run import OURS, Run

from viking_ray import SyncOpenViking
from viking_ray.assembly import embedded
from viking_ray.config import Config
from viking_ray.errors import Unavailable
from viking_ray.identity import Identity
from viking_ray.models.choosing import choose
from viking_ray.models.kinds import Chat, Prompt
from viking_ray.models.loading import load_chat
from viking_ray.retrieval.requests import Search
from viking_ray.sessions import transcript
from viking_ray.sessions.requests import AddMessages, Commit
from viking_ray.work.prompts import without_reasoning

Json = dict[str, Any]
TOKENS, LENGTHS, CALLS = 1600, (100, 10_000), 20
ANSWER = "Answer the question in a few words, from the memories before it."
JUDGE = "Say whether the given answer to the question agrees with the right one. Reply with one word: yes or no."


def measure(run: Run) -> None:
    for name, folder in sets.folders(run.folder).items():
        if (file := folder / "conversations.json.gz").exists():
            conversations = json.loads(gzip.decompress(file.read_bytes()))
            questions = list(map(json.loads, (folder / "queries.jsonl").read_bytes().splitlines()))[: run.queries]
            asked = [each for each in conversations if any(each["id"] == question["scope"] for question in questions)]
            scores = _ask(run, remembered(run, name, asked, run.config({})), questions)
            for field in ("", "scope", "category"):
                cases = defaultdict[str, dict[int, Json]](dict)
                for position, score in scores.items():
                    cases[f"{name}, {questions[position].get(field, '')}".removesuffix(", ")][position] = score
                for case in sorted(cases.keys() - {name} if field else cases):
                    run.record("memory", case, OURS, cases[case])
    _long_sessions(run)


def evidence(turns: list[str], rendered: str) -> float:
    """The share of them that are whole in it, whatever the white space."""
    text = " ".join(html.unescape(rendered).split())
    return sum(" ".join(html.unescape(turn).split()) in text for turn in turns) / len(turns)


def remembered(run: Run, name: str, conversations: list[Json], config: Config) -> Config:
    """The configuration, with a store in which each conversation is one user's, and each of its sessions committed."""
    spec, model = choose(config, None)

    async def feed(data: str) -> None:
        with embedded(config.model_copy(update={"data": data})) as engine:
            for conversation in conversations:
                who = Identity(user=conversation["id"])
                for session in conversation["sessions"]:
                    named, messages = {"session_id": f"session-{session['session']}"}, map(_message, session["turns"])
                    await engine.batch_add_messages(who, AddMessages.parse(named | {"messages": list(messages)}))
                    await engine.commit_session(who, Commit.parse(named | {"wait": True}))

    writer = config.llm and config.model_dump(mode="json", include={"llm", "prompts"})
    recipe = [conversations, model.fingerprint, writer, transcript.PARSER]
    store = stores.kept(run, f"{name}-sessions", recipe, lambda data: asyncio.run(feed(data)))
    return config.model_copy(update={"data": str(store), "embedding": spec})


def _message(turn: Json) -> Json:
    said = datetime.strptime(turn["date"], "%I:%M %p on %d %B, %Y")
    text = turn["text"] + (f" [image: {turn['caption']}]" if turn.get("caption") else "")
    return {"role": "user", "peer_id": turn["speaker"], "created_at": said, "content": text}


def _ask(run: Run, config: Config, questions: list[Json]) -> dict[int, Json]:
    models = [load_chat(spec) for spec in run.examiners()]
    scores = {}
    with embedded(config.model_copy(update={"read_only": not config.llm})) as engine, asyncio.Runner() as loop:
        for position, question in ((at, each) for at, each in enumerate(questions) if each.get("evidence")):
            request, started = Search(query=question["query"], mode="context", max_tokens=TOKENS), time.perf_counter()
            found = loop.run(engine.search(Identity(user=question["scope"]), request))
            if warnings := found["stats"]["warnings"]:  # The figure would not be that of the configuration.
                raise Unavailable(warnings[0])
            scores[position] = {
                "ms": 1000 * (time.perf_counter() - started),
                "evidence": evidence(question["evidence"], found["rendered"]),
                "turns": len(question["evidence"]),
                "tokens": found["stats"]["used_tokens"],
            }
            if models:
                given = _said(models[0], ANSWER, f"{found['rendered']}\n\nQuestion: {question['query']}")
                case = f"Question: {question['query']}\nRight answer: {question['answer']}\nGiven answer: {given}"
                scores[position]["model-judged"] = _said(models[1], JUDGE, case).lower().lstrip("*").startswith("yes")
    return scores


def _said(chat: Chat, task: str, text: str) -> str:
    if isinstance(answer := chat.complete([Prompt(task, text, 1000)])[0], Exception):
        raise Unavailable(f"A model refused a question: {answer}")
    return without_reasoning(answer)


def _long_sessions(run: Run) -> None:
    """Each has a store of its own, and they take turns. Both fill the budget."""
    message = {"role": "user", "content": "The tide table for the harbour is revised each spring, so check it again."}
    with (
        run.scratch("sessions") as scratch,
        SyncOpenViking(scratch / "short", embedder="static") as short,
        SyncOpenViking(scratch / "long", embedder="static") as long,
    ):
        clients = dict(zip(LENGTHS, (short, long), strict=True))
        for length, client in clients.items():
            for _ in range(length // 100):
                client.batch_add_messages("talk", [message] * 100)
        calls: dict[str, Callable[[SyncOpenViking], object]] = {
            "append": lambda client: client.add_message("talk", **message),
            "context": lambda client: client.get_session_context("talk", token_budget=TOKENS),
        }
        for round_, (case, call) in product(range(run.rounds), calls.items()):
            seconds = defaultdict(list)
            for _, (length, client) in product(range(CALLS), clients.items()):
                seconds[length].append(timeit(partial(call, client), number=1))
            for length, own in seconds.items():
                run.record("memory", case, f"{length:,} messages", {round_: {"p50_ms": 1000 * statistics.median(own)}})
