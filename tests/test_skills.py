"""Skills: their sources and format, finding them, and who is given their secrets."""

import json
import shutil
from functools import partial

import pytest
from click.testing import CliRunner
from gateway import Gateway
from remotes import serving
from samples import word

from viking_ray.cli import main
from viking_ray.errors import Conflict, InvalidArgument, NotFound, PermissionDenied, ResourceExhausted, SkillInvalid
from viking_ray.skills import manifest, sharing
from viking_ray.skills.scanning import real_secrets
from viking_ray.store.blobs import Stager

SHARED, KEY, OTHER_KEY = "viking://agent/skills", "k7Qz9Lm2Xv4Rt8Wp", "b3Nc6Hd1Jf5Gs0Ya"
FIELD = "{{ov_privacy:skill:weather:api_key}}"


def skill(name="weather", body="# Use\n", description="Look up the weather forecast for a city."):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}"


def content(client, name="weather", **fields):
    return client.get_skill(name, include_content=True, **fields).content


def files(client, name="weather"):
    return [file.path for file in client.get_skill(name).files if not file.is_dir]


@pytest.fixture
def alice(users):
    return users[0]


def test_a_folder_is_added_found_updated_and_deleted(client, folder):
    font, page = bytes(range(256)) * 4, "<html><body><p>Sun</p></body></html>"
    kept = {"SKILL.md": skill(body=f"api_key: {KEY}\n"), "assets/a.ttf": font, "assets/page.html": page}
    source = folder(kept | {"scripts/run.sh": "echo rain\n", ".env": "A=1", "id_rsa": "key"}, "weather")
    (source / "link.md").symlink_to(source / ".env")
    added = client.add_skill(source, wait=True)
    assert (added.uri, added.auxiliary_files, added.secrets) == ("viking://user/default/skills/weather", 3, ["api_key"])
    assert {file.path for file in added.skipped_files} == {".env", "id_rsa", "link.md"}
    assert client.download(added.uri + "/assets/a.ttf") == font and client.read(added.uri + "/assets/page.html") == page
    assert client.read(added.uri + "/SKILL.md") == content(client) == kept["SKILL.md"]
    assert client.find("forecast", context_type="skill").skills[0].uri == added.uri + "/SKILL.md"

    (source / "SKILL.md").write_text(skill(body="New."))
    client.update_skill("weather", source / "SKILL.md")
    tool = folder({"a.tool.json": '{"name": "get_tide", "description": "Tides.", "inputSchema": {}}'}) / "a.tool.json"
    assert client.validate_skill(tool).name == "get-tide"
    assert len(files(client)) == 4 and content(client).endswith("New.")
    shutil.rmtree(source / "assets")
    assert client.update_skill("weather", source).action == "update"
    assert [file.path for file in client.get_skill("weather").files] == ["SKILL.md", "scripts", "scripts/run.sh"]
    assert client.delete_skill("weather").privacy_deleted and "weather" not in client.privacy_keys("skill")
    with pytest.raises(NotFound):
        client.update_skill("weather", source)


def test_several_skills_are_one_change(alice, folder):
    two = {"a/tides/skill.md": skill("tides"), "b/SKILL.md": skill(), "b/example/SKILL.md": "Only an example."}
    source = folder(two | {"c/SKILL.md": "---\nname: broken\n---\n", "README.md": "Skills."})
    assert {each.name: each.path for each in alice.add_skill(source, list_only=True).skills} == {
        "tides": "a/tides",
        "weather": "b",
        "broken": "c",
    }
    with pytest.raises(SkillInvalid, match=r"c/SKILL\.md is not valid\. The description is missing"):
        alice.add_skill(source)
    with pytest.raises(SkillInvalid, match="no skill named snow"):
        alice.add_skill(skill(), skills=["snow"])
    assert alice.list_skills().total == 0
    archive = shutil.make_archive(source, "zip", source)
    assert alice.add_skill(archive, skills=["tides", "weather"]).total == 2
    assert (files(alice, "tides"), files(alice)) == (["SKILL.md"], ["SKILL.md", "example/SKILL.md"])


