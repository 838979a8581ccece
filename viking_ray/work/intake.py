"""Taking a source in. The long part, reading and parsing, runs in the worker; the catalog gets one short change."""

from collections.abc import Callable
from typing import Any, TypeVar

from viking_ray import requests, uris
from viking_ray.agents import converting
from viking_ray.catalog import access, importing
from viking_ray.config import Config
from viking_ray.hosts import Host, lengthy
from viking_ray.identity import Identity
from viking_ray.ingest import admission
from viking_ray.ingest.prepare import Listing, batches, prepare, read
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.blobs import Staged
from viking_ray.store.failures import starting_again
from viking_ray.store.records import PutWatch

R = TypeVar("R")


class Intake:
    """The part of a worker that a resource, a skill or a pack needs."""

    def __init__(self, account: Account, catalog: Host[Account], config: Config, wake: Callable[[], None]) -> None:
        self.account, self.config, self._catalog, self._wake = account, config, catalog, wake

    def store(self, key: str, who: Identity, staged: Staged, plan: Callable[..., R], *args: Any) -> R:
        """Commit `plan(draft, who, *args)`, which attaches `staged`, and start on its model work."""
        with access.leaving_nothing(self.account, staged):
            result = self._catalog.run(who.account, access.commit, key, who, self.config.quota, plan, *args)
        self._wake()
        return result


@lengthy
@starting_again
def add(
    intake: Intake, key: str, who: Identity, request: requests.Add, watch: PutWatch | None = None
) -> dict[str, Any]:
    """`watch` is the watch that repeats this import, if any."""
    account, config = intake.account, intake.config
    account.objects.check_writable()
    access.admit(account.look(), who)
    request = admission.checked(config, who, request)
    with admission.opened(config, account.objects, who, request) as source:
        state = account.look()
        root = importing.root_for(state.root, who, request, source.name)  # Refuse before the long part.
        listing = Listing.of(source, importing.get_commit(state.root, root))
        stored = importing.imported_files(tree.get(state.root, root), listing.places)
        remote = uris.is_url(request.path)
        contents = (content for batch in batches(source.items) for content in read(batch, stored, remote))
        prepared = prepare(contents, root, account.stager(), config, request.keep_generated)
    return intake.store(key, who, prepared.staged, importing.add, request, listing, prepared, watch)


@lengthy
@starting_again
def convert(intake: Intake, who: Identity, request: converting.Convert) -> str:
    return converting.markdown(intake.account, intake.config, who, request)
