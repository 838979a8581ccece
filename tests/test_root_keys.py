"""Where the root key comes from: a file, a real Vault's transit engine, and moto's KMS."""

import os
import shutil
import subprocess
from contextlib import suppress

import botocore.session
import httpx
import pytest
from conftest import eventually, free_port
from moto.server import ThreadedMotoServer
from storage import URI, files_in
from test_upkeep import run

from viking_ray import SyncOpenViking, scratch
from viking_ray.errors import FailedPrecondition, InvalidArgument, Unavailable

TOKEN = "s3cr3t-token"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "off_disk", False)

    def config(name, **settings):
        lines = [f'data = "{tmp_path}/store"', "[encryption]", *(f'{key} = "{each}"' for key, each in settings.items())]
        (file := tmp_path / f"{name}.toml").write_text("\n".join(lines))
        return file

    return config


def append(file):
    with SyncOpenViking(file.with_name("store"), embedder="static", config=file) as client:
        client.write(URI, f"{file.stem} ", mode="append")
        return client.read(URI).split()


def refused(file, kind, message):
    with pytest.raises(kind, match=message) as caught:
        append(file)
    assert "s3cr3t" not in str(caught.value)


@pytest.fixture
def vault(tmp_path, monkeypatch):
    if not (program := shutil.which("vault") or shutil.which("bao")):
        pytest.skip("neither vault nor bao is on PATH")
    address = f"127.0.0.1:{free_port()}"
    command = [program, "server", "-dev", "-dev-no-store-token", f"-dev-listen-address={address}"]
    command.append(f"-dev-root-token-id={TOKEN}")
    for name in [name for name in os.environ if name.startswith("VAULT_")]:
        monkeypatch.delenv(name)
    with (
        subprocess.Popen(command, env={"HOME": str(tmp_path)}, stdout=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://{address}/v1", headers={"X-Vault-Token": TOKEN}, trust_env=False) as api,
    ):

        def mounted():
            with suppress(httpx.TransportError):
                return api.post("sys/mounts/transit", json={"type": "transit"}).is_success

        try:
            eventually(mounted)
            monkeypatch.setenv("VAULT_ADDR", f"http://{address}")
            monkeypatch.setenv("VAULT_TOKEN", TOKEN)
            yield lambda path, **body: api.post(path, json=body).raise_for_status()
        finally:
            server.kill()


@pytest.fixture
def kms(monkeypatch):
    (server := ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "s3cr3t",
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    client = botocore.session.get_session().create_client("kms")
    yield lambda: client.create_key()["KeyMetadata"]["Arn"]
    server.stop()


def test_vault_keeps_the_root_key_and_is_needed_only_to_start(config, vault, tmp_path):
    for name in ("ours", "theirs"):
        vault(f"transit/keys/{name}")
    append(ours := config("ours", vault_key="ours"))
    refused(config("theirs", vault_key="theirs"), FailedPrecondition, "would not decrypt with theirs.*this store's")
    refused(config("stranger", vault_key="ours", vault_token="s3cr3t-2"), FailedPrecondition, "permission denied")
    refused(config("away", vault_key="ours", vault_address=f"http://127.0.0.1:{free_port()}"), Unavailable, "no answer")
    vault("transit/keys/ours/rotate")
    assert run("rotate-key", ours, "--config", ours)[0] == 0
    vault("transit/keys/ours/config", min_decryption_version=2)
    with SyncOpenViking(tmp_path / "store", config=ours) as client:
        assert client.read(URI) == "ours "
        vault("sys/seal")
        client.write(URI, "tides")
        assert client.find("tides").resources
    refused(ours, Unavailable, "sealed")


def test_a_rotation_to_a_key_that_can_only_encrypt_is_refused(config, vault, tmp_path):
    append(local := config("local", key="11" * 32))
    vault("transit/keys/ours")
    vault("sys/policy/half", policy='path "transit/encrypt/ours" { capabilities = ["update"] }')
    token = vault("auth/token/create", policies=["half"]).json()["auth"]["client_token"]
    before = files_in(tmp_path / "store")
    code, output = run("rotate-key", config("half", vault_key="ours", vault_token=token), "--config", local)
    assert code == 1 and "would not decrypt" in output and token not in output
    assert files_in(tmp_path / "store") == before
    assert run("rotate-key", whole := config("whole", vault_key="ours"), "--config", local)[0] == 0
    assert append(whole) == ["local", "whole"]


def test_a_store_moves_from_a_kms_to_a_file_and_to_another_kms_key(config, kms, tmp_path):
    run("make-key", tmp_path / "root.key")
    first, last = config("first", kms_key=kms()), config("last", kms_key=kms())
    file = config("file", key_file=tmp_path / "root.key")
    append(first)
    for old, new in ((first, file), (file, last)):
        assert run("rotate-key", new, "--config", old)[0] == 0
        assert append(new)[-2:] == [old.stem, new.stem]
        refused(old, FailedPrecondition, "wrong key")
    refused(first, FailedPrecondition, "KMS would not decrypt")


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({}, InvalidArgument, "exactly one of"),
        ({"key": ""}, InvalidArgument, "exactly one of"),
        ({"key": "s3cr3t", "key_file": "k"}, InvalidArgument, "exactly one of"),
        ({"key": "s3cr3t"}, InvalidArgument, "64 hexadecimal digits.*make-key"),
        ({"key_file": "s3cr3t"}, FailedPrecondition, "No such file"),
        (
            {"vault_key": "k", "vault_address": "http://127.0.0.1:1", "vault_token": "s3cr3t\\n2"},
            InvalidArgument,
            "TOKEN",
        ),
    ],
)
def test_a_bad_key_is_refused_unquoted_and_nothing_is_stored(config, tmp_path, settings, kind, message):
    refused(config("bad", **settings), kind, message)
    assert files_in(tmp_path / "store").keys() <= {"probe"}
