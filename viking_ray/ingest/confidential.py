"""Private keys and credential files, which no import takes: whoever searches the store would be given them."""

from typing import IO

import re2

from viking_ray import limits
from viking_ray.credential_files import classify_file_name
from viking_ray.ingest.archives import archive_suffix

# What parts a key's lines, also where it is quoted in code, JSON, YAML, a comment or a page.
_BREAK = r"(?:\W|\\[nr]|b[\"']|<br ?/?>|&#\w+;)+"
_B64 = r"(?:[A-Za-z0-9+]|\\?/)"
# A first line with only dots behind it is how manuals show a key.
_KEY = re2.compile(
    rf"(?:BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)? ?---{_BREAK}(?:[\w-]+: [^\r\n\\]*{_BREAK})*"
    rf"({_B64}{{120}}|{_B64}{{40,}}=*(?:{_BREAK}{_B64}{{20}}|(?:[^\w.…]|\\[nr])+-END ))"
    rf"|(?:Private-Lines: \d+{_BREAK}|AGE-SECRET-KEY-1|(?:key-data|\.key)\W+LS0tLS1CRUdJTi)({_B64}{{40,}}))".encode()
)
_FILLER = 16  # With fewer different characters it is a placeholder, such as a row of X.
# Credential files whose names are generic, such as .kube/config. Each pattern matches from the start of the file, so
# that a manual which quotes such a file is still imported.
_YAML_HEADER = r"\A(?:\s|#[^\n]*\n|---)*"
_CREDENTIAL_FORMATS = {
    "is a kubeconfig with credentials": (
        rf"{_YAML_HEADER}(?:apiVersion: v1|kind: Config|clusters:)[^`]*\nusers:"
        r"[^`]*\n[ \t]+(?:token|password|client-key-data): +[\"']?[\w+/]"
    ),
    "holds registry credentials": (
        r'\A\s*\{[^`]*"auths"\s*:\s*\{[^`]*"(?:auth|password|identitytoken)"\s*:\s*"[\w+/=.-]{8}'
    ),
    "holds cloud credentials": (
        rf"{_YAML_HEADER}\[[\w .@-]+\]\s*\n[^`]*(?m:^)aws_secret_access_key *= *[A-Za-z0-9+/]{{40}}"
        r'|\A\s*\{[^{}]*"(?:refresh_token|clientSecret)"\s*:\s*"[\w/~.-]{20}'
    ),
}
_CREDENTIAL_PATTERNS = {reason: re2.compile(pattern.encode()) for reason, pattern in _CREDENTIAL_FORMATS.items()}
_CREDENTIAL_FILE_BYTES = 256 * 1024  # Only this much of a file is matched against those patterns.


def reason_by_name(name: str) -> str:
    """Return why a file with this name is not imported, or "" if it is."""
    return classify_file_name(name)


def reason_by_content(content: bytes) -> str:
    """A key is ASCII. So without zero bytes it is the same in every encoding."""
    content = content.replace(b"\0", b"")
    if any(len(set(key[1] or key[2])) >= _FILLER for key in _KEY.finditer(content)):
        return "holds a private key"
    head = content[:_CREDENTIAL_FILE_BYTES].lstrip(b"\xef\xbb\xbf\xff\xfe")  # Without a byte order mark.
    head = head.replace(b"\r", b"\n")
    return next((reason for reason, pattern in _CREDENTIAL_PATTERNS.items() if pattern.match(head)), "")


def reason_not_to_send(name: str, file: IO[bytes]) -> str:
    """For a client's lone file. An archive goes whole, and the server picks from it."""
    content = b"" if archive_suffix(name) else file.read(limits.FILE_BYTES)
    file.seek(0)
    return reason_by_name(name) or reason_by_content(content)
