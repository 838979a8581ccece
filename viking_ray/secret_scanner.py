"""Finds and masks secrets in the text of files, before it reaches a summary, a search result or a model.

Kingfisher's maintained rules find the tokens of some 400 services, offline. The rules in this module add what those
omit: tokens of the most common services whatever their entropy, this product's own keys, and literal values assigned
to a name such as `password`. Unlike the rules for conversations in `masking`, they do not match prose or expressions.

Stored text is never changed. `blank_secrets` returns a copy of the same length and with the same lines, in which the
offsets of passages are valid, and `decode_blanked` turns any slice of that copy into text to show.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

import re2
from cachetools import LRUCache

MASK = "[secret]"
CONTEXT_BYTES = 16 * 1024  # More than the longest secret, a private key.
Span = tuple[int, int]  # Start and end offsets in bytes.

_BLANK = b"\x1a"  # ASCII "substitute".
_BLANK_TABLE = bytes(byte if byte in b"\r\n" else _BLANK[0] for byte in range(256))
_BLANK_RUN = re.compile(_BLANK + b"+")
_PUNCTUATION_TABLE = bytes(ord(" ") if byte in b"<>()[]{},|*&!?\\" or byte > 127 else byte for byte in range(256))
# Kingfisher's time is quadratic on some inputs, so it scans overlapping windows of bounded size.
_WINDOW_BYTES = 64 * 1024
_WINDOW_OVERLAP_BYTES = 8 * 1024
# Rules for identifiers that accompany a secret, and two rules that match ordinary code: _URL_PASSWORD and _PRIVATE_KEY
# replace those.
_IGNORED_RULE = re.compile(
    r"[-.](?:id|url|domain|name|host|username|address|repository|pub(?:lic)?(?:-api)?-key)(?:\.\d+)?$"
    r"|\.(?:generic-credential-uri|private-key)$"
)
# A match that follows this is a coincidence inside base64 data, or the checksum of a file named like a service.
_ENCODED_DATA_START = re.compile(
    rb"(?:[A-Za-z0-9+/]{31}[+/]|(?i:sha-?\d{1,3}|md5|h1|hash|checksum|digest|integrity)[\"' :=-]{1,5})\Z"
)
# Loading Kingfisher takes 0.4 s, which a text with no long word that mixes letters and digits does not need.
_MIXED_WORD = rb"(?:[0-9][A-Za-z]|[A-Za-z][0-9])[\w+/-]{12}|[\w+/-]{12}(?:[0-9][A-Za-z]|[A-Za-z][0-9])"

_TOKEN_PREFIX = (
    rb"gh[pousr]_|github_pat_|glpat-|hf_|npm_|xox[abeprs]-|xapp-|AKIA|ASIA|AIza|GOCSPX-|ya29\.|sk-|[sr]k_(?:live|test)_"
    rb"|whsec_|SG\.|shp(?:at|ca|pa|ss)_|do[opr]_v1_|pypi-AgE|hv[sb]\.|eyJ|gh[pousr]\\_|tskey-|sntry[su]_"
)
_TOKEN_PREFILTER = rb"(?:" + _TOKEN_PREFIX + rb")[\w-]{8}"
_TOKEN = re.compile(
    rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # Not inside a word, unless that is an escape sequence.
    rb"(?P<secret>gh[pousr]\\?_[A-Za-z0-9]{20,}|github_pat_\w{40,}|(?:glpat|GOCSPX)-[\w-]{20,}"
    rb"|(?:hf|npm)_[A-Za-z0-9]{30,}|(?:xox[abeprs]|xapp)-\d[\w-]{9,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}"
    rb"|(?:ya29\.|hv[sb]\.|pypi-AgE)(?=[\w-]{0,200}\d)[\w-]{24,}|SG\.[\w-]{22}\.[\w-]{40,}"
    rb"|sk-(?=[\w-]{0,200}(?:\d|[A-Za-z]{32}))(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{20,}"
    rb"|tskey-(?=[\w-]{0,40}[A-Za-z0-9]{16})[\w-]{20,}|sntry[su]_[\w+/=]{40,}"
    rb"|(?:[sr]k_(?:live|test)|whsec|shp(?:at|ca|pa|ss)|do[opr]_v1)_[A-Za-z0-9]{16,}"
    rb"|eyJ[\w-]{8,500}+\.[\w-]{8,8000}+\.[\w-]{8,})"
)
# Credentials in URLs: Slack and Discord webhooks, a signed URL's signature, and a token as the user name.
_URL_TOKEN_PREFILTER = (
    rb"(?:hooks\.slack\.com/\w{1,20}/(?:\w{1,20}/){2,3}|discord(?:app)?\.com/api/webhooks/\d{1,30}/"
    rb"|[?&;](?:sig|X-(?:Amz|Goog)-Signature)=)[\w%+/=-]{20}|://[0-9a-f]{32,64}@"
)
_URL_TOKEN = re.compile(rb"(?:://|[?&;][\w-]+=|[\w.]+/(?:\w+/)+)(?P<secret>[\w%+/=-]{20,})")
_TELEGRAM_TOKEN_PREFILTER = rb"\d{8,10}:AA[\w-]{33}"
_TELEGRAM_TOKEN = re.compile(rb"(?P<secret>" + _TELEGRAM_TOKEN_PREFILTER + rb")(?![\w-])")
# An AWS secret key has no prefix, so it is recognized by the key id before it.
_AWS_PAIR_PREFILTER = rb"A[KS]IA[A-Z0-9]{16}[\s\"',;:|]{1,8}[A-Za-z0-9+/]{40}"
_AWS_PAIR = re.compile(rb"\w{20}[\s\"',;:|]+(?P<secret>[A-Za-z0-9+/]{40})(?![A-Za-z0-9+/])")
# The last part of this product's API keys, whose first parts _OWN_KEY finds. A Java class name is no key.
_OWN_KEY_END = rb"[\w-]{2}\.[\w-]{43}(?:[^\w-]|$)"
_OWN_KEY = re.compile(
    rb"(?<![\w-])(?![a-z]+\.[a-z]+\.(?:[A-Z][a-z]{2,}|\d)+(?![\w-]))"
    rb"[\w-]{2,86}\.[\w-]{2,171}\.(?=[\w-]{0,42}\d)(?=[\w-]{0,42}[A-Z])[\w-]{43}\Z"
)
_KEY_LINE_BREAK = rb"(?:[^A-Za-z0-9+/\\.-]|\\[nr]|\+(?=\s)){0,80}+"  # Also inside a quoted string or a comment.
_PRIVATE_KEY_PREFILTER = rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY"
_PRIVATE_KEY = re.compile(
    rb"(?P<secret>-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    rb"(?:%(break)s[A-Za-z-]{1,20}: [^\r\n\\]{0,100}+){0,5}"
    rb"%(break)s[A-Za-z0-9+/]{16}(?:%(break)s[A-Za-z0-9+/=]++)*+(?:%(break)s-----END [A-Z0-9 ]{1,50}-----)?)"
    % {b"break": _KEY_LINE_BREAK}
)
_PUTTY_KEY_PREFILTER = rb"Private-Lines: \d"
_PUTTY_KEY = re.compile(rb"Private-Lines: \d{1,4}\s(?P<secret>(?:\s?[A-Za-z0-9+/=]++(?=\s))++)")
_JWK_MEMBER_PREFILTER = rb'"(?:[dpqk]|d[pq]|qi)": ?"[\w-]{20}'  # The private members of a JSON Web Key.
_JWK_MEMBER = re.compile(rb'"\w+": ?"(?P<secret>[\w-]+)')
_URL_PASSWORD_PREFILTER = rb"://[^\s/:@]*:[^\s/]"
# The lookaheads exclude a port followed by a query, and an image's tag followed by its digest.
_URL_PASSWORD = re.compile(
    rb"://[^\s/:@]{0,100}+:(?!\d{2,5}\?\w{1,40}=)(?P<secret>[^\s/\"'`]{1,200})@(?!sha256:)[\w\[$]"
)
_SECRET_NAME = (
    rb"(?i:pass(?:word|wd|phrase)|_pass|_pwd|secret|token|(?:api|access|secret|private|account)[_-]?key"
    rb"""|secret_key_base|key-data|["_]auth)["']?"""
)
_ASSIGNMENT_START = _SECRET_NAME + rb"[ \t]{0,20}(?::=|=>|[:=])[ \t]{0,20}"
_ASSIGNMENT_PREFILTER = _ASSIGNMENT_START + rb"\S{8}"
_ASSIGNMENT = re.compile(
    _ASSIGNMENT_START + rb"""(?P<quote>["'`])?(?P<secret>(?(quote)[^\s"'`]{8,200}+|[^\s"'`,;&\\]{8,200}+))"""
)
# Other ways to label a value: an HTTP scheme, an XML element, a name and value pair in YAML, a call's arguments, an
# annotated assignment, or a space as in `--token VALUE`. These are common in prose, so the value must look random.
_LABEL = (
    rb"(?:(?:[Bb]earer|Basic) |"
    + _SECRET_NAME
    + rb"""(?:>|\s{1,40}value: ["']?|, ?["']|: ?[\w\[\] |]{1,30} = ["']| ["']?))"""
)
_LABELLED_VALUE_PREFILTER = _LABEL + rb"[\w.~+/=-]{20}"
_LABELLED_VALUE = re.compile(_LABEL + rb"(?P<secret>[\w.~+/=-]{20,200}+)")
_CLASSIFIED_BYTES = 200  # The patterns above match at most this much of a value, and _VALUE_REST the remainder.
_VALUE_REST = re.compile(rb"""[^\s"'`,;&\\]*""")
_PLACEHOLDER = re.compile(
    rb"\$[A-Z_][A-Z0-9_]*$|\$[a-z_]+$|\$[{(]|[{<]|%[sd(]|%\w+%|\[secret\]|[*.xX_-]+$"
    rb"|(?i:(?:your|my|db)?[_-]?(?:pass(?:word|wd)?|pwd|secret|token)$)"
)
# An unquoted value that is code: an identifier, a type's name, a call, a subscript or an attribute.
_EXPRESSION = re.compile(
    rb"[-&*!(\[]*[A-Za-z_][A-Za-z_.:>-]*\d{0,3}[)\]}:.]*$|[\w.]*(?:Key|Token|Secret|Password)[A-Za-z]*\W*$"
    rb"|[\w.:]+[(\[<]|[a-z_]\w*(?:\.|->)[a-z_]+\b|(?:[a-z]+\d*_){2}"
)
_LETTER = re.compile(rb"[A-Za-z]")
_DIGIT = re.compile(rb"\d")
_RANDOM_RUN = re.compile(rb"(?=[A-Za-z0-9]{0,11}(?:\d[A-Za-z]|[A-Z]\d))[A-Za-z0-9]{12}")
_SYMBOL_RUN = re.compile(rb"(?:[!#@^&*][a-z0-9_()=+$%-]{0,20}?){3}\d")  # As in Django's SECRET_KEY.
_CAMEL_CASE_NAME = re.compile(rb"(?:(?:[A-Z]{1,5}|[._/-])?+(?:[a-z]{2,}+|[a-z](?=\d{3}))\d{0,5}+)++\.?")
_SHORTENED_TOKEN = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{16,}+(?=…)", re.ASCII)
_ANY_PREFILTER = b"|".join(
    [
        _MIXED_WORD,
        _OWN_KEY_END,
        _TOKEN_PREFILTER,
        _PRIVATE_KEY_PREFILTER,
        _PUTTY_KEY_PREFILTER,
        _JWK_MEMBER_PREFILTER,
        _URL_PASSWORD_PREFILTER,
        _ASSIGNMENT_PREFILTER,
        _LABELLED_VALUE_PREFILTER,
        _URL_TOKEN_PREFILTER,
        _TELEGRAM_TOKEN_PREFILTER,
    ]
)

