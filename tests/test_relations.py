"""Relations between entries."""

import pytest

from viking_ray import SyncOpenViking
from viking_ray.errors import NotFound


def test_relations_follow_moves_come_with_hits_and_end_with_their_entries(client, root, fill):
    fill({"docs/tides.md": "The moon makes the tides.", "code/moon.py": "def moon(): ...", "notes.md": "Some notes."})
    client.link(f"{root}/docs/tides.md", [f"{root}/code", f"{root}/notes.md"], "describes")
    with pytest.raises(NotFound):
        client.link(f"{root}/docs/tides.md", f"{root}/missing")
    client.mv(f"{root}/docs", f"{root}/manual")
    client.mv(f"{root}/code", f"{root}/source")
    source = f"{root}/manual/tides.md"
    assert client.relations(source) == [
        {"uri": f"{root}/{name}", "reason": "describes"} for name in ("source", "notes.md")
    ]
    assert [each.abstract for each in client.find("tides", root).resources[0].relations][1:] == ["Some notes."]

    client.rm(f"{root}/notes.md")
    fill({"notes.md": "Other notes.", "docs/tides.md": "Other tides."})
    assert [each.uri for each in client.relations(source)] == [f"{root}/source"]
    assert client.relations(f"{root}/docs/tides.md") == []
    client.unlink(source, f"{root}/source")
    assert client.relations(source) == []


def test_a_link_to_a_private_entry_is_private(tmp_path):
    shared = "viking://resources/a.md"
    with SyncOpenViking(tmp_path, embedder="static", user="ada") as ada, SyncOpenViking(tmp_path, user="bob") as bob:
        ada.write(shared, "A heron.")
        ada.link(shared, ada.write("viking://~/memories/b.md", "A quokka.").uri, "secret")
        assert ada.find("heron").resources[0].relations[0].reason == "secret"
        assert bob.relations(shared) == [] == bob.find("heron").resources[0].relations
