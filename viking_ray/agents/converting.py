"""One document as Markdown, behind the guards of an import. It runs in the worker, and stores nothing."""

from viking_ray import requests, uris
from viking_ray.catalog import access, reading
from viking_ray.catalog.entries import locate
from viking_ray.config import Config
from viking_ray.errors import InvalidArgument
from viking_ray.formats.convert import Unreadable, Unsupported, convert
from viking_ray.identity import Identity
from viking_ray.ingest import admission, confidential, prepare
from viking_ray.store.account import Account
from viking_ray.store.blobs import NO_TEXT
from viking_ray.store.tree import File


class Convert(requests.Request):
    path: str = ""
    temp_file_id: str = ""


def markdown(account: Account, config: Config, who: Identity, request: Convert) -> str:
    access.admit(state := account.look(), who)
    if request.path.startswith(uris.SCHEME):
        _, file = locate(state, who, request.path)
        if isinstance(file, File) and file.text not in (NO_TEXT, file.content):  # Its import converted it.
            return account.read(state, file.text).decode()
        name, data = reading.download(account, who, requests.At(uri=request.path))
    else:
        name, data = _only_file(account, config, who, requests.Add.parse(request.model_dump()))
    try:
        text = convert(name, data, prepare.parsing_limits(config)).text
    except (Unsupported, Unreadable) as error:
        raise InvalidArgument(f"{name} {error}.") from None
    if reason := confidential.reason_by_content(text.encode()):
        raise InvalidArgument(f"{name} was not converted: {reason}.")
    if not text:
        raise InvalidArgument(f"{name} has no text. Pictures are read only in an import, by a vision model.")
    return text


def _only_file(account: Account, config: Config, who: Identity, request: requests.Add) -> tuple[str, bytes]:
    with admission.opened(config, account.objects, who, admission.checked(config, who, request)) as source:
        if len(source.items) != 1:
            cause = "; ".join(left.reason for left in (source.failed + source.skipped)[:3] if not source.items)
            raise InvalidArgument(f"{source.name} was not converted: {cause or 'it is not one file. Name one'}.")
        if isinstance(content := prepare.read(source.items, {}, False)[0], prepare.Outcome):
            raise InvalidArgument(f"{content.path} was not converted: {content.reason}.")
    assert isinstance(content.data, bytes)
    return content.path, content.data
