"""What `search` and `recall` take."""

from typing import Literal

from pydantic import Field

from viking_ray.requests import Find, Hits, Request, Tags

Category = Literal["events", "entities", "preferences", "experiences", "memories", "sessions", "resources", "skills"]
Detail = Literal["auto", "full", "passages", "overview", "abstract"]


class Planned(Request):
    session_id: str = Field(default="", description="Its last turns help to plan the queries. It need not exist.")
    query_expansion: Literal["auto", "off"] = "auto"


class Filling(Planned):
    detail: Detail | dict[Category, Detail] = Field(default="auto", description="The most that is given of a hit.")
    quotas: dict[Category, Hits] | None = Field(default=None, description="The most entries of each category.")
    least_scores: dict[Category, float] = Field(
        default_factory=dict, description="A higher threshold for some categories."
    )
    purpose: Literal["chat", "coding"] | None = Field(default=None, description="Ready quotas.")
    exclude_uris: list[str] = Field(default_factory=list, max_length=200)
    prefer_tags: Tags = Field(
        default_factory=list, description="Of two that are about as relevant, the one with more wins."
    )
    dedup_turns: int = Field(default=0, ge=0, le=100, description="Leave out what the session's last answers held.")
    peer_scope: Literal["all", "actor"] = "all"
    rewrite: bool | Literal["auto"] = Field(default=False, description="Not done: the digest is always empty.")


class Search(Find, Filling):
    mode: Literal["list", "context"] = "list"
    search_type: Literal["semantic", "keywords"] = "semantic"
    max_tokens: int = Field(default=1600, ge=0, le=1_000_000)


class Recall(Filling):
    query: str
    max_chars: int = Field(default=6500, ge=0, le=4_000_000)
    min_score: float = 0.1


class Kept(Request):
    search_id: str
