"""The observer tells the truth about each part."""

import pytest
from gateway import Gateway

from viking_ray.errors import InvalidArgument, Unavailable


def test_it_counts_what_the_caller_sees_and_names_what_fails(tmp_path, monkeypatch):
    with Gateway(tmp_path) as gateway:
        alice, bob = gateway.account("acme", "alice", "bob")
        alice.write("viking://~/memories/tea.md", "I drink tea.", wait=True)
        assert [each.observe("vikingdb", format="json").status.passages for each in (alice, bob)] == [1, 0]
        assert "| Embedding |         0 |         1 |" in alice.observer.queue.status
        assert alice.observer.system.is_healthy and alice.observer.is_healthy()
        assert {part.status for part in gateway.root.observer.system.components.values()} == {"state: ok"}
        with pytest.raises(InvalidArgument, match="vikingdb"):
            alice.observe("weather")

        async def down(model):
            raise Unavailable("The model is down.")

        monkeypatch.setattr(gateway.engine._finder, "probe", down)
        system = alice.observer.system
        assert not system.is_healthy and "models: The model is down." in system.errors
        assert {name for name, part in system.components.items() if part.has_errors} == {"models", "retrieval"}


def test_the_status_of_a_subtree(client, root, fill):
    fill({"a/1.md": "Herons.", "b/1.md": "Otters.", "b/2.md": "Stoats."})
    status = client.get_status(uri=f"{root}/b/")
    assert (status.uri, status.passages) == (f"{root}/b", 2) and client.get_status().passages >= 3
