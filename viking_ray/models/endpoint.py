"""The HTTP client of one hosted model: its limit on requests, its retries, and whose fault a failure is.

A 400 does not say whether the input or the set-up is wrong, and its text differs with every provider. So the same
request is sent with a trivial input. If that passes, the input was at fault. If it passes only without some optional
field, that field is left out from then on. If it never passes, the set-up is wrong.
"""

import json
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from email.utils import parsedate_to_datetime
from itertools import combinations
from typing import Any, Generic, NamedTuple, TypeVar

import httpx
import tenacity

from viking_ray.errors import FailedPrecondition, Unavailable
from viking_ray.models.kinds import Refused, report_call
from viking_ray.models.presets import preset_of, resolve
from viking_ray.models.spec import Model
from viking_ray.uris import is_loopback

T = TypeVar("T")
R = TypeVar("R")

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60
_VERDICT_SECONDS = 60  # An endpoint can be mended, or broken, while we run.
_IMAGE_TOKENS = 1000
# What a request can do without, and the field to send instead, if any.
_OPTIONAL = {
    "dimensions": "",
    "encoding_format": "",
    "response_format": "",
    "temperature": "",
    "max_tokens": "max_completion_tokens",
}
_CURES = {
    401: "Check api_key",
    402: "Add credit to the account",
    403: "Check api_key, and that the account may use this model",
}
# MiniMax's base_resp.status_code as an HTTP status: https://platform.minimax.io/docs/api-reference/errorcode
_MINIMAX_STATUSES = {
    **dict.fromkeys((1000, 1013, 1024, 1033), 500),
    **dict.fromkeys((1002, 1039, 1041, 2045, 2056), 429),
    **dict.fromkeys((1004, 2049), 401),
    1001: 408,
    1008: 402,
}


class Request(NamedTuple, Generic[R]):
    body: dict[str, Any]
    read: Callable[[Any], R]  # From the answer's JSON. It may fail in any plain way if that has the wrong shape.


