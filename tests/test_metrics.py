"""Metrics and logs, from two gateways with keys, as a real Prometheus and an operator see them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from conftest import Server, eventually, free_port, has_crash
from gateway import ROOT_KEY, Gateway
from prometheus_client.parser import text_string_to_metric_families
from provider import Provider
from test_server import titled

from viking_ray import SyncOpenViking, logs, metrics
from viking_ray.config import load_config
from viking_ray.errors import Unavailable
from viking_ray.exposition import Page
from viking_ray.retrieval.finding import Finder
from viking_ray.store.objects import Objects

CHECKOUT = Path(__file__).parent.parent
CONFIGS = CHECKOUT / "configs/monitoring"
PANELS = json.loads((CONFIGS / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
FIND, MARKER = "/api/v1/search/find", "zebrafinch"
REQUESTS = "openviking_http_requests_total"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def promtool(*args, **options):
    done = subprocess.run([program("promtool"), *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def total(page, name, **labels):
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


class Cluster:
    def __init__(self, server, provider, client, key):
        self.server, self.provider, self.client, self._key = server, provider, client, key
        self.sent = 0  # Finds. The log and the page both lag, so neither can tell when the other is whole.

    def send(self, method, path, **options):
        """On a connection of its own, so that requests reach both gateways."""
        return httpx.request(method, self.server.url + path, trust_env=False, timeout=120, **options)

    def find(self, count=1, **fields):
        for _ in range(count):
            body = {"query": f"{MARKER} tides", **fields}
            self.send("POST", FIND, json=body, headers={"X-API-Key": self._key}).raise_for_status()
            self.sent += 1

    def page(self):
        return self.send("GET", "/metrics").raise_for_status().text

    def total(self, name, **labels):
        return total(self.page(), name, **labels)

    def lines(self, **fields):
        lines = [json.loads(line) for line in self.server.output.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if fields.items() <= line.items()]

    def finds(self):
        return self.lines(route=FIND, status=200)

    def settled(self):
        """The page, once it and the access log hold every find."""
        eventually(lambda: self.total(REQUESTS, route=FIND, status="200") == len(self.finds()) == self.sent)
        return self.page()


def answering(route, body):
    return [2.5] * len(body["documents"]) if route == "rerank" else None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    with closing(Provider()) as provider:
        provider.fault = answering
        (config := folder / "a.toml").write_text(
            f'root_key = "{ROOT_KEY}"\n[log]\naccess = true\n' + provider.section("llm") + provider.section("rerank")
        )
        with Server(folder, "--config", config, "--replicas", "2") as server:
            with SyncOpenViking(url=server.url, api_key=ROOT_KEY) as root:
                key = root.admin_create_account(MARKER, MARKER).user_key
            with SyncOpenViking(url=server.url, api_key=key) as client:
                client.write(f"viking://resources/{MARKER}/a.md", "The moon makes the tides.", wait=True)
                yield Cluster(server, provider, client, key)


def test_prometheus_counts_what_was_sent_and_answers_the_whole_dashboard(cluster, tmp_path):
    target, address = cluster.server.url.removeprefix("http://"), f"127.0.0.1:{free_port()}"
    stopped = f"127.0.0.1:{free_port()}"
    config = (CONFIGS / "prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace('["127.0.0.1:1933"]', json.dumps([target, stopped]))
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(CONFIGS / "alerts.yml", tmp_path)

    def ask(query, instance=target):
        query = query.replace("$instance", instance).replace("$__rate_interval", "10m")
        with suppress(httpx.ConnectError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False, timeout=60)
            if reply.status_code != 503:  # It is starting.
                values = [each["value"][1] for each in reply.raise_for_status().json()["data"]["result"]]
                return [float(value) for value in values if value != "NaN"]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([program("prometheus"), *options], cwd=tmp_path) as prometheus:
        try:
            counted = f'{REQUESTS}{{route="{FIND}",status="200"}}'
            cluster.find()
            eventually(lambda: ask(counted) == [cluster.sent])
            eventually(lambda: cluster.find(10) or len({line["pid"] for line in cluster.finds()}) >= 2)
            eventually(lambda: ask(counted) == [cluster.sent])
            for query in QUERIES:
                eventually(lambda query=query: ask(query))
            (ready,) = next(panel["targets"] for panel in PANELS if panel["title"] == "Ready")
            eventually(lambda: (ask(ready["expr"]), ask(ready["expr"], stopped)) == ([1], [0]))
        finally:
            prometheus.terminate()


def test_promtool_accepts_the_page(cluster):
    cluster.find()
    promtool("check", "metrics", input=cluster.settled())


def test_each_part_is_counted(cluster):
    cluster.find(2)
    cluster.find(filter={"op": "must", "field": "uri", "conds": ["viking://resources/absent"]})

    def agrees():
        page, routes = cluster.page(), [route for route, _ in cluster.provider.calls]
        prompts, finds = routes.count("completions"), cluster.sent
        return (
            total(page, "openviking_vlm_calls_total", status="ok") == prompts > 0
            and total(page, "viking_ray_model_tokens_total", model="vlm", direction="output") == 10 * prompts
            and total(page, "viking_ray_rerank_calls_total", status="ok") == routes.count("rerank") == finds - 1
            and total(page, "openviking_retrieval_requests_total") == finds
            and total(page, "viking_ray_retrieval_stage_duration_seconds_count", stage="shards") == finds
            and total(page, "viking_ray_retrieval_empty_total") == total(page, "viking_ray_shard_passages") == 1
            and total(page, "viking_ray_storage_request_duration_seconds_count", kind="put")
            and total(page, "viking_ray_model_tokens_total", model="embedding")
        )

    eventually(agrees)


def test_a_model_that_is_down_shows_as_pending_work_and_one_that_refuses_as_a_failure(cluster, folder):
    cluster.provider.fault = lambda route, body: 503
    cluster.client.add_resource(folder({"b.md": "Herons wade."}), to="viking://resources/birds")
    eventually(lambda: cluster.total("openviking_vlm_calls_total", status="error"))
    eventually(lambda: cluster.total("openviking_queue_pending", queue="summarising"))
    eventually(lambda: not cluster.total("openviking_component_health", component="models"))
    eventually(lambda: cluster.total("openviking_service_readiness") == 1)
    cluster.provider.fault = lambda route, body: 400 if "Herons" in str(body) else None
    eventually(lambda: cluster.total("openviking_task_failed") and cluster.total("viking_ray_queue_failed"))
    eventually(lambda: not cluster.total("openviking_queue_pending"))
    cluster.provider.fault = answering


def test_no_label_and_no_line_holds_what_a_caller_sent(cluster):
    cluster.find()
    assert cluster.send("GET", f"/api/v1/sessions/{MARKER}", headers={"X-API-Key": MARKER}).status_code == 401
    assert cluster.send("PROPFIND", f"/{MARKER}?q={MARKER}").status_code == 404
    odd = cluster.send("GET", "/health", headers={"X-Request-ID": f'{MARKER} "'}).headers.get_list("x-request-id")[0]
    assert cluster.send("GET", "/health", headers={"X-Request-ID": "mine"}).headers["x-request-id"] == "mine"
    eventually(lambda: cluster.lines(request_id="mine") and cluster.lines(request_id=odd) and cluster.lines(status=404))
    eventually(lambda: cluster.total(REQUESTS, route="/api/v1/sessions/{session_id}", status="401"))
    eventually(lambda: cluster.total(REQUESTS, route="unknown", method="other"))
    assert not re.search(f"{MARKER}|{ROOT_KEY}", cluster.settled() + cluster.server.output)


def test_totals_outlive_a_gateway_and_never_step_back(cluster):
    seen = []
    for _ in range(20):
        cluster.find()
        seen.append(cluster.total(REQUESTS))
    assert seen == sorted(seen)
    finds = total(cluster.settled(), REQUESTS, route=FIND, status="200")
    victim = next(each for each in titled(cluster.server, "Gateway") if each.pid == cluster.finds()[-1]["pid"])
    victim.kill()

    def replaced():
        with suppress(httpx.HTTPError):
            assert cluster.total(REQUESTS, route=FIND, status="200") == finds
            return len({line["pid"] for line in cluster.lines(route="/metrics")}) >= 3

    eventually(replaced, 400)


def test_an_internal_error_quotes_its_request_and_logs_no_text(tmp_path, monkeypatch, caplog):
    async def broken(self, searcher, query, image):
        raise KeyError(query.text)

    with Gateway(tmp_path, log={"slow_seconds": 1e-9}, metrics=False) as gateway:
        (ada,) = gateway.account("acme", "ada")
        monkeypatch.setattr(Finder, "find", broken)
        pasted = f'File "/home/{MARKER}/app.py", line 3, in main'
        reply = gateway.http.post("search/find", json={"query": pasted}, headers={"X-API-Key": ada.key})
        assert "Set metrics = true" in gateway.http.get(gateway.url + "/metrics").text
    slow, failed, _ = (json.loads(logs.Json().format(each)) for each in caplog.records if "recording" in each.name)
    assert failed["request_id"] == reply.headers["x-request-id"] and failed["request_id"] in reply.text
    assert (slow["message"], failed["status"], failed["exception"]) == ("A request was slow", 500, "KeyError")
    assert failed["stack"][-1].endswith(" broken") and MARKER not in str(failed)


def test_trouble_in_the_background_logs_no_text():
    script = f"""