_scanner_lock = threading.Lock()
_span_cache_lock = threading.Lock()
_span_cache: LRUCache[bytes, list[Span]] = LRUCache(200_000, getsizeof=lambda spans: len(spans) + 1)


def blank_secrets(text: bytes, text_key: bytes | None = None) -> bytes:
    """Return `text` with each byte of a secret, except line breaks, replaced. Returns `text` itself if it has none.

    With `text_key`, the key under which `text` is stored, the result of the scan is cached.
    """
    spans = find_secret_spans(text) if text_key is None else _get_cached_spans(text, text_key)
    if not spans:
        return text
    blanked = bytearray(text)
    for start, end in spans:
        blanked[start:end] = text[start:end].translate(_BLANK_TABLE)
    return bytes(blanked)


def blank_range(text: bytes, start: int, end: int) -> bytes:
    """`blank_secrets(text)[start:end]`, for which only CONTEXT_BYTES on each side of the range are scanned."""
    offset = max(start - CONTEXT_BYTES, 0)
    return blank_secrets(text[offset : end + CONTEXT_BYTES])[start - offset : end - offset]


def render_blanked(blanked: bytes) -> bytes:
    """Replace each blanked secret, in any slice of the result of `blank_secrets`, with MASK."""
    return _BLANK_RUN.sub(MASK.encode(), blanked) if _BLANK in blanked else blanked