class Endpoint:
    def __init__(self, model: Model) -> None:
        self.model = model = resolve(model)
        self.preset = preset_of(model)
        key = model.api_key.get_secret_value()
        given = {name: value.get_secret_value().strip() for name, value in model.headers.items()}
        self._secrets = {word for value in (key, *given.values()) for word in value.split() if len(word) > 3}
        self._headers = httpx.Headers({"content-type": "application/json"})
        if key:
            self._headers.update({"api-key": key} if model.provider == "azure" else {"authorization": f"Bearer {key}"})
        self._headers.update(given)
        self._slots, self._lock = threading.Semaphore(model.concurrency), threading.Lock()
        self._client: httpx.Client | None = None
        self._without: frozenset[str] = frozenset()
        self._verdicts: dict[str, tuple[float, str]] = {}  # For each trivial request: until when, and its refusal.

    def url(self, route: str) -> str:
        base = self.model.api_base.removesuffix(route)  # People paste the whole address.
        if self.model.provider != "azure":
            return base + route
        root = re.sub(r"/openai(/.*)?$", "", base)
        if self.model.api_version in ("", "v1"):
            return f"{root}/openai/v1{route}"
        return f"{root}/openai/deployments/{self.model.model}{route}?api-version={self.model.api_version}"

    def call(self, url: str, request: Request[R], trivial: Request[Any], deadline: float = math.inf) -> R:
        """`deadline` is by time.monotonic()."""
        while True:
            without = self._without
            try:
                return self._insist(url, request, trivial, without, deadline)
            except Refused as refusal:
                if without == self._without:
                    self._blame(url, trivial, str(refusal), deadline)
                if without == self._without:
                    raise

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """In parallel, and on the caller's meter."""
        if len(items) < 2:
            return [function(item) for item in items]
        context = copy_context()
        with ThreadPoolExecutor(self.model.concurrency) as pool:
            return list(pool.map(lambda item: context.copy().run(function, item), items))

    def _insist(
        self, url: str, request: Request[R], trivial: Request[Any], without: frozenset[str], deadline: float
    ) -> R:
        """Some endpoints answer a bad input with 500, and firewalls with 403. That is no outage to wait out."""
        for first in (True, False):
            try:
                return self._send(url, request, without, deadline)
            except (Unavailable, FailedPrecondition) as error:
                if error.details.get("status") not in (403, 500):
                    raise
                cause = str(error)
            if first:
                self._send(url, trivial, without, deadline)
        raise Refused(f"{cause} It answers other inputs.")

    def _blame(self, url: str, trivial: Request[Any], refusal: str, deadline: float) -> None:
        key = json.dumps(trivial.body)
        until, fault = self._verdicts.get(key, (0, ""))
        if until < time.monotonic() or re.search(self.preset.spent, refusal, re.IGNORECASE):
            fault = self._probe(url, trivial, deadline)
            self._verdicts[key] = time.monotonic() + _VERDICT_SECONDS, fault
        if fault:
            cure = "It does so for a trivial input too: check model, api_key, options and the account's credit."
            raise FailedPrecondition(f"{fault} {cure}") from None

    def _probe(self, url: str, trivial: Request[Any], deadline: float) -> str:
        """Leaves out the fewest fields with which the request passes. Returns the refusal if it never does."""
        without, fault = self._without, ""
        fields = [name for name in _OPTIONAL if name in trivial.body | self.model.options and name not in without]
        for more in (some for count in range(len(fields) + 1) for some in combinations(fields, count)):
            try:
                self._send(url, trivial, without.union(more), deadline)
            except Refused as refusal:
                fault = fault or str(refusal)
            else:
                with self._lock:
                    self._without = self._without.union(more)
                return ""
        return fault

    def _send(self, url: str, request: Request[R], without: frozenset[str], deadline: float) -> R:
        fields = {"model": self.model.model} | request.body | self.model.options | dict.fromkeys(self.model.omit)
        body = {_OPTIONAL[name] if name in without else name: value for name, value in fields.items()}
        content = json.dumps({k: v for k, v in body.items() if k and v is not None}, ensure_ascii=False)
        answer = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=_wait,
            stop=tenacity.stop_after_attempt(self.model.retries + 1)
            | tenacity.stop_before_delay(deadline - time.monotonic()),
            reraise=True,
        )(self._post, url, content.encode(errors="replace"), deadline)
        try:
            result = request.read(answer)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = str(error) if type(error) is ValueError else "not the expected shape"
            raise Refused(self._describe(url, f"gave an unusable answer ({cause}): {answer}")) from None
        with self._lock:
            report_call(*_usage(answer, content, result))
        return result

    def _post(self, url: str, content: bytes, deadline: float) -> Any:
        if not self._slots.acquire(timeout=min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
            raise Unavailable(self._describe(url, "is busy with our other requests", "Raise concurrency"))
        try:
            timeout = max(min(self.model.timeout, deadline - time.monotonic()), 0.001)
            response = self._connect().post(url, content=content, headers=self._headers, timeout=timeout)
        except httpx.HTTPError as error:
            cause = f"did not answer ({type(error).__name__}: {error})"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                raise FailedPrecondition(self._describe(url, cause, "Name its authority in SSL_CERT_FILE")) from None
            raise Unavailable(self._describe(url, cause, "Check that it is up, and api_base")) from None
        finally:
            self._slots.release()

        status = response.status_code
        if response.is_success:
            answer = self._parse_json(url, response)
            error_status = _get_error_status(answer)
            if error_status is None:
                return answer
            status = error_status
        cause = f"answered {response.status_code}: {response.text}"
        if status in (400, 413, 422):
            raise Refused(self._describe(url, cause))
        if status == 429 and re.search(self.preset.spent, cause, re.IGNORECASE):
            raise FailedPrecondition(self._describe(url, cause, _CURES[402]))
        if status in (408, 409, 429) or (status >= 500 and status != 501):
            raise Unavailable(self._describe(url, cause), status=status, retry_after=_retry_after(response))
        raise FailedPrecondition(
            self._describe(url, cause, _CURES.get(status, "Check model and api_base")), status=status
        )

    def _parse_json(self, url: str, response: httpx.Response) -> Any:
        with suppress(ValueError):
            return response.json()
        cause = f"did not answer in JSON: {response.text}"
        if "json" in response.headers.get("content-type", ""):  # Truncated in transit.
            raise Unavailable(self._describe(url, cause))
        raise FailedPrecondition(self._describe(url, cause, "Check api_base"))

    def _connect(self) -> httpx.Client:
        with self._lock:
            if self._client is None:
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=self.model.concurrency)
                # Given a transport, httpx ignores the proxy variables but still reads SSL_CERT_FILE.
                direct = (
                    httpx.HTTPTransport(limits=limits) if is_loopback(httpx.URL(self.model.api_base).host) else None
                )
                self._client = httpx.Client(limits=limits, transport=direct)
            return self._client

    def _describe(self, url: str, cause: str, cure: str = "") -> str:
        """Endpoints echo keys. They are removed before the text is cut, so that no part of one stays."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            cause = cause.replace(secret, "***").replace(secret.replace("/", r"\/"), "***")
        cause = " ".join(cause[:400].split()).rstrip(".:")
        return f"{self.model.name} at {url} {cause}." + (f" {cure}." if cure else "")


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.details.get("retry_after", 0) if isinstance(error, Unavailable) else 0
    return max(asked, tenacity.wait_random_exponential(2 * _FIRST_WAIT, _LONGEST_WAIT, min=_FIRST_WAIT)(state))


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    value, seconds = response.headers.get("retry-after", ""), 0.0
    with suppress(ValueError):
        is_number = re.fullmatch(r"[\d.]+", value)
        seconds = float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_WAIT)


def _get_error_status(answer: Any) -> int | None:
    """The HTTP status for an error that the body of a 200 response reports, or None if it reports none."""
    match answer:
        case {"base_resp": {"status_code": int(code)}} if code:
            return _MINIMAX_STATUSES.get(code, 400)
        case {"error": {"code": int(code)}} if 400 <= code < 600:  # OpenRouter and other gateways.
            return code
    return None


def get_token_count(answer: dict[str, Any], kind: str) -> int:
    """`usage.<kind>_tokens` of a response, or 0 if it is missing."""
    usage = answer.get("usage")
    count = usage.get(f"{kind}_tokens") if isinstance(usage, dict) else None
    return count if isinstance(count, int) else 0


def _usage(answer: dict[str, Any], sent: str, result: object) -> tuple[int, int]:
    """Input and output tokens, estimated where the answer does not count them."""
    read, written, total = (get_token_count(answer, name) for name in ("prompt", "completion", "total"))
    if read or total:  # Some count their reasoning in the total alone.
        return read or total - written, max(written, total - read if read else 0)
    text, images = re.subn(r"[A-Za-z0-9+/=]{1000,}", "", sent)
    return _tokens(text) + images * _IMAGE_TOKENS, _tokens(getattr(result, "text", ""))


def _tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / 4)