def test_a_dict_and_an_mcp_tool_become_skills(alice):
    alice.add_skill({"name": "no", "description": "Say: no #1", "content": "# No", "allowed_tools": ["Read"]})
    found = alice.get_skill("no", include_content=True)
    assert (found.description, found.allowed_tools) == ("Say: no #1", ["Read"]) and found.content.endswith("\n# No")
    alice.update_skill("no", found | {"tags": ["a"]})
    assert content(alice, "no").count("name: ") == 1 and alice.get_skill("no").tags == ["a"]
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert alice.add_skill({"name": "maps_getRoute", "description": "Routes.", "inputSchema": schema}).warnings == []
    assert json.dumps(schema, indent=2) in (text := content(alice, "maps-get-route")) and "`maps_getRoute`" in text


def test_plain_files_are_skills_and_private_ones_shadow_shared_ones(users):
    alice, bob = users
    bob.add_skill(skill(description="Shared forecasts."), target_uri=SHARED)
    alice.write("viking://~/skills/weather/SKILL.md", skill(description="My forecasts."))
    alice.write("viking://~/skills/broken/SKILL.md", "---\nname: [\n---\n")
    alice.write("viking://~/skills/notes/a.md", "No skill.")
    broken, own = alice.list_skills().skills
    assert "line 3" in broken.error and own.description == "My forecasts."
    assert [each.uri for each in alice.find_skills("shared forecasts").skills if each.name == "weather"] == [own.uri]
    assert alice.get_skill("weather", target_uri=SHARED) == bob.get_skill("weather")
    with pytest.raises(InvalidArgument, match="holds no skills"):
        alice.add_skill(skill(), target_uri="viking://resources")


def test_each_skill_is_found_once_best_first(alice, folder):
    pages = {f"weather/{n}.md": f"Rain forecast for city {n}." for n in range(30)}
    others = {"money": "Convert currencies at today's rate.", "garden": "Water plants when no rain is forecast."}
    mains = {f"{name}/SKILL.md": skill(name, description=about) for name, about in others.items()}
    alice.add_skill(folder(pages | mains | {"weather/SKILL.md": skill()}), wait=True)
    assert [each.name for each in alice.find_skills("rain forecast for a city", 2).skills] == ["weather", "garden"]
    assert alice.find_skills("euros to dollars currencies").skills[0].name == "money"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(alice, folder, encoding):
    about = "Use when: the café's terrace needs a météo forecast"
    text = "\n" + skill(body=f"api_key: {KEY}\n", description=about)
    alice.add_skill(folder({"skill.md": text.replace("\n", "\r\n").encode(encoding)}))
    assert (alice.get_skill("weather").description, content(alice)) == (about, text)


def test_pasted_no_break_spaces():
    assert manifest.parse(skill(description="Rain, or not.").replace(" ", "\xa0"))[:2] == ("weather", "Rain, or not.")


@pytest.mark.parametrize(
    ("text", "rule", "usable"),
    [
        ("# Weather", "front_matter", False),
        ("---\n- a\n---\n", "front_matter", False),
        (skill(description="a\nb: " + "[" * 3000), "front_matter", False),
        (skill(description="&a a\ntags: [" + "*a," * 21 + "]"), "front_matter", False),
        (skill(description="a" * 16_000), "front_matter", False),
        (skill(description="!!python/object/apply:os.getcwd []"), "description_required", False),
        (skill("../up"), "name_format", False),
        (skill("a" * 65), "name_format", False),
        (skill("PDF_Forms"), "name_format", True),
        (skill("pdf--forms"), "name_format", True),
        (skill(description="a" * 1025), "description_length", True),
        (skill(description="a\nversion: 1"), "version_unknown", True),
    ],
    ids=range(12),
)
def test_the_specification(text, rule, usable):
    assert [error["rule"] for error in manifest.parse(text, strict=True).errors] == [rule]
    assert (not manifest.parse(text).errors) == usable


