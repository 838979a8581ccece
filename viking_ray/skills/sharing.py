"""cp and mv change no file, so they may not bring a secret among the shared skills.

The worker searches the files first, since that would hold up the catalog. The commit searches only those that changed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from viking_ray import limits, requests, uris
from viking_ray.catalog import access
from viking_ray.errors import InvalidArgument
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.skills.places import SHARED
from viking_ray.skills.scanning import exposure
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.failures import starting_again
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.work.intake import Intake

Reasons = dict[tuple[bytes, ...], str]  # By a file's blobs. Empty for one that may go.


def shares(who: Identity, request: requests.Move) -> bool:
    source, target = who.resolve(request.from_uri), who.resolve(request.to_uri)
    return uris.within(target, SHARED) and not uris.within(source, SHARED)


@lengthy
@starting_again
def search(intake: Intake, who: Identity, request: requests.Move) -> Reasons:
    access.admit(state := intake.account.look(), who)
    _refusal(state, partial(intake.account.read, state), who, request, reasons := Reasons())
    return reasons


def transfer(draft: Draft, who: Identity, plan: Callable[..., Any], request: requests.Move, reasons: Reasons) -> Any:
    if refusal := _refusal(draft.state, draft.read, who, request, reasons):
        raise InvalidArgument(refusal)
    return plan(draft, who, request)


def _refusal(
    state: State, read: Callable[[bytes], bytes], who: Identity, request: requests.Move, reasons: Reasons
) -> str:
    source, target = who.resolve(request.from_uri), who.resolve(request.to_uri)
    if not (node := tree.get(who.view(state.root), source)):
        return ""
    if tree.size_of(node) > limits.SKILL_BYTES:
        return f"{uris.show(source)} is over the limit of {limits.SKILL_BYTES // limits.MIB} MiB for skills. Take less."
    for place, file in tree.walk(node, ()):
        if isinstance(file, File):
            if file.blobs not in reasons:
                content = read(file.content)
                text = content if file.text == file.content else read(file.text)
                reasons[file.blobs] = exposure(target + place, content, text.decode())
            if reasons[file.blobs]:
                return f"{uris.show(source + place)} {reasons[file.blobs]}."
    return ""