import logging, threading
from viking_ray import errors, logs
logs.write_json()
logging.getLogger("viking_ray.work").warning("Waiting: %s", errors.NotFound("No viking://~/a {MARKER}.md here."))
threading.Thread(target=int, args=["{MARKER}"]).start()
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    waiting, died = map(json.loads, output.splitlines())
    assert (waiting["message"], died["exception"]) == ("Waiting: No [a URI, and the rest]", "ValueError")
    assert MARKER not in output and has_crash(output)


def test_storage_counts_each_attempt_and_one_failure(tmp_path, monkeypatch):
    def away(*args, **options):
        time.sleep(0.01)
        raise OSError("away")

    monkeypatch.setattr("viking_ray.store.disk.create", away)
    monkeypatch.setattr(metrics, "recording", True)
    with pytest.raises(Unavailable):
        Objects(str(tmp_path)).create("a", b"")
    page = Page(metrics.take().items()).text().decode()
    assert total(page, "viking_ray_storage_request_duration_seconds_count", kind="put") >= 4
    assert total(page, "viking_ray_storage_request_duration_seconds_sum", kind="put") >= 0.04
    assert total(page, "viking_ray_storage_errors_total", kind="put") == 1


def test_a_histogram_accumulates_and_replicas_are_not_added_up(monkeypatch):
    monkeypatch.setattr(metrics, "recording", True)
    for seconds in (0.001, 0.002, 1000):
        metrics.STAGE_SECONDS.observe(seconds, "own")
    gauges = [metric.at(value, "0") for metric in (metrics.PASSAGES, metrics.MEMORY) for value in (3, 4)]
    page, name = Page([*metrics.take().items(), *gauges]).text().decode(), metrics.STAGE_SECONDS.name
    assert [total(page, f"{name}_bucket", stage="own", le=le) for le in ("0.001", "120.0", "+Inf")] == [1, 2, 3]
    assert (total(page, metrics.PASSAGES.name), total(page, metrics.MEMORY.name)) == (4, 7)