def decode_blanked(blanked: bytes) -> str:
    return render_blanked(blanked).decode()


def mask_secrets(text: str) -> str:
    """Return `text` with MASK for each secret. Lines keep their numbers."""
    encoded = text.encode(errors="surrogatepass")
    blanked = blank_secrets(encoded)
    return text if blanked is encoded else render_blanked(blanked).decode(errors="surrogatepass")


@lru_cache(20_000)
def mask_summary(text: str) -> str:
    """`mask_secrets` with a cache, for a stored summary, which may have been shortened inside a token."""
    return _SHORTENED_TOKEN.sub(MASK, mask_secrets(text))


def find_secret_spans(text: bytes) -> list[Span]:
    """Return the spans of all secrets in UTF-8 `text`, sorted and disjoint."""
    if not _compile_prefilter(_ANY_PREFILTER).search(text):
        return []
    return _merge_spans(text, [*_find_token_spans(text, use_kingfisher=True), *_find_value_spans(text)])


def find_token_spans(text: bytes, use_kingfisher: bool) -> list[Span]:
    """Return the spans of tokens and private keys only, sorted and disjoint."""
    return _merge_spans(text, _find_token_spans(text, use_kingfisher))


def _find_token_spans(text: bytes, use_kingfisher: bool) -> Iterator[Span]:
    yield from _find_spans(text, _TOKEN_PREFILTER, _TOKEN)
    yield from _find_spans(text, _URL_TOKEN_PREFILTER, _URL_TOKEN)
    yield from _find_spans(text, _TELEGRAM_TOKEN_PREFILTER, _TELEGRAM_TOKEN)
    yield from _find_spans(text, _AWS_PAIR_PREFILTER, _AWS_PAIR)
    yield from _find_spans(text, _PRIVATE_KEY_PREFILTER, _PRIVATE_KEY)
    yield from _find_spans(text, _PUTTY_KEY_PREFILTER, _PUTTY_KEY)
    if b'"kty"' in text:
        yield from _find_spans(text, _JWK_MEMBER_PREFILTER, _JWK_MEMBER)
    yield from _find_own_key_spans(text)
    if use_kingfisher and _compile_prefilter(_MIXED_WORD).search(text):
        yield from _find_kingfisher_spans(text)