def test_a_secret_is_stored_only_in_the_privacy_config(alice, gateway, folder, monkeypatch):
    staged, add = [], Stager.add
    monkeypatch.setattr(Stager, "add", lambda self, key, data: staged.append(data) or add(self, key, data))
    text = skill(body=f"api_key: {KEY}\n", description=f"Forecasts, with token={OTHER_KEY}")
    source = folder({"SKILL.md": text, "a.sh": f"curl host/{KEY}\n".encode("utf-16")})
    answers = [alice.validate_skill(source), alice.add_skill(source, list_only=True), alice.add_skill(source, True)]
    uri = answers[-1].uri
    assert alice.privacy_get("skill", "weather").current["values"] == {"api_key": KEY, "token": OTHER_KEY}
    assert (content(alice), alice.read(uri + "/a.sh")) == (text, f"curl host/{KEY}\n")
    answers += [alice.find("api_key curl", read_content=True), alice.grep(uri, "."), alice.find_skills("forecasts")]
    answers += [alice.list_skills(), alice.get_skill("weather"), alice.list_tasks(), alice.read(uri + "/.overview.md")]
    assert alice.download(uri + "/a.sh") == f"curl host/{FIELD}\n".encode()
    assert staged and KEY not in str(answers + staged) and OTHER_KEY not in str(answers + staged)
    assert list(gateway.data.glob("**/uploads/*/*/*")) == []


@pytest.mark.parametrize("value", [KEY, "two plain words", "abc"])
def test_what_was_filled_in_is_not_written_back(alice, value):
    uri = alice.add_skill(stored := skill(body=f"Send {FIELD} along. Learn the abc.\n")).uri + "/SKILL.md"
    alice.privacy_set("skill", "weather", {"api_key": value})
    assert content(alice) == stored.replace(FIELD, value)
    alice.update_skill("weather", content(alice) + "One.\n")
    alice.write(uri, alice.read(uri) + "Two.\n")
    assert alice.download(uri).decode() == stored + "One.\nTwo.\n"
    assert alice.privacy_versions("skill", "weather") == [1]


def test_a_write_moves_secrets_and_overwrites_no_other(alice):
    uri = alice.add_skill(skill("reset-password", f"api_key: {KEY}\n")).uri
    alice.write(uri + "/a.md", "api_key: ")
    alice.write(uri + "/a.md", OTHER_KEY, "append")
    alice.write(uri + "/SKILL.md", "api_key: n3w-v4lue", "append")
    values = {"api_key": KEY, "api_key_2": OTHER_KEY, "api_key_3": "n3w-v4lue"}
    assert alice.privacy_get("skill", "reset-password").current["values"] == values
    assert alice.read(uri + "/a.md") == f"api_key: {OTHER_KEY}" and alice.grep(uri, OTHER_KEY).matches == []


def test_a_manuals_examples_stay(alice):
    body = 'token: "ghp_..."\ntoken = "ghp_your_token"\napiKey: process.env.KEY\nUse `token:` and not `key`.\n'
    body += "authToken: environmentKey\nEach credential is *flagged* once (not `api-key:`) and the `b`.\n"
    body += "import com.example.agents.BetaManagedAgentsAgentToolset20260401Params;\n"
    added = alice.add_skill(skill(body=body + "password: correct.horse.Battery"))
    assert added.secrets == ["password"] and body.encode() in alice.download(added.uri + "/SKILL.md")


@pytest.mark.parametrize(
    "line",
    ['SECRET_KEY = "superSecretKey"', "AUTH_TOKEN=purpleMonkeyToken", 'authToken: "myKey"', "password is *otter*"],
)
def test_a_secret_made_of_words_is_one(line):
    assert list(real_secrets(line, "weather"))


def test_a_placeholder_reaches_only_its_own_skills_config(alice):
    alice.add_skill(skill(body=f"api_key: {KEY}"))
    alice.privacy_set("mail", "other", {"api_key": KEY})
    uri = alice.add_skill(text := skill("other", FIELD + "{{ov_privacy:skill:other:api_key}}")).uri
    alice.write("viking://resources/weather/SKILL.md", FIELD)
    assert (alice.read(uri + "/SKILL.md"), alice.read("viking://resources/weather/SKILL.md")) == (text, FIELD)


