"""Chromium drives each view of the console against a real server, among hostile names and contents."""

import re
import shutil
import time
import tomllib
from urllib.parse import urlencode

import httpx
import pytest
from conftest import eventually
from gateway import ROOT_KEY, Gateway
from playwright.sync_api import expect, sync_playwright

from viking_ray import SyncOpenViking
from viking_ray.errors import NotFound
from viking_ray.hosts import commit
from viking_ray.store.account import Draft
from viking_ray.store.records import PutHold

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = f"\"'></textarea><script>alert(2)</script>{MARKUP} [a](javascript:alert(3))"
SEA = "viking://resources/sea"
DEN = f"{SEA}/{MARKUP}"
NAMES = ["javascript:alert(4)", "a&uri=b#c?d=%2F+e.md", "\"' onfocus='alert(5).md", "__proto__", "{a,b}[c]*.md"]
FILES = {
    f"{SEA}/tides/moon.md": "# Tides\n\nThe moon makes the tides.\n",
    f"{SEA}/tides/sun.md": "The sun adds a little to spring tides, when it is in line.",
    f"{SEA}/fish/cod.md": "Cod live in cold water.",
    f"{SEA}/long.txt": "".join(f"row {number}\n" for number in range(1, 1201)),
    **{f"{SEA}/many/{number:03}.md": f"Buoy {number}." for number in range(200)},
    **{f"{DEN}/{name}": f"Kraken {SCRIPT} \u202egnp.exe" for name in NAMES},
}


class Console:
    """A tab that notes whatever should never happen in it."""

    def __init__(self, page):
        self.page, self.url, self.faults, self.requests, self.refusals = page, "", [], [], set()
        page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", self._logged)  # Violations of the policy are logged.
        page.on("request", lambda request: self.requests.append(request))

    def _logged(self, message):
        refused = re.match(r"Failed to load resource: .* status of (\d+)", message.text)
        if message.type == "error" and not (refused and int(refused[1]) in self.refusals):
            self.faults.append(message.text)

    def open(self, view, **fields):
        self.page.goto(f"{self.url}/#/{view}?{urlencode(fields)}")

    def enter(self, url, key, view="search", **fields):
        self.url = url
        self.open(view, **fields)
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")
        expect(self.page.locator("#caller")).not_to_have_text("Enter a key")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def click(self, name, role="link"):
        self.page.get_by_role(role, name=name, exact=True).click()

    def tab_to(self, target):
        expect(target).to_be_visible()
        for _ in range(100):
            self.page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return expect(target).to_have_css("outline-style", "solid")
        pytest.fail("Tab never got there")

    def check(self):
        assert self.faults == []
        assert [each.url for each in self.requests if not each.url.startswith(self.url + "/")] == []
        assert self.page.locator("main :is(img, script, a[href]:not([href^='#/']))").count() == 0
        assert "\u202e" not in self.page.locator("body").inner_text()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET, timeout=300_000)


@pytest.fixture
def console(browser):
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        yield (tab := Console(context.new_page()))
        tab.check()


@pytest.fixture(scope="module")
def gateway(gateway):
    gateway.ada, gateway.bob = gateway.account("acme", "ada", "bob")
    gateway.ada.batch_write(SEA, [{"uri": uri, "content": text} for uri, text in FILES.items()])
    return gateway


@pytest.fixture
def ada(gateway, console):
    console.enter(gateway.url, gateway.ada.key)
    return gateway.ada


def test_a_search_by_keyboard_draws_the_trajectory_that_the_api_gives(console, ada):
    page, query = console.page, "what makes the tides?"
    expect(page.get_by_label("Query")).to_be_focused()
    page.keyboard.type(query)
    console.tab_to(page.get_by_label("Hits", exact=True))
    page.keyboard.type("2\n")
    found = ada.find(query, limit=2, include_provenance=True)
    hits = console.card("Hits").get_by_role("listitem")
    expect(hits.get_by_role("link")).to_have_text([hit.uri.removeprefix("viking://") for hit in found.resources])
    expect(hits.first).to_contain_text("The moon makes the tides.")

    events, tree = found.provenance[0].thinking_trace.events, console.card("Trajectory")
    opened = [event for event in events if event.step == "open"]
    expect(tree.locator(".node.opened")).to_have_count(len({event.uri for event in opened}))
    assert opened[0].uri == f"{SEA}/tides"
    expect(tree.locator(".node", has_text="opened 1st")).to_have_text(re.compile(r"^tides/start.*1\.00$"))
    passed = set(events[-1].passed_over) - {event.uri for event in opened}
    assert passed
    expect(tree.get_by_text("passed over")).to_have_count(len(passed))
    expect(tree).to_contain_text(re.compile(r"embed [\d.]+ m?s.*position .*drill "))

    console.tab_to(hits.first.get_by_role("link"))
    page.keyboard.press("Enter")
    expect(console.card("moon.md").locator(".marked").last).to_have_text("The moon makes the tides.")
    page.go_back()
    expect(page.get_by_label("Query")).to_have_value(query)
    page.reload()
    expect(hits).to_have_count(2)
    assert [each.url for each in console.requests if ada.key in each.url] == [] and ada.key not in page.url


