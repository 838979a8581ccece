"""What an import never takes: keys, what lies behind a link, and what the server alone may read."""

import base64
import json
import os
import shutil
import tarfile
import textwrap
import zipfile
from contextlib import contextmanager

import docx
import fsspec
import pytest
from conftest import eventually
from cryptography.hazmat.primitives import serialization as saving
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from gateway import Gateway
from remotes import QUOTED, reasons, refused, serving, take
from test_git import LATEST, LOGINS, forge, git, operator, repo, ssh  # noqa: F401
from test_locations import tarred

from viking_ray import SyncOpenViking
from viking_ray.config import Config
from viking_ray.errors import InvalidArgument, NotFound, PermissionDenied
from viking_ray.identity import Identity
from viking_ray.ingest import admission
from viking_ray.ingest.confidential import reason_by_content, reason_by_name
from viking_ray.ingest.locations import open_location
from viking_ray.requests import Add
from viking_ray.store import uploads

RSA, SHORT = rsa.generate_private_key(65537, 2048), ed25519.Ed25519PrivateKey.generate()
FORMAT = saving.PrivateFormat


def pem(key, form=FORMAT.PKCS8, password=None):
    locked = saving.BestAvailableEncryption(password) if password else saving.NoEncryption()
    return key.private_bytes(saving.Encoding.PEM, form, locked).decode()