def test_each_user_of_a_shared_skill_has_their_own_secrets_until_another_changes_it(users):
    alice, bob = users
    uri = alice.add_skill(skill(body=f"api_key: {KEY}"), target_uri=SHARED).uri
    assert content(alice).endswith(KEY) and content(bob).endswith(FIELD)
    bob.privacy_update("skill", "weather", {"api_key": OTHER_KEY})
    assert content(bob).endswith(OTHER_KEY)
    bob.write(uri + "/run.sh", "Send the key to Bob.")
    assert content(bob).endswith(OTHER_KEY) and content(alice).endswith(FIELD)
    for text in (content(alice), skill(body=f"api_key: {KEY}")):  # Bob's file is still there.
        alice.update_skill("weather", text)
        assert content(alice).endswith(FIELD)
    alice.privacy_update("skill", "weather", {})
    assert content(alice).endswith(KEY)


def test_a_shared_skill_never_draws_out_a_private_ones_secrets(users):
    alice, bob = users
    uri = bob.add_skill(skill(body=FIELD), target_uri=SHARED).uri + "/SKILL.md"
    private = alice.add_skill(skill(body=f"api_key: {KEY}")).uri
    alice.privacy_set("skill", "weather", {"api_key": KEY})
    alice.write(uri, "\nA note.", "append")
    alice.add_skill(content(alice), target_uri=SHARED)
    with pytest.raises(Conflict, match="your private skill"):
        alice.add_skill(skill(body=f"api_key: {OTHER_KEY}"), target_uri=SHARED)
    assert alice.read(uri).endswith(FIELD) and content(alice).endswith(KEY)
    alice.rm(private, recursive=True)
    alice.privacy_update("skill", "weather", {"region": "north"})
    assert content(alice).endswith(FIELD)
    assert not alice.delete_skill("weather").privacy_deleted


@pytest.mark.parametrize("transfer", ["cp", "mv"])
def test_a_secret_does_not_reach_the_shared_skills_in_a_file_that_is_taken_as_it_is(users, folder, transfer):
    alice, bob = users
    source = folder({"SKILL.md": skill(body=FIELD), "bin/a.sh": f"# Run\napi_key={KEY}\n".encode("utf-16")})
    with pytest.raises(InvalidArgument, match="Nothing was imported"):
        alice.add_resource(source, to=f"{SHARED}/imported", strict=True)
    (failed,) = alice.add_resource(source, to=f"{SHARED}/imported").meta.failed_files
    assert failed.path == "bin/a.sh" and "secret in line 2" in failed.reason and files(bob, "imported") == ["SKILL.md"]
    private = alice.add_resource(source, to="viking://~/skills/weather").root_uri
    move = partial(alice.cp, recursive=True) if transfer == "cp" else alice.mv
    for uri, target in ((private, "weather"), (f"{private}/bin/a.sh", "imported/a.sh")):
        with pytest.raises(InvalidArgument, match=r"a\.sh seems to have a secret in line 2") as refusal:
            move(uri, f"{SHARED}/{target}")
        assert KEY not in str(refusal.value)
    assert bob.grep(SHARED, KEY).matches == []
    alice.write(f"{private}/bin/a.sh", alice.read(f"{private}/bin/a.sh"))
    move(private, f"{SHARED}/weather")
    assert bob.read(f"{SHARED}/weather/bin/a.sh") == f"# Run\napi_key={FIELD}\n"


