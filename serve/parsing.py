"""Building an operation's request from the path, query string and body of an HTTP request. No part is dropped."""

from typing import Any, TypeVar

from starlette.datastructures import QueryParams
from starlette.requests import Request as HttpRequest

from viking_ray.errors import InvalidArgument
from viking_ray.request_fields import MAX_NAME_CHARS, FieldCheck
from viking_ray.requests import Request

R = TypeVar("R", bound=Request)
_LIST_FIELDS = ("tags", "extra_fields")  # Given in a query string as repeated keys.


def parse_request(request_type: type[R], http_request: HttpRequest, body: bytes, check: FieldCheck) -> R:
    query_fields = _parse_query(http_request.query_params) if http_request.scope["query_string"] else {}
    return request_type.parse(body or b"{}", http_request.path_params, query_fields, check)


def _parse_query(query: QueryParams) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in query.multi_items():
        if name in _LIST_FIELDS:
            fields.setdefault(name, []).append(value)
        elif fields.setdefault(name, value) != value:
            raise InvalidArgument(f"{name[:MAX_NAME_CHARS]!r} has several values in the URL. Give it once.")
    return fields
