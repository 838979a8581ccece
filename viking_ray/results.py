"""The two kinds of answer that are more than plain JSON."""

from collections.abc import Iterable
from typing import Any


class Page(list[Any]):
    """Part of a listing. While `has_more` is true, ask again with a larger `offset`."""

    def __init__(self, entries: Iterable[Any] = (), has_more: bool = False) -> None:
        super().__init__(entries)
        self.has_more = has_more


class Result(dict[str, Any]):
    """A dict whose keys are attributes too: `found.resources[0].uri` or `found["resources"][0]["uri"]`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return Result({key: with_attributes(item) for key, item in value.items()})
    if isinstance(value, list):
        value[:] = map(with_attributes, value)
    return value