def _find_value_spans(text: bytes) -> Iterator[Span]:
    yield from _find_spans(text, _URL_PASSWORD_PREFILTER, _URL_PASSWORD, _is_literal)
    yield from _find_spans(text, _ASSIGNMENT_PREFILTER, _ASSIGNMENT, _is_secret_value)
    yield from _find_spans(text, _LABELLED_VALUE_PREFILTER, _LABELLED_VALUE, _is_random_value)


def _find_spans(
    text: bytes,
    prefilter: bytes,
    pattern: re.Pattern[bytes],
    is_secret: Callable[[re.Match[bytes]], bool] = lambda match: True,
) -> Iterator[Span]:
    """Try `pattern` wherever the RE2 expression `prefilter` matches, which is far faster than searching with it."""
    search = _compile_prefilter(prefilter).search
    position = 0
    while candidate := search(text, position):
        position = candidate.start() + 1
        match = pattern.match(text, candidate.start())
        if match and is_secret(match):
            start, position = match.span("secret")
            if position - start == _CLASSIFIED_BYTES and (rest := _VALUE_REST.match(text, position)):
                position = rest.end()
            yield start, position


@cache
def _compile_prefilter(expression: bytes) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(expression, options)


def _is_literal(match: re.Match[bytes]) -> bool:
    return not _PLACEHOLDER.match(match["secret"])