def test_why_not_gives_the_apis_answer(console, ada):
    card, cod = console.card("Why not this file?"), f"{SEA}/fish/cod.md"
    for headline, why, scope in [
        ("Out of scope", cod, f"{SEA}/tides"),
        ("No such file", f"{DEN}/{MARKUP}", SEA),
        ("Returned", f"{SEA}/tides/moon.md", SEA),
    ]:
        console.open("search", q="moon tides", limit=1, why=why, **{"in": scope})
        expect(card.get_by_role("heading", level=3)).to_have_text(headline)
        expect(card).to_contain_text(ada.find("moon tides", limit=1, why=why, target_uri=scope).why.explanation)

    console.open("search", q="moon tides", limit=1)
    expect(card).to_have_count(0)
    console.page.locator(".node", has_text="opened 1st").get_by_role("button").click()
    console.click("why not?")
    why = ada.find("moon tides", limit=1, why=f"{SEA}/tides/sun.md").why
    expect(card.get_by_role("heading", level=3)).to_have_text("Outranked")
    totals = card.locator("td:last-child").all_inner_texts()
    assert list(map(float, totals)) == pytest.approx([why.scores.total, why.rival.scores.total], abs=0.006)
    expect(console.page.locator(".node.asked")).to_contain_text("sun.md")

    console.refusals.add(403)
    console.open("search", q="moon tides", why="viking://user/bob/memories/a.md")
    expect(console.page.get_by_role("alert")).to_contain_text("another user's space")


