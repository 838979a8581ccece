"""`viking-ray ingest` and `reindex`, from the checks that need no Ray to the end of the job."""

from viking_ray.actors import cluster
from viking_ray.jobs import report
from viking_ray.jobs.coordinator import Coordinator, Terms
from viking_ray.jobs.ingest import ingest
from viking_ray.jobs.job import Job

from viking_ray import requests
from viking_ray.assembly import Settings, open_store
from viking_ray.catalog.derived import use_model
from viking_ray.config import Config
from viking_ray.errors import FailedPrecondition, InvalidArgument
from viking_ray.identity import Identity
from viking_ray.ingest.destinations import place
from viking_ray.store import tree


def run_ingest(
    config: Config,
    who: Identity,
    sources: list[requests.Add],
    parent: str,
    report_to: str,
    dry_run: bool,
    retry: bool,
) -> report.Tally:
    account, config, model = open_store(config, who.account, rehearsal=dry_run)
    account.objects.check_writable()
    entries = place(account.state.root, who, sources, parent)
    del account  # The coordinator holds the tree; this process need not.
    entries, kept = report.to_retry(report_to, entries) if retry else (entries, None)
    if not entries:
        return report.Tally({}, 0, {}, [])
    if not dry_run:
        report.check_writable(report_to)
    with cluster.connect():
        cluster.yield_to_a_server()
        return ingest(Settings(config, model), who, entries, None if dry_run else report_to, dry_run, kept)


def run_reindex(config: Config, who: Identity, uri: str, summaries: bool, force: bool) -> report.Tally:
    """A new embedder's vectors are stored beside the old ones, which serve until one commit switches to them."""
    if summaries and not (config.llm or config.vision):
        raise InvalidArgument("There is no LLM to write summaries with. Add an [llm] section to the configuration.")
    config = config if summaries else config.model_copy(update={"llm": None})
    account, config, model = open_store(config, who.account, reindexing=True)
    account.objects.check_writable()
    root, old = who.resolve(uri), account.state.model
    if old is None:
        raise FailedPrecondition(f"The account {who.account} has nothing in {config.data}. Check --data and --account.")
    if root and old.fingerprint != model.fingerprint:
        raise InvalidArgument("A store has one embedder, so a new one is for all of it. Leave the URI out.")
    files = tree.totals(tree.require(account.state.root, root))[0]
    del account
    terms = Terms(Settings(config, model), who.account, [root], hold=summaries)
    with cluster.connect(), report.Report([]) as rows, Job(terms) as job:
        cluster.yield_to_a_server()
        job.call(Coordinator.redo, force, summaries)
        job.await_models()
        unembedded = sum(each.left for each in job.call(Coordinator.status, []) if each.activity == "embedding")
        undone, usage = job.call(Coordinator.end)
        if switched := not unembedded and (not undone or len(undone) < files):
            job.commit(use_model, model, True)
        tally = rows.finish(undone, None, [])
    return tally._replace(
        files={"done": max(files - len(undone), 0), **tally.files}, stored=files * switched, usage=usage
    )
