"""What a location is, told from its spelling alone, and which parts of it are secret."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote

from viking_ray import uris
from viking_ray.errors import VikingError
from viking_ray.ingest.archives import archive_suffix

# Where `owner/name` is a repository. GitLab's groups nest, and `/-/` starts the pages about a repository.
_OWNER = r"(?!(?:orgs|topics|features|settings|marketplace|sponsors|users|explore|help)/)[\w.-]+"
FORGES = [
    rf"(?P<url>https?://(?:www\.)?(?:github\.com|gitee\.com|codeberg\.org|bitbucket\.org)/{_OWNER}/[\w.-]+)"
    r"(?:/(?:tree|src/branch|src/tag|src/commit|src)/(?P<tree>.+))?",
    rf"(?P<url>https?://gitlab\.com/{_OWNER}(?:/\w[\w.-]*)+)(?:/-/tree/(?P<tree>.+))?",
]
_GIT = r"(?P<url>.+\.git)(?:@(?P<tree>.+))?|(?P<azure>https://dev\.azure\.com/.+/_git/[^/]+)"
# The second form is a password pasted with a / ? or # in it. A port, or the :: of a chain, is not one.
_USERINFO = re.compile(r"(?<=://)([^/?#]*|[^/?#:\[]+:(?!\d+[/?#]|:)[^@]*(?:@[^/@]*)*)@")
_SCP = re.compile(r"[\w.-]+@(?:[\w.-]+|\[[\da-fA-F:]+\]):")
_CHAINED = re.compile(r"^[\w+]+::.*://|^[^?#]*::[a-zA-Z][\w+]*://")
_SECRET_NAME = re.compile(r"(?:^|[&;])[^=&]*(?:token|sig|key|secret|auth|pass|pwd|cred|session|code|jwt|ticket)", re.I)
_SECRET_VALUE = re.compile(r"(?=[\w%+/-]*[\dA-Z])[\w%+/-]{16}", re.ASCII)


class Repository(NamedTuple):
    url: str  # Without credentials.
    tree: str = ""  # A ref, perhaps followed by a folder. Only the server knows where one ends.


def is_local(location: str) -> bool:
    return not (uris.is_url(location) or _SCP.match(location.removeprefix("git+")) or _CHAINED.match(location))


def scheme_of(location: str) -> str:
    """Without `git+`. A local path and a chain of fsspec URLs have none."""
    location = location.removeprefix("git+")
    if is_local(location) or _CHAINED.match(location):
        return ""
    return "ssh" if _SCP.match(location) else location.partition("://")[0].lower()


def is_network_url(location: str) -> bool:
    """Whether it is read by HTTP or git alone, and so cannot name a file of this machine."""
    return scheme_of(location) in ("http", "https", "ssh")


def repository_of(location: str) -> Repository | None:
    if not is_network_url(location):
        return None
    url = re.split("[?#]", origin_of(location).removeprefix("git+"))[0].rstrip("/")
    for forge in FORGES:
        if match := re.fullmatch(forge, url, re.I):  # Without .git, some answer with a redirect.
            return Repository(match["url"].removesuffix(".git") + ".git", unquote(match["tree"] or ""))
    if match := re.fullmatch(_GIT, url, re.I):
        return Repository(match["url"] or url, match["tree"] or "")
    return Repository(url) if location.startswith("git+") or scheme_of(location) == "ssh" else None


def name_of(location: str) -> str:
    origin = origin_of(location)
    if repository := repository_of(location):
        return unquote(re.split("[/:]", repository.url.removesuffix(".git").rstrip("/"))[-1])
    if is_local(origin):
        name = os.path.basename(origin)
        if os.path.isdir(origin):
            return name.removesuffix(".git") or name
        return name[: len(name) - len(archive_suffix(name) or os.path.splitext(name)[1])]
    path = origin.rpartition("://")[2]
    if is_network_url(origin):
        path = unquote(origin.partition("://")[2].partition("?")[0])
    _, slash, name = path.rstrip("/").rpartition("/")
    if not slash or path.endswith("/"):
        return name if slash else name.partition(":")[0]
    return (
        name.removesuffix(archive_suffix(name)) if archive_suffix(name) else re.sub(r"(?<=.)\.[a-zA-Z]\w*$", "", name)
    )


def origin_of(location: str) -> str:
    """The location as it may be stored and shown."""
    if is_local(path := re.sub(r"^(?:git\+)?(?:file|local)://|^git\+(?=[/.~])", "", location)):
        return os.path.abspath(os.path.expanduser(path))
    for secret in _secrets(location):
        location = location.replace(secret, "", 1)
    return location.partition("#")[0] if is_network_url(location) else location


def has_credentials(location: str) -> bool:
    return bool(_secrets(location))


def login_of(location: str) -> tuple[str, str] | None:
    if not (match := _USERINFO.match(location, location.find("://") + 3)):
        return None
    user, _, password = match[1].partition(":")
    return unquote(user), unquote(password)


def without_login(location: str) -> str:
    return _USERINFO.sub("", location, count=1) if login_of(location) else location


def scrubbed(text: str, location: str) -> str:
    """For what a library or a server says about a location."""
    for secret in _secrets(location):
        word = secret.strip("?@").split(":", 1)[-1] or secret.strip(":@")
        for form in filter(None, (secret, word, unquote(word))):
            text = text.replace(form, "***")
    return text


@contextmanager
def discreet(location: str) -> Iterator[None]:
    """Errors leave without the location's credentials, and without their causes, which `from None` only hides."""
    try:
        yield
    except VikingError as error:
        error.args = (scrubbed(str(error), location),)
        error.__cause__ = error.__context__ = None
        raise


def _secrets(location: str) -> list[str]:
    if is_local(location):
        return []
    secrets = []
    for match in _USERINFO.finditer(location):
        # Over HTTP a lone user name is often a token. Elsewhere it is part of the address, like git@.
        if ":" in match[1] or location[: match.start()].lower().endswith(("http://", "https://")):
            secrets.append(match[0])
    for secret in secrets:
        location = location.replace(secret, "", 1)
    query = location.partition("?")[2].partition("#")[0]
    if _SECRET_NAME.search(query) or _SECRET_VALUE.search(query):  # A plain one, like ?page=2, tells pages apart.
        secrets.append("?" + query)
    return secrets