def test_hostile_names_and_contents_stay_text(console, ada):
    page = console.page
    page.set_viewport_size({"width": 380, "height": 800})
    console.open("search", q=f"Kraken {SCRIPT}", why=f"{DEN}/{NAMES[0]}")
    expect(console.card("Hits")).to_contain_text(f"Kraken {SCRIPT} ⟨U+202E⟩gnp.exe")
    expect(console.card("Trajectory")).to_contain_text(MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    console.check()
    console.open("browse", uri=DEN, level=1)
    expect(console.card("Overview")).to_contain_text(NAMES[0])
    for name in NAMES:
        console.check()
        console.click(name)
        expect(console.card(name)).to_contain_text(SCRIPT)
        console.check()
        page.go_back()
    page.get_by_label("Name contains").fill("{a,b}[c]*")
    page.keyboard.press("Enter")
    expect(console.card("Entries").get_by_role("link")).to_have_text([NAMES[-1]])


def test_browsing_shows_each_level_a_page_at_a_time(console, ada):
    page, entries = console.page, console.card("Entries").locator("tbody a")
    console.open("browse", uri=f"{SEA}/many")
    expect(console.card("Abstract")).to_contain_text(ada.abstract(f"{SEA}/many"))
    expect(entries).to_have_text([f"{number:03}.md" for number in range(100)])
    console.click("Next")
    expect(entries).to_have_text([f"{number:03}.md" for number in range(100, 200)])
    expect(page.get_by_text("Next")).to_have_attribute("aria-disabled", "true")
    console.click("L1 Overview")
    expect(console.card("Overview")).to_contain_text("Files: 200.")
    expect(page.get_by_role("link", name="L1 Overview")).to_be_focused()
    page.get_by_label("Name contains").fill("07")
    page.keyboard.press("Enter")
    expect(entries).to_have_count(12)
    expect(console.card("Entries")).to_contain_text("Buoy 107.")

    console.open("browse", uri=f"{SEA}/long.txt", lines="900-901")
    expect(page.locator(".marked")).to_have_text(["row 900", "row 901"])
    expect(page.locator(".marked").first).to_be_in_viewport()
    console.click("Previous")
    expect(page.locator("[data-line]").last).to_have_text("row 800")
    console.refusals.add(404)
    console.open("browse", uri=f"{SEA}/nowhere")
    expect(page.get_by_role("alert")).to_contain_text(f"{SEA}/nowhere")


def test_a_late_answer_does_not_replace_a_newer_one(console, ada):
    page, held = console.page, []
    page.route("**/search/find?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/search/find?*"):
        console.open("search", q="cod", limit=1)
    expect(page.locator("[aria-busy]")).to_be_visible()
    console.open("search", q="moon", limit=1)
    expect(console.card("Hits")).to_contain_text("moon.md")
    held[0].continue_()
    page.evaluate("fetch('/health')")
    expect(console.card("Hits")).to_contain_text("moon.md")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_agents_search_is_opened_by_its_user_alone(gateway, console):
    gateway.bob.find(f"cold water {MARKUP}", target_uri=f"{SEA}/fish", level=2)
    gateway.bob.search("spring tides", mode="context")
    console.enter(gateway.url, gateway.bob.key)
    console.click("spring tides")
    expect(console.card("Trajectory")).to_contain_text("No trajectory was kept.")
    console.click("Run it again")
    expect(console.card("Trajectory")).to_contain_text("sun.md")
    console.click("viking-ray")
    console.click(f"cold water {MARKUP}")
    expect(console.card("Hits")).to_contain_text("Cod live in cold water.")
    expect(console.card("Trajectory").locator(".node.hit")).to_contain_text("cod.md")
    kept = console.page.url
    with console.page.expect_request("**/search/find?*") as again:
        console.click("Run it again")
    expect(console.page.locator("#said")).to_contain_text("1 hit")
    assert again.value.post_data_json.items() >= {"target_uri": f"{SEA}/fish", "level": [2]}.items()

    console.refusals.add(404)
    console.enter(gateway.url, gateway.ada.key, "key")
    expect(console.page.locator("#caller")).to_have_text("ada · acme")
    expect(console.page.locator("#said")).to_be_empty()
    console.page.goto(kept)
    expect(console.page.get_by_role("alert")).to_contain_text("is not kept")


def test_a_memory_is_traced_corrected_and_forgotten(console, ada):
    page, text = console.page, console.page.get_by_label("The memory's text")
    for session, said in [("monday", "I prefer dark mode."), ("tuesday", "I prefer light mode.")]:
        ada.add_message(session, "user", said)
        ada.add_message(session, "user", f"Remember that the banner is {MARKUP} today.")
        ada.commit_session(session, wait=True)
    console.click("Memory")
    expect(console.card("Remembered")).to_contain_text("the banner is")
    console.click("preferences 1")
    expect(console.card("Remembered").get_by_role("listitem")).to_have_count(1)
    console.click("I prefer light mode.")
    console.card("Where it came from").get_by_role("link", name="tuesday · commit 1").click()
    expect(console.card("What it changed").get_by_role("deletion")).to_have_text("I prefer dark mode.")
    expect(console.card("What it changed").get_by_role("insertion")).to_have_text("I prefer light mode.")
    expect(console.card("Conversation")).to_contain_text(MARKUP)
    console.check()
    page.go_back()

    (uri,) = ada.glob("*", uri="viking://~/memories/preferences").matches
    for correction in ("I prefer sépia.\nAlways.", SCRIPT):
        text.fill(correction)
        with page.expect_response("**/content/write?*"):
            console.click("Save correction", "button")
        expect(page.get_by_text("Saved.")).to_be_visible()
        assert ada.read(uri) == correction
    ada.write(uri, "I prefer high contrast.")
    console.refusals.add(409)
    text.fill("I prefer green.")
    console.click("Save correction", "button")
    expect(page.get_by_role("alert")).to_contain_text("has changed since you opened it")
    expect(text).to_have_value("I prefer green.")

    console.click("Forget…", "button")
    page.keyboard.press("Enter")  # The focus starts on the safe choice.
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert ada.read(uri) == "I prefer high contrast."
    console.click("Forget…", "button")
    console.click("Forget it", "button")
    expect(console.card("Remembered")).to_contain_text("1 memory")
    with pytest.raises(NotFound):
        ada.read(uri)

    console.open("memory", uri=f"{SEA}/fish/cod.md")
    expect(page.get_by_text("That is not a memory.")).to_be_visible()


def test_forgetting_a_memory_does_not_make_its_commit_the_newest(gateway, console):
    (ada,) = gateway.account("forgetful", "ada")
    console.enter(gateway.url, ada.key)
    for session, said in [("monday", "I prefer dark mode."), ("tuesday", "I live in Oslo.")]:
        ada.add_message(session, "user", said)
        ada.commit_session(session, wait=True)
    ada.rm("viking://~/memories/preferences", recursive=True)
    console.click("Memory")
    expect(console.card("Commits").get_by_role("link")).to_have_text(["tuesday · commit 1", "monday · commit 1"])
    ada.rm("viking://~/sessions/tuesday/history/archive_001/messages.jsonl")
    console.refusals.add(404)
    console.page.reload()
    console.click("tuesday · commit 1")
    expect(console.card("Conversation")).to_contain_text("I live in Oslo.")


def test_each_key_is_told_what_it_cannot_see(gateway, console):
    page, console.url = console.page, gateway.url
    console.refusals.add(404)  # This server has no metrics.
    console.open("cluster")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    console.enter(gateway.url, gateway.bob.key, "cluster")
    expect(console.card("Shards")).to_contain_text("the root key")
    expect(console.card("Traffic")).to_contain_text("There are no metrics.")
    expect(console.card("Jobs")).to_contain_text("Passages embedded")

    console.enter(gateway.url, ROOT_KEY, "key")
    expect(console.card("Jobs")).to_contain_text("The root key cannot see jobs.")
    expect(console.card("Shards")).to_contain_text("log at record")
    console.click("Browse")
    expect(page.locator("main")).to_contain_text("reads no one's data")
    console.click("root")
    console.click("Sign out", "button")
    expect(page.locator("#caller")).to_have_text("Enter a key")
    assert ROOT_KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")


def test_a_trusted_server_takes_a_name_with_the_root_key(tmp_path, console):
    with Gateway(tmp_path, auth_mode="trusted") as gateway:
        page, console.url = console.page, gateway.url
        gateway.root.admin_create_account("acme", "ada")
        console.refusals.add(404)
        console.open("browse", uri="viking://~")
        for label, value in {"Root key": ROOT_KEY, "Account": "acme", "User": "eve"}.items():
            page.get_by_label(label).fill(value)
        page.keyboard.press("Enter")
        expect(page.get_by_role("navigation", name="Path")).to_have_text("viking://user/eve")
        console.click("Cluster")
        expect(console.card("Shards")).to_contain_text("log at record")
        expect(console.card("Jobs")).to_contain_text("No jobs.")
        console.open("key")  # The server is about to go, so the polling must end.
        expect(console.card("Credentials")).to_contain_text("eve · acme")


def test_a_running_job_shows_its_progress_and_what_holds_it_up(tmp_path, console, provider, folder):
    with Gateway(tmp_path / "store", **tomllib.loads(provider.section("embedding"))) as gateway:
        (ada,) = gateway.account("acme", "ada")
        ada.write(f"{SEA}/cod.md", "Cod.", wait=True)
        provider.fault = lambda route, body: 503
        ada.add_resource(str(folder({"a.md": "Reef.", "b.md": "Wreck.", "c.pdf": b"%PDF-1.7 cut"})), to=f"{SEA}/charts")
        console.refusals.add(404)
        console.enter(gateway.url, ada.key, "cluster")
        job = console.card("Jobs").get_by_role("row", name="charts")
        expect(job).to_contain_text(re.compile("0 of 2.*503"))
        expect(console.card("Jobs")).to_contain_text("1 of 3")
        provider.fault = lambda route, body: None
        expect(job).to_contain_text(re.compile("c.pdf: .*completed"))
        console.open("search")  # The server is about to go, so the polling must end.
        expect(console.card("Recent searches")).to_contain_text("No searches yet.")


def test_a_bulk_job_is_shown_to_those_who_see_its_roots(gateway, console, ada):
    roots = (("resources", "sea", "fish"), ("user", "bob", "resources", "diary"))
    gateway.engine.hosts.catalog.run("acme", commit, "held", Draft.do, PutHold("job", roots, time.time() + 3600))
    assert ada.get_status().ingesting == [f"{SEA}/fish"] and len(gateway.bob.get_status().ingesting) == 2
    console.refusals.add(404)
    console.click("Cluster")
    expect(console.card("Jobs").get_by_role("row", name="bulk ingest")).to_contain_text(re.compile("sea/fish.* of 1"))
    gateway.engine.hosts.catalog.run("acme", commit, "freed", Draft.do, PutHold("job", (), 0))
    expect(console.card("Jobs")).not_to_contain_text("bulk ingest")


def test_root_sees_the_sizes_of_an_accounts_shards_but_no_names(tmp_path, console):
    with Gateway(tmp_path, cluster={"shard_size": 4}) as gateway:
        (ada,) = gateway.account("acme", "ada")
        ada.batch_write(SEA, [{"uri": f"{SEA}/{number}.md", "content": f"Reef {number}."} for number in range(12)])
        eventually(lambda: len(gateway.root.get_cluster(account_id="acme").shards) > 2)
        starts = {shard.start for shard in gateway.root.get_cluster(account_id="acme").shards}
        assert starts == {"viking://", "viking://resources"}
        for name in ("nobody", "../acme"):
            with pytest.raises(NotFound):
                gateway.root.get_cluster(account_id=name)
        console.refusals.add(404)
        console.enter(gateway.url, ROOT_KEY, "cluster")
        console.page.get_by_label("Shards of the account").fill("acme")
        console.page.keyboard.press("Enter")
        expect(console.card("Shards")).to_contain_text("12 passages of the account acme")
        console.open("key")  # The server is about to go, so the polling must end.
        expect(console.card("Credentials")).to_be_visible()


def test_a_skills_secrets_are_not_shown(console, ada):
    secret = "sk-" + "a1B2c3D4" * 5
    uri = ada.add_skill(f"---\nname: sonar\ndescription: Sound the depth.\n---\napi_key: {secret}\n").uri + "/SKILL.md"
    assert secret in ada.read(uri)
    console.open("browse", uri=uri)
    expect(console.card("SKILL.md")).to_contain_text("api_key:")
    expect(console.card("SKILL.md")).not_to_contain_text(secret)


def test_traffic_is_the_difference_between_two_readings(console, ada):
    def reading(clock, quick, slow, failed):
        find, name = 'method="POST",route="/api/v1/search/find"', "openviking_http_request"
        buckets = {"0.01": quick, "0.11": quick + slow, "+Inf": quick + slow}
        return "\n".join(
            [
                f"viking_ray_gathered_timestamp_seconds {clock}",
                f'{name}s_total{{{find},status="200"}} {quick + slow - failed}',
                f'{name}s_total{{{find},status="503"}} {failed}',
                f'{name}s_total{{method="GET",route="/metrics",status="200"}} {clock}',
                *(f'{name}_duration_seconds_bucket{{le="{le}",{find}}} {count}' for le, count in buckets.items()),
            ]
        )

    readings = iter([reading(100, 1000, 1000, 7)])
    console.page.route("**/metrics", lambda route: route.fulfill(body=next(readings, reading(110, 1080, 1020, 9))))
    console.click("Cluster")
    figures = ["/api/v1/search/find", "10.0", "6.3 ms", "85.0 ms", "2.0%"]
    expect(console.card("Traffic").get_by_role("cell")).to_have_text(figures)


def test_the_cluster_shows_its_shards_jobs_and_traffic(server, console, folder, root):
    with SyncOpenViking(url=server.url) as client:
        source = folder({f"{number}.md": f"Reef {number}." for number in range(30)})
        client.add_resource(str(source), to=f"{root}/{MARKUP}", wait=True)
        console.url = server.url
        console.refusals.add(503)  # A busy machine may miss one poll.
        console.open("cluster")
        expect(console.card("Shards").get_by_role("row").nth(2)).to_contain_text(re.compile("current|behind"))
        expect(console.card("Actors").locator("tbody tr")).to_have_count(len(client.get_cluster().actors))
        expect(console.card("Nodes")).to_contain_text(client.get_cluster().nodes[0].address)
        expect(console.card("Jobs").get_by_role("row", name=root.rpartition("/")[2])).to_contain_text(MARKUP)
        expect(console.card("Traffic")).to_contain_text("Requests a second")
        client.find("reef")
        expect(console.card("Traffic").get_by_role("row", name="search/find")).to_contain_text(re.compile(r"\d m?s"))


def test_another_page_may_link_to_the_console_but_not_call_the_api(tmp_path):
    with Gateway(tmp_path, root_key="") as gateway, httpx.Client(base_url=gateway.url, trust_env=False) as http:
        foreign = {"Sec-Fetch-Site": "cross-site"}
        page = http.get("/", headers=foreign)
        assert page.status_code == 200
        for rule in ("default-src 'none'", "script-src 'self';", "frame-ancestors 'none'", "trusted-types 'none'"):
            assert rule in page.headers["content-security-policy"]
        assert http.get("/api/v1/search/history", headers=foreign).status_code == 403
        assert http.get("/", headers={"Host": "rebound.example"}).status_code == 403
        assert http.get("/console/..%2Fpages.py").status_code == 404