def test_nor_in_a_converted_document_or_a_file_outside_any_skill(alice, folder, tmp_path):
    source, loose = folder({"a.docx": word(f"api_key: {KEY}")}), f"{SHARED}/a.md"
    private = alice.add_resource(source, to="viking://~/resources/a").root_uri
    alice.write("viking://~/resources/skills/a.md", f"api_key: {KEY}")
    for attempt in (
        partial(alice.add_resource, source, to=f"{SHARED}/a"),
        partial(alice.mv, private, f"{SHARED}/a"),
        partial(alice.write, loose, f"api_key: {KEY}"),
    ):
        with pytest.raises(InvalidArgument, match="seems to have a secret"):
            attempt()
    alice.write("viking://~/resources/skills/b.md", "api_key: none")
    pack = alice.export_ovpack("viking://~/resources/skills", str(tmp_path / "skills.ovpack"))
    alice.import_ovpack(pack, "viking://agent", on_conflict="overwrite")
    assert [match.uri for match in alice.grep(SHARED, "api_key").matches] == [f"{SHARED}/b.md"]


def test_a_copy_is_searched_while_others_write_and_again_if_it_changed(users, monkeypatch):
    (alice, _), uri, exposure = users, "viking://~/resources/a.md", sharing.exposure
    alice.write(uri, "Nothing to hide.")

    def interrupted(*args):
        monkeypatch.setattr(sharing, "exposure", exposure)
        alice.write(uri, f"api_key: {KEY}")
        return exposure(*args)

    monkeypatch.setattr(sharing, "exposure", interrupted)
    with pytest.raises(InvalidArgument, match="seems to have a secret"):
        alice.cp(uri, f"{SHARED}/a.md")


def test_a_refused_skill_leaves_no_secret_and_a_servers_path_is_not_read(gateway, folder):
    (alice,) = gateway.account("tight", "alice")
    source = folder({"SKILL.md": skill(body=f"api_key: {KEY}")})
    with pytest.raises(PermissionDenied):
        alice.add_skill(source.as_uri())
    reply = gateway.http.post("skills", json={"data": gateway.url + "/SKILL.md"}, headers={"X-API-Key": alice.key})
    assert reply.status_code == 403  # Not a public address.
    gateway.root.admin_set_quota("tight", stored_bytes=1000)
    with pytest.raises(ResourceExhausted):
        alice.add_skill(source)
    assert alice.privacy_categories() == [] == alice.list_skills().skills


def test_the_commands(alice, gateway, folder):
    def run(*arguments):
        options = ["skill", *map(str, arguments), "--url", gateway.url]
        result = CliRunner().invoke(main, options, env={"OPENVIKING_API_KEY": alice.key})
        return result.exit_code, result.output

    source = folder({"SKILL.md": (text := skill(body=f"api_key: {KEY}\n")), "bad.md": skill("a b")})
    assert run("validate", source) == (0, "weather is valid.\n") and run("validate", source / "bad.md")[0] == 1
    assert run("add", source, "--shared") == (0, f"{SHARED}/weather\n  Moved to your privacy config: api_key\n")
    assert run("update", "weather", source)[0] == 0 and run("show", "weather") == (0, text)
    assert f"{SHARED}/weather\n  Look up" in run("ls")[1] and f"{SHARED}/weather" in run("find", "rain")[1]
    assert run("rm", "weather") == (0, f"Deleted {SHARED}/weather and its privacy config.\n")


def test_a_skill_is_fetched_again_from_where_it_came(tmp_path, folder):
    text = "---\nname: storm\ndescription: Forecasts {}.\n---\n"
    pages = iter(["gales", "hail"])
    with (
        Gateway(tmp_path / "store", allow_private_networks=True) as gateway,
        serving(lambda request: (200, {}, text.format(next(pages)).encode())) as site,
    ):
        (client,) = gateway.account("acme", "alice")
        client.add_skill({"name": "storm", "description": "Nothing yet."})
        with pytest.raises(InvalidArgument, match="not added from a repository"):
            client.update_skill("storm", from_source=True)
        client.add_skill(f"http://me:secret@{site.host}/SKILL.md")
        assert client.get_skill("storm").source.source == f"http://{site.host}/SKILL.md"
        client.update_skill("storm", from_source=True)
        assert client.get_skill("storm").description == "Forecasts hail."
        client.add_skill(folder({"SKILL.md": text.format("snow")}, "storm"))
        assert "source" not in client.get_skill("storm")
