"""`search` and `recall`: planned queries, answered as a list of hits or as context that fills a budget."""

import asyncio
import time
from collections.abc import Callable, Hashable

from viking_ray import tokens, uris
from viking_ray.errors import InvalidArgument, VikingError
from viking_ray.identity import Identity
from viking_ray.index.conditions import NEVER, All, Under
from viking_ray.operations.base import Json
from viking_ray.operations.finding import Finding
from viking_ray.retrieval import deduplication, filling, filters, planning, requests, rerank
from viking_ray.retrieval.answer import GROUPS, RELATED, hits_of, tokens_of
from viking_ray.retrieval.planning import Planned
from viking_ray.retrieval.query import Targets, plan
from viking_ray.work.worker import Worker

_CONTEXT_ONLY = (requests.Filling.model_fields.keys() - requests.Planned.model_fields.keys()) | {"max_tokens"}
_WORKER_GRACE_SECONDS = 1


class Searching(Finding):
    async def search(self, who: Identity, request: requests.Search, encoded: bool = False) -> Json:
        """Plan queries with the session's help. Answer as find does, or with context that fills a token budget."""
        if request.search_type == "keywords":
            raise InvalidArgument("Keywords are part of every search. Leave search_type out, or use grep.")
        if request.mode == "context":
            return await self._context(who, request, request.max_tokens, tokens.count)
        named = _CONTEXT_ONLY & request.model_fields_set
        if given := named and request.model_dump(include=named, exclude_defaults=True):
            raise InvalidArgument(f"{', '.join(given)} would have no effect on a list. Add mode context.")
        began = time.perf_counter()
        queries, described = await self._plan(who, request)
        if len(queries) > 1:
            found = await self._merged(who, queries)
        else:
            found = await self._find(who, queries[0], encoded, counted=True)
        found = self._keep(who, request, found, began)  # Not the planned queries, which quote the conversation.
        counted = found.pop("tokens", 0) or tokens_of(hits_of(found))  # Its place must not tell who counted.
        return found | {"query_plan": described, "tokens": counted}

    async def recall(self, who: Identity, request: requests.Recall) -> Json:
        """As search in context mode, with a budget of characters."""
        fields = request.model_dump(exclude_unset=True) | {"score_threshold": request.min_score, "mode": "context"}
        search = requests.Search.parse(fields | {"max_tokens": request.max_chars // 4})
        found = await self._context(who, search, request.max_chars, len)
        del found["query_plan"], found["stats"]["max_tokens"]
        return found

    async def _merged(self, who: Identity, queries: list[requests.Search]) -> Json:
        found, *others = await asyncio.gather(*(self._find(who, q, kept=q is queries[0]) for q in queries))
        for other in others:
            for group in GROUPS.values():
                # Only what says the same as the caller's own query may pass for a duplicate.
                hits = found[group] + [hit | {"score": min(hit["score"], RELATED)} for hit in other[group]]
                found[group] = list({hit["uri"]: hit for hit in sorted(hits, key=lambda hit: hit["score"])}.values())
            rerank.keep_best(found, queries[0].most, 0)
        return found

    async def _context(self, who: Identity, request: requests.Search, room: int, measure: Callable[[str], int]) -> Json:
        if request.image_url or not request.query.strip():
            raise InvalidArgument("Context is chosen for a text. Give a query, and no image_url.")
        if request.dedup_turns and not request.session_id:
            raise InvalidArgument("dedup_turns counts the turns of a session. Give session_id too.")
        began, excluded = time.perf_counter(), list(map(who.resolve, request.exclude_uris))
        # An excluded memory is still gathered, so that its turn does not come in its place.
        unwanted = [Under(path) for path in excluded if uris.context_type(path) != "memory"]
        unwanted += [Under(who.peers)] * (request.peer_scope == "actor" and not who.peer)
        threshold = request.score_threshold if "score_threshold" in request.model_fields_set else None

        async def gather(each: requests.Search) -> Json:
            query = plan(who, each.model_copy(update={"level": [2]}), self._finder.ranking)
            query.targets = Targets(NEVER, All((query.targets.files, filters.none_of(unwanted))), NEVER)
            query.budget, query.threshold = (
                max(request.max_tokens, 1),
                filling.FAINT if threshold is None else threshold,
            )
            query.with_content = "full" in str(request.detail)
            found = await self._finder.find(self._searcher(who.account), query, b"")  # It also checks the caller.
            return {"excerpts": []} if planning.is_idle(query.text) else found

        queries, described = await self._plan(who, request)
        answers = await asyncio.gather(*map(gather, queries))
        session, turns = (who.sessions, request.session_id), request.dedup_turns
        given: set[Hashable] = set()
        if turns:
            given = await self.hosts.catalog.call(who.account, deduplication.get_recent_keys, session, turns)

        found, keys = await asyncio.to_thread(
            filling.assemble, request, answers, excluded, given, threshold, room, measure
        )
        ignored = ("level", "read_content", "include_provenance", "why", "rewrite")
        found["stats"] |= {
            "ignored": [name for name in ignored if getattr(request, name)],
            "warnings": sorted({each for answer in (described, *answers) for each in answer.get("warnings", ())}),
        }
        if turns:
            await self.hosts.catalog.call(who.account, deduplication.record_keys, session, turns, keys)
        self.history.note(who, request, found, None, began)
        return found | {"query_plan": described}

    async def _plan(self, who: Identity, request: requests.Search) -> tuple[list[requests.Search], Json]:
        """The searches to run, the caller's own first, and the plan as it is shown."""
        text, types = request.query.strip(), request.context_type or planning.TYPES
        expanding = request.query_expansion == "auto" and text and not request.image_url
        more, method, warnings = list[Planned](), "rules" if expanding else "off", []
        if expanding and (request.session_id or self._finder.has_llm):
            lines = await self._read(who, planning.heard, request.session_id, text)
            more = planning.by_rules(text, lines[:-1])
            try:
                if self._finder.has_llm:
                    call = (Worker.ask, "planning", planning.SECONDS, planning.by_llm, lines)
                    # The worker applies the LLM's timeout, but at idle priority it may not get the CPU to do so.
                    async with asyncio.timeout(planning.SECONDS + _WORKER_GRACE_SECONDS):
                        more, method = await self.hosts.worker.call(who.account, *call), "llm"
            except TimeoutError:
                warnings.append(f"Planned by rules: The worker did not answer within {planning.SECONDS:g} s.")
            except VikingError as error:
                warnings.append(f"Planned by rules: {error}")
        searches, shown = [], []
        for each in (Planned(text, planning.TYPES, "as asked"), *(each for each in more if each.query != text)):
            if kinds := [kind for kind in each.types if kind in types]:
                # Transcripts are resources, and hold what no memory does.
                update = {
                    "query": each.query,
                    "context_type": kinds * bool(request.context_type or "memory" not in kinds),
                }
                searches.append(request.model_copy(update=update))
                fields = {"query": each.query, "intent": each.intent, "priority": min(len(searches), 2)}
                shown += [fields | {"context_type": kind} for kind in kinds]
        reasoning = "It was expanded." if len(searches) > 1 else "The query is searched as it stands."
        return searches, {"reasoning": reasoning, "method": method, "queries": shown, "warnings": warnings}