def test_an_ov_conf_turns_metrics_off(tmp_path):
    (tmp_path / "ov.conf").write_text('{"server": {"observability": {"metrics": {"enabled": false}}}}')
    assert load_config().metrics and not load_config(str(tmp_path / "ov.conf")).metrics


def test_the_manual_the_rules_and_the_dashboard_name_real_metrics():
    def named(*files):
        text = "".join(file.read_text() for file in files)
        return {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"\b(?:openviking|viking_ray)_\w+", text)}

    assert named(*CONFIGS.iterdir()) == named(CHECKOUT / "docs/monitoring.md") == {m.name for m in metrics.METRICS}


def test_the_rules_are_valid_and_fire_only_when_they_should(tmp_path):
    promtool("check", "config", CONFIGS / "prometheus.yml")  # And so its rules.
    promtool("check", "rules", CONFIGS / "alerts.yml")
    series = {
        f'{REQUESTS}{{instance="failing",status="503"}}': "0+10x40",
        f'{REQUESTS}{{instance="failing",status="200"}}': "0+90x40",
        f'{REQUESTS}{{instance="sound",status="503"}}': "0+1x40",
        f'{REQUESTS}{{instance="sound",status="404"}}': "0+99x40",
        'openviking_queue_pending{instance="stuck"}': "7+0x40",
        'openviking_queue_pending{instance="moving"}': "90-1x40",
        'openviking_queue_pending{instance="idle"}': "0+0x40",
    }
    firing = [("VikingRayRequestsFail", "failing"), ("VikingRayWorkIsStuck", "stuck")]
    samples = [{"labels": f'{{alertname="{name}",instance="{at}"}}', "value": 1} for name, at in firing]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": 'sum by (alertname, instance) (ALERTS{alertstate="firing"})', "eval_time": "35m"}
            | {"exp_samples": samples}
        ],
    }
    (tmp_path / "a.yml").write_text(yaml.dump({"rule_files": [os.fspath(CONFIGS / "alerts.yml")], "tests": [case]}))
    promtool("test", "rules", tmp_path / "a.yml")