def _is_secret_value(match: re.Match[bytes]) -> bool:
    """True for a literal with letters and digits. Unless it is named as a password, it must also look random."""
    value = match["secret"]
    if not (_is_literal(match) and _LETTER.search(value) and _DIGIT.search(value)):
        return False
    if not match["quote"]:
        is_resource_name = match.string.endswith(b":secret:", 0, match.start("secret"))  # An AWS ARN.
        if is_resource_name or _EXPRESSION.match(value):
            return False
    if match[0].lower().startswith((b"pass", b"_pass", b"_pwd")):
        return True
    return len(value) >= 16 and b"://" not in value and bool(_RANDOM_RUN.search(value) or _SYMBOL_RUN.search(value))


def _is_random_value(match: re.Match[bytes]) -> bool:
    value = match["secret"]
    return _is_literal(match) and bool(_RANDOM_RUN.search(value)) and not _CAMEL_CASE_NAME.fullmatch(value)


def _find_own_key_spans(text: bytes) -> Iterator[Span]:
    for candidate in _compile_prefilter(_OWN_KEY_END).finditer(text):
        end = candidate.start() + 46
        if match := _OWN_KEY.search(text, max(end - 302, 0), end):
            yield match.span()


def _find_kingfisher_spans(text: bytes) -> Iterator[Span]:
    with _scanner_lock:
        scanner = _load_scanner()
    for offset in range(0, max(len(text) - _WINDOW_OVERLAP_BYTES, 1), _WINDOW_BYTES):
        # With zero bytes, Kingfisher may decode the window as UTF-16 and report other offsets.
        window = text[offset : offset + _WINDOW_BYTES + _WINDOW_OVERLAP_BYTES].replace(b"\0", b" ")
        for finding in scanner.scan(window) + scanner.scan(_replace_punctuation(window)):
            location = finding.location
            start, end = offset + location["start_offset"], offset + location["end_offset"]
            if finding.rule_id.endswith("curl-auth-user"):  # It matches 'user:password', with the quotes.
                start, end = max(text.find(b":", start, end) + 1, start), start + len(text[start:end].rstrip(b"\"'"))
            is_encoded_data = _ENCODED_DATA_START.search(text, max(start - 32, 0), start)
            if start < end and not is_encoded_data and not _IGNORED_RULE.search(finding.rule_id):
                yield start, end


def _replace_punctuation(window: bytes) -> bytes:
    """Many rules require a space or a quote after a token, and would miss one in markup, a URL or a sentence."""
    return (window.translate(_PUNCTUATION_TABLE) + b" ").replace(b". ", b"  ").replace(b".\n", b" \n")


@cache
def _load_scanner() -> Any:
    """The scanner makes no network call: Kingfisher validates tokens only through its Validator, which is not used."""
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)


def _merge_spans(text: bytes, spans: Iterable[Span]) -> list[Span]:
    """Sort and merge `spans`, and widen each to whole UTF-8 characters."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        while start > 0 and text[start] & 0xC0 == 0x80:
            start -= 1
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _get_cached_spans(text: bytes, text_key: bytes) -> list[Span]:
    with _span_cache_lock:
        spans = _span_cache.get(text_key)
    if spans is None:
        spans = find_secret_spans(text)
        if len(spans) < _span_cache.maxsize:
            with _span_cache_lock:
                _span_cache[text_key] = spans
    return spans