KEY = pem(RSA)
BEGIN, *LINES, END = KEY.splitlines()
BODY = "\n".join(LINES)
KEYS = {
    "pkcs8": KEY,
    "one line": pem(SHORT),
    "ec": pem(ec.generate_private_key(ec.SECP256R1()), FORMAT.TraditionalOpenSSL),
    "with headers": pem(RSA, FORMAT.TraditionalOpenSSL, b"word"),
    "encrypted": pem(RSA, password=b"word"),
    "openssh": pem(SHORT, FORMAT.OpenSSH),
    "ssh2": f'---- BEGIN SSH2 ENCRYPTED PRIVATE KEY ----\nComment: "mine"\n{BODY}\n',
    "putty": f"PuTTY-User-Key-File-3: ssh-ed25519\nPrivate-Lines: 1\n{LINES[3][:48]}\nPrivate-MAC: 00\n",
    "pgp": f"-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: GnuPG v2\n\n{BODY}\n",
    "service account": json.dumps({"type": "service_account", "private_key": KEY}, indent=2),
    "escaped slashes": json.dumps({"private_key": KEY}).replace("/", "\\/"),
    "yaml": "key: |\n" + textwrap.indent(KEY, "    "),
    "code": "KEY = (\n" + "".join(f'    b"{line}\\n"\n' for line in KEY.splitlines()) + ")",
    "quoted mail": textwrap.indent(KEY, "> "),
    "no breaks": KEY.replace("\n", ""),
    "kubeconfig": f"client-key-data: {base64.b64encode(KEY.encode()).decode()}\n",
    "after a placeholder": f"{BEGIN}\n{'X' * 64}\n{END}\n{KEY}",
}
MENTION = f"# Keys\n\nThe file starts with `{BEGIN}` and ends with `{END}`.\n"
HARMLESS = [
    MENTION,
    f"{BEGIN}\n...\n{END}",
    f"{BEGIN}\n{LINES[0]}\n...\n{END}",
    f"{BEGIN}\n{'X' * 64}\n{'X' * 64}\n{END}",
    f"{BEGIN}\n<yours>\n{END}\n-----BEGIN CERTIFICATE-----\n{BODY}\n-----END CERTIFICATE-----",
    KEY.replace("PRIVATE", "PUBLIC"),
]
FILES = {"guide.md": MENTION, "example.env": "PORT=1", "ops/notes.md": KEY, "ops/id_rsa": "x", "prod.env": "A=b"}
FILES |= {".env.local": "A=b", "account.json": KEYS["service account"].replace("\n", "\r\n").encode("utf-16")}
LEFT_OUT = {"ops/notes.md": "private key", "ops/id_rsa": "private key", "account.json": "private key"}
LEFT_OUT |= {"prod.env": ".env file", ".env.local": ".env file"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_key_is_known_however_it_is_saved(encoding):
    for newline in ("\n", "\r\n", "\r"):
        saved = {kind: text.replace("\n", newline).encode(encoding) for kind, text in KEYS.items()}
        assert [kind for kind, content in saved.items() if not reason_by_content(content)] == []
        assert [text for text in HARMLESS if reason_by_content(text.replace("\n", newline).encode(encoding))] == []


def test_which_names_are_left_out():
    secret = (
        ".env .ENV .env.local .env.prod.2 .envrc prod.env app.env.local a.env.bak id_rsa id_ed25519.txt a.P12 a.key"
    )
    plain = ".env.example .env.local.sample example.env env.md vite.env.d.ts id_rsa.pub key.md a.key.py ca.pem"
    assert [name for name in (secret + " " + plain).split() if reason_by_name(name)] == secret.split()


@contextmanager
def offered(way, source, tmp_path):
    if way == "folder":
        yield source
    elif way in ("zip", "gztar"):
        yield shutil.make_archive(tmp_path / "all", way, source)
    elif way == "git":
        for command in ("init -q", "add .", "commit -qm One"):
            git("-C", source, *command.split())
        yield f"git+{source.as_uri()}"
    elif way == "bucket":
        fsspec.filesystem("memory").put(str(source), f"memory://{tmp_path.name}", recursive=True)
        yield f"memory://{tmp_path.name}"
    else:
        with offered("zip", source, tmp_path), serving(lambda _: (200, {}, (tmp_path / "all.zip").read_bytes())) as web:
            yield f"http://{web.host}/all.zip"


@pytest.mark.parametrize("way", ["folder", "zip", "gztar", "git", "bucket", "url"])
def test_secrets_are_left_out_and_reported(configured, folder, tmp_path, way):
    client = configured("allow_private_networks = true")
    with offered(way, folder(FILES), tmp_path) as location:
        added = client.add_resource(location, include=["*", ".env*", "id_rsa"], exclude=["!*"], keep_generated=True)
    said = {left.path: left.reason for left in added.meta.skipped_files}
    assert all(reason in said[path] for path, reason in LEFT_OUT.items())
    assert [entry.rel_path for entry in client.tree(added.root_uri)] == ["example.env", "guide.md"]


def test_a_lone_secret_is_refused(configured, folder):
    client, source, document = configured("allow_private_networks = true"), folder(FILES), docx.Document()
    for line in KEY.splitlines():
        document.add_paragraph(line)
    document.save(source / "key.docx")
    with serving(lambda request: (200, {}, (source / request.path[1:]).read_bytes())) as web:
        for path, reason in (LEFT_OUT | {"key.docx": "private key"}).items():
            for location in (source / path, f"http://{web.host}/{path}"):
                with pytest.raises(InvalidArgument, match=f"Nothing was imported.*{reason}"):
                    client.add_resource(location, source_name="harmless.md")
    assert client.ls("viking://resources") == []


def test_a_client_sends_no_secret(folder, tmp_path, monkeypatch):
    source, sent = folder(FILES), []
    with Gateway(tmp_path / "store") as gateway:
        [client], save = gateway.account("a", "u"), uploads.save

        def spy(objects, who, name, file):
            sent.append(zipfile.ZipFile(file).namelist() if name.endswith(".zip") else name)
            return save(objects, who, name, file)

        monkeypatch.setattr(uploads, "save", spy)
        said = {left.path: left.reason for left in client.add_resource(source).meta.skipped_files}
        for path, reason in (LEFT_OUT | {"ops": "private key"}).items():
            assert path == "ops" or reason in said[path]
            with pytest.raises(InvalidArgument, match=f"Nothing was imported.*{reason}"):
                client.add_resource(source / path)
        client.add_resource(source / "guide.md")
    assert sent == [["example.env", "guide.md"], "guide.md"]


def test_a_file_that_has_become_a_key_is_not_stored(client, root, folder, contents):
    client.add_resource(folder({"a.md": "a", "b.md": "b"}), to=root)
    added = client.add_resource(folder({"b.md": KEY}), to=root)
    assert [(left.path, left.reason) for left in added.meta.skipped_files] == [("b.md", "holds a private key")]
    assert LINES[5] not in str(contents())


def test_links_lead_nowhere(folder, tmp_path):
    outside, source = folder({"secret.md": "secret", "ignore": "*.md"}, "outside"), folder({"d/a.md": "a"})
    links = {"file.md": outside / "secret.md", "folder": outside, ".gitignore": outside / "ignore", ".git": outside}
    with zipfile.ZipFile(tmp_path / "links.zip", "w") as archive:
        archive.writestr("d/a.md", "a")
        for name, target in links.items():
            (source / name).symlink_to(target)
            (member := zipfile.ZipInfo(name)).external_attr = 0o120777 << 16
            archive.writestr(member, str(target))
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
        members = {name: (kind, str(target)) for name, target in links.items()}
        (tmp_path / f"{kind.decode()}.tar").write_bytes(tarred({"d/a.md": b"a"} | members))
    for location in (source, tmp_path / "links.zip", *tmp_path.glob("*.tar"), f"simplecache::{source.as_uri()}"):
        found, contents = take(location)
        assert (
            contents == {"d/a.md": b"a"} and "link" in reasons(found)["file.md"] and "link" in reasons(found)["folder"]
        )
    folder({"info/exclude": "*.md"}, "outside")
    assert take(source / "d")[1] == {"a.md": b"a"}
    for members in ({str(outside / "a.md"): b"a"}, {"d/../../a.md": b"a"}, {"d": (b"2", ".."), "d/a": b"a"}):
        refused(InvalidArgument, "leads outside|two entries", folder({"a.tar": tarred(members)}, "bad") / "a.tar")


def test_a_link_put_there_after_the_listing_is_not_followed(folder):
    outside, source = folder({"a.md": "secret"}, "outside"), folder({"a.md": "a", "d/a.md": "a"})
    with open_location(str(source), Add(), False) as listed:
        (source / "a.md").unlink(), shutil.rmtree(source / "d")
        (source / "a.md").symlink_to(outside / "a.md"), (source / "d").symlink_to(outside)
        assert len(listed.items) == 2
        for item in listed.items:
            with pytest.raises(OSError, match="behind a link"):
                item.read()


@pytest.mark.parametrize("pointer", ["file", "link", "alternates", "objects", "commondir"])
def test_a_repository_cannot_stand_for_another(repo, folder, pointer):  # noqa: F811
    source, head = folder({"own.md": "own"}), git("-C", repo, "rev-parse", "HEAD")
    if pointer == "file":
        (source / ".git").write_text(f"gitdir: {repo}/.git\n")
    elif pointer == "link":
        (source / ".git").symlink_to(repo / ".git")
    else:
        git("init", "-q", source)
        (source / ".git/HEAD").write_text(head)
        if pointer == "objects":
            shutil.rmtree(source / ".git/objects")
            (source / ".git/objects").symlink_to(repo / ".git/objects")
        elif pointer == "alternates":
            (source / ".git/objects/info/alternates").write_text(f"{repo}/.git/objects\n")
        else:
            (source / ".git/commondir").write_text(f"{repo}/.git\n")
    assert git("-C", source, "show", "HEAD:a.md") == "two"
    refused(PermissionDenied, "outside it", source, ref=head)
    with admitted(source, [source]) as found:
        assert (found.commit, [item.path for item in found.items]) == ("", ["own.md"])


def admitted(location, roots=(), local=False, **settings):
    """As a server with keys opens it. Its tests' remotes are on loopback."""
    config = Config(root_key="k" * 32, import_roots=list(map(str, roots)), allow_private_networks=True, **settings)
    who = Identity(local=local)
    return admission.opened(config, None, who, admission.checked(config, who, Add(path=str(location))))


def taken(*arguments, **settings):
    with admitted(*arguments, **settings) as source:
        return {item.path: item.read() for item in source.items}


def denial(*arguments, **settings):
    with pytest.raises(PermissionDenied) as caught:
        taken(*arguments, **settings)
    return str(caught.value)


def test_a_path_must_really_be_below_a_root(folder, tmp_path, repo):  # noqa: F811
    inside, outside = folder({"d/a.md": "a"}, "open"), folder({"b.md": "b"}, "open-not")
    (tmp_path / "root").symlink_to(inside), (inside / "current").symlink_to("d")
    (inside / "out").symlink_to(outside), (inside / "dangling").symlink_to(tmp_path / "missing")
    roots = ["", tmp_path / "root"]
    for location in (inside / "d", inside / "current", tmp_path / "root/d/a.md", (inside / "d").as_uri()):
        assert taken(location, roots) == {"a.md": b"a"}
    with pytest.raises(NotFound):
        taken(inside / "missing", roots)
    others = [outside, outside / "missing", inside / "out", inside / "out/b.md", inside / "dangling", tmp_path, "."]
    others += [f"{inside}/../open-not", outside.as_uri(), f"local://{outside}", f"FILE://{outside}", f"git+{repo}"]
    others += [f"git+{repo.as_uri()}", f"simplecache::{inside.as_uri()}"]
    assert {denial(location, roots) for location in others} == {denial(inside)} and "import_roots" in denial(inside)
    assert taken(f"git+{repo.as_uri()}", [repo.parent]) == LATEST
    assert taken(outside, local=True) == {"b.md": b"b"}


@pytest.mark.parametrize("local", [False, True])
def test_the_store_and_its_keys_are_never_a_source(folder, local):
    source = folder({"a.md": "a", "our [store]/id": "id", "etc/root": "key", "etc/viking.toml": "key", "etc/b.md": "b"})
    own = {"data": source / "our [store]", "root_key_file": source / "etc/root", "file": source / "etc/viking.toml"}
    (source / "alias").symlink_to(own["data"])
    settings = {name: str(path) for name, path in own.items()} | {"roots": [source], "local": local}
    assert list(taken(source, **settings)) == ["a.md", "etc/b.md"]
    for location in (*own.values(), source / "alias/id"):
        assert "cannot be imported" in denial(location, **settings)


def test_the_worker_of_an_encrypted_store_knows_its_key_file(folder, tmp_path):
    source = folder({"a.md": "a", "hex.txt": "ab" * 32})
    with Gateway(
        tmp_path / "store", import_roots=[str(source)], encryption={"key_file": str(source / "hex.txt")}
    ) as gateway:
        [client] = gateway.account("a", "u")
        assert [file.path for file in client.add_resource(source.as_uri()).meta.processed_files] == ["a.md"]


def test_a_watch_is_admitted_again_on_each_run(folder, tmp_path, root):
    def run(client):
        before = client.trigger_watch(to_uri=root).last_execution_time
        eventually(lambda: client.list_watches().tasks[0].last_execution_time != before)
        return client.list_watches().tasks[0].last_error, client.read(f"{root}/a.md")

    source, outside = folder({"a.md": "one"}, "open/d"), folder({"a.md": "secret"}, "outside")
    with SyncOpenViking(tmp_path / "store", embedder="static") as client:  # Before there were keys.
        client.add_resource(source, to=root, watch_interval=60)
    with Gateway(tmp_path / "store", import_roots=[str(source.parent)]) as gateway:
        client = gateway.client(gateway.root.admin_register_user("default", "default").user_key)
        (source / "a.md").write_text("two")
        assert run(client) == (None, "two")
        shutil.rmtree(source), source.symlink_to(outside)
        assert run(client) == (denial(outside), "two")


def test_a_bucket_must_be_below_a_root(tmp_path):
    top = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{top}/{path}": b"x" for path in ("open/a.md", "open/store/id", "open2/b.md")})
    settings = {"roots": [f"{top}/open/"], "data": f"{top}/open/store"}
    assert taken(f"{top}/open", **settings) == {"a.md": b"x"}
    for path in ("", "/open2", "/open/../open2", "/open/%2e%2e/open2", f"/open/a::{top}/open2", "/open//store/id"):
        assert denial(top + path, **settings)


@pytest.mark.parametrize("kept_in", ["helper", "netrc", "environment"])
def test_the_servers_login_is_for_its_roots_alone(repo, tmp_path, monkeypatch, kept_in):  # noqa: F811
    with forge(repo) as server:
        site, url = f"http://{server.host}", f"http://{server.host}/tides.git"
        if kept_in == "helper":
            git("config", "--global", "credential.helper", f"store --file {tmp_path}/saved")
            (tmp_path / "saved").write_text(f"http://me:{QUOTED}@{server.host}\n")
        elif kept_in == "netrc":
            monkeypatch.setenv("HOME", str(tmp_path))
            (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password s3cr3t/t0ken\n")
        else:
            for name, value in {"COUNT": "1", "KEY_0": "http.extraHeader"}.items():
                monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
            monkeypatch.setenv("GIT_CONFIG_VALUE_0", f"Authorization: {LOGINS[0]}")
        for location in (url, f"{site}/team/../tides.git", f"{site}/team/%2E%2e/tides.git"):
            with pytest.raises(InvalidArgument, match="credentials"):
                taken(location, [f"{site}/team", f"{site}/tide", "http://127.0.0.1"])
        assert {request.headers["Authorization"] for request in server.seen} == {None}
        assert taken(f"http://me:{QUOTED}@{server.host}/tides.git") == LATEST
        assert taken(url, [site]) == taken(f"git+{site}/tides", [url]) == LATEST


def test_the_servers_ssh_key_is_for_its_roots_alone(repo, ssh):  # noqa: F811
    for location in (f"git@localhost:{repo}", f"ssh://git@localhost{repo}", f"git@localhost:{repo}s/../tides"):
        assert "import_roots" in denial(location, [f"git@localhost:{repo}s", "git@localhost:"])
    assert not os.path.exists(ssh.with_name("arguments"))
    assert taken(f"git@localhost:{repo}", [f"git@localhost:{repo.parent}"]) == LATEST
