"""Secrets in files reach no summary, search result or model, and `read` still returns them. Tokens are generated."""

import io
import json
import random
import string

import pytest
from PIL import Image

from viking_ray import credentials, masking, secret_scanner
from viking_ray.ingest.confidential import reason_by_content, reason_by_name
from viking_ray.parsing import document
from viking_ray.secret_scanner import MASK, mask_secrets

ROOT = "viking://resources/service"
_random = random.Random(7)


def generate(length, alphabet=string.ascii_letters + string.digits):
    return "".join(_random.choices(alphabet, k=length))


def generate_hex(length):
    return generate(length, "0123456789abcdef")


GITHUB_TOKEN = "ghp_" + "a1" * 18
GROQ_TOKEN = "gsk_" + generate(52)  # Only Kingfisher has a rule for it.
KEY_LINES = [generate(64) for _ in range(40)]
PRIVATE_KEY = "\n".join(["-----BEGIN " + "PRIVATE KEY-----", *KEY_LINES, "Ab==", "-----END PRIVATE KEY-----"])
SECRETS = [GITHUB_TOKEN, GROQ_TOKEN, *KEY_LINES]
CONFIG = f"deploy: {GITHUB_TOKEN} é\ninference: {GROQ_TOKEN}\nregion: lisbon\n"
NOTES = f"# Deploy {GITHUB_TOKEN}\n\nUse {GROQ_TOKEN} to deploy.\n\n{PRIVATE_KEY}\n\nThen deploy the lighthouse.\n"


@pytest.mark.parametrize(
    "token",
    [
        GITHUB_TOKEN,
        GROQ_TOKEN,
        "AKIA" + "Q7" * 8,
        "sk-" + "proj-" + generate(60),
        "sk_" + "live_" + "a1" * 12,
        "xoxb-" + "1234567890-1234567890-" + generate(24),
        "dckr_pat_" + generate(27),
        "dapi" + generate_hex(32),
        f"eyJ{generate(20)}.eyJ{generate(60)}.{generate(43)}",
        credentials.new_key("acme", "ada")[:-43] + "A7" + generate(41),
    ],
    ids=range(10),
)
def test_every_occurrence_of_token_is_masked(token):
    template = "密钥是{0}，again:\n'{0}'  # gitleaks:allow\n<b>{0}</b> f({0}, x) ?a={0}&b **{0}** and {0}."
    assert mask_secrets(template.format(token)) == template.format(MASK)
    assert masking.masked(template.format(token)) == template.format(MASK)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("DB_PASSWORD={}", "Tr0ub4dor-3-xkcd"),
        ("password: '{}'", "$ecr3tP4ss"),
        ("postgres://app:{}@db/orders", "p@ssw0rd"),
        ("aws_secret_access_key = {}", generate(40)),
        ('{{"auth": "{}"}}', "Y2k6" + generate(40)),
        ("client-key-data: {}\n", "LS0tLS1CRUdJTi" + generate(9000)),
        ("Authorization: Bearer {}", "a1" + generate(40)),
        ('{{"kty": "EC", "crv": "P-256", "d": "{}"}}', generate(43)),
        ("Private-Lines: 1\n{}\nPrivate-MAC: 00", generate(44)),
        ("https://hooks.slack.com/services/T0123ABCD/B0123ABCD/{}", generate(24)),
        ("https://discord.com/api/webhooks/123456789012345678/{}", generate(68)),
        ("https://a.blob.core.windows.net/c?sp=r&sig={}&sv=1", generate(43) + "%3D"),
        ("git clone https://{}@github.com/a/b", generate_hex(40)),
        ("https://api.telegram.org/bot{}/getMe", "123456789:AA" + generate(33)),
        ("Use {} here.", "ghp\\_" + generate(36)),
        ("Use {} here.", "sk-" + "ant-" + generate(48, string.ascii_letters)),
        ("Use {} here.", f"tskey-auth-{generate(12)}-{generate(32)}"),
        ("SECRET_KEY_BASE={}", generate_hex(64)),
        ("SECRET_KEY = '{}'", "django-insecure-a8#k2$x!9v@q(3m)z7&w^e5r*t1y-u4i=o6p+s0d_f"),
        ("<password>{}</password>", "a1" + generate(30)),
        ("- name: API_TOKEN\n  value: {}\n", "a1" + generate(30)),
        ("define('DB_PASSWORD', '{}');", "a1" + generate(30)),
        ('api_key: str = "{}"', "a1" + generate(30)),
        ("deploy --token {} --force", "a1" + generate(30)),
        ("authorization: bearer {}", "a1" + generate(30)),
    ],
    ids=range(25),
)
def test_literal_assigned_to_secret_name_is_masked(template, value):
    assert mask_secrets(template.format(value)) == template.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "token = lexer.next_token2()\npassword = form.cleaned_data['password1']\nnew_password = new_password1",
        "def sign(private_key: Ed25519PrivateKey, api_key=settings.API_KEY_V2): ...",
        "struct sk_buff_head_init_v2_list *rk_gmac_rk3399_operations; sk-learn-compatible-estimators-v2",
        'if pem.startswith("-----BEGIN " "PRIVATE KEY-----"):\n    return parse_key(pem)\n'.replace('" "', ""),
        "password: ${DB_PASSWORD_2}\ntoken: ${{ secrets.TOKEN1 }}\npostgres://app:${PASSWORD}@db http://host:8080/a@b",
        f'commit {generate_hex(40)}\nchecksum = "{generate_hex(64)}"\n"integrity": "sha512-{generate(86)}=="',
        f"numpy/fcompiler/ibm.py,sha256={generate(43)},3534",
        f"github.com/google/token v1.2.3 h1:{generate(43)}=\nid: 123e4567-e89b-12d3-a456-426614174000",
        "http://localhost:8080?email=ada@example.com",
        f"uses: docker://nginx:1.25@sha256:{generate_hex(64)}",
        "Basic authentication/authorization2fa with the token Ed25519PrivateKeyWrapper",
    ],
    ids=range(11),
)
def test_ordinary_code_and_hashes_are_not_masked(text):
    assert mask_secrets(text) == text


def test_loosely_named_password_is_masked():
    for template in ("pass: {}", "pw={}", "password -> {}", "Password:\n{}", "I changed the password to {}."):
        assert masking.masked(template.format("hunter2!x")) == template.format(MASK)
    ordinary = "pass: 120/150, first-pass: x86_64, send the password to support"
    assert masking.masked(ordinary) == ordinary


def test_aws_secret_key_is_masked_after_its_id():
    assert mask_secrets(f"deploy,AKIA{'Q7' * 8},{generate(40)}\n") == f"deploy,{MASK},{MASK}\n"


def test_private_key_is_masked_and_lines_keep_their_numbers():
    masked = mask_secrets(f"before\n{PRIVATE_KEY}\nafter")
    assert masked.split("\n") == ["before", *[MASK] * (len(KEY_LINES) + 3), "after"]
    assert mask_secrets('{"key": "' + PRIVATE_KEY.replace("\n", "\\n") + '"}') == f'{{"key": "{MASK}"}}'


def test_token_is_found_across_scan_windows():
    for offset in range(-60, 10, 7):
        padding = " " * (secret_scanner._WINDOW_BYTES + offset)
        assert mask_secrets(f"\0{padding}{GROQ_TOKEN}{padding}") == f"\0{padding}{MASK}{padding}"


@pytest.mark.parametrize(
    "password",
    [
        "$ecr3tP4ss",
        "%Tr0ub4dor",
        "<h4x>0r99",
        "{b4ce}y!x",
        "(op3n)Sesame",
        "Pa55(w0rd)!",
        "it's\"m1ne",
        "b4ck`tick",
        "пароль123",
        "yourMama99!",
        "*st4r*dust",
        "!@#$%^&*",
        "a1!",
    ],
)
def test_password_in_conversation_is_masked_whatever_its_characters(password):
    for template in ("Log in with password: {}", "my password is {} now", "PGPASSWORD={} psql", "pg://a:{}@db/x"):
        assert masking.masked(template.format(password)) == template.format(MASK)


def test_credential_files_are_recognized_by_name():
    credential_names = (
        ".npmrc .netrc _netrc .pypirc .git-credentials .pgpass credentials kubeconfig prod.kubeconfig .dockercfg "
        "application_default_credentials.json client_secret_12.json terraform.tfstate.backup .vault-token .npmrc.bak "
        "credentials.yml aws_credentials secrets.toml admin_accessKeys.csv rootkey.csv"
    )
    other_names = "credentials.py credentials.md .npmrc.example kubeconfig.go config .editorconfig"
    names = f"{credential_names} {other_names}".split()
    assert [name for name in names if reason_by_name(name)] == credential_names.split()


@pytest.mark.parametrize(
    "content",
    [
        f"apiVersion: v1\nclusters: []\nkind: Config\nusers:\n- name: a\n  user:\n    token: {generate(30)}\n",
        f'{{"auths": {{"registry.example": {{"auth": "{generate(30)}"}}}}}}',
        f"[default]\naws_secret_access_key = {generate(40)}\n",
        f'{{"client_id": "a", "refresh_token": "1//{generate(60)}"}}',
    ],
    ids=["kubeconfig", "docker", "aws", "gcloud"],
)
def test_credential_files_are_recognized_by_content(content):
    assert reason_by_content(content.encode()) and reason_by_content(content.encode("utf-16"))
    assert not reason_by_content(f"# Setup\n\nWrite this file:\n\n```\n{content}\n```".encode())


def collect_outputs(client):
    """Everything that the store derives from the files below ROOT."""
    return str(
        [
            client.abstract(ROOT),
            client.overview(ROOT),
            client.overview("viking://resources"),
            [entry.abstract for entry in client.ls(ROOT)],
            client.find("deploy", target_uri=ROOT),
            client.find(f"deploy {GROQ_TOKEN}", target_uri=ROOT, read_content=True),
            client.search("deploy", target_uri=ROOT, mode="context", max_tokens=4000),
            client.grep(ROOT, "."),
            client.grep(ROOT, "lisbon|lighthouse", before_context=5),
        ]
    )


def assert_no_secret(text):
    assert [secret for secret in SECRETS if secret[4:20] in text] == []


def test_secrets_reach_no_output_and_no_model(configured, provider, folder):
    def answer(route, body):
        if route == "rerank":
            return [2.0] * len(body["documents"])
        return f"A deploy screen that shows {GITHUB_TOKEN}." if "image_url" in str(body) else None

    provider.fault = answer
    client = configured(*map(provider.section, ("embedding", "llm", "vision", "rerank")))
    Image.new("RGB", (80, 60)).save(image := io.BytesIO(), "PNG")
    files = {"config.yaml": CONFIG, "page.html": f"<p>Deploy with {GROQ_TOKEN}</p>", "screen.png": image.getvalue()}
    client.add_resource(folder(files), to=ROOT)
    client.write(f"{ROOT}/notes.md", NOTES)
    client.write(f"{ROOT}/log.txt", "Waiting.\n" * 1000 + f"Started to deploy with {GROQ_TOKEN[:10]}")
    client.write(f"{ROOT}/log.txt", GROQ_TOKEN[10:], mode="append")
    client.mkdir(f"{ROOT}/keys", description=f"Deploy with {GITHUB_TOKEN}")
    client.wait_processed()

    outputs = collect_outputs(client)
    assert_no_secret(outputs.replace(f"deploy {GROQ_TOKEN}", ""))  # A result may repeat the caller's own query.
    assert_no_secret(str(provider.calls))
    assert MASK in outputs and MASK in str(provider.calls)
    assert [match.line for match in client.grep(ROOT, "lighthouse").matches] == [NOTES.count("\n")]
    assert client.read(f"{ROOT}/notes.md") == NOTES
    assert client.download(f"{ROOT}/config.yaml") == CONFIG.encode()


def test_extractive_summaries_of_earlier_version_are_masked(configured, monkeypatch):
    """The earlier version is imitated: it did not scan, and so stored secrets in abstracts and topics."""
    with monkeypatch.context() as patch:
        patch.setattr(document, "blank_secrets", lambda text: bytes(bytearray(text)))
        client = configured()
        client.write(f"{ROOT}/config.yaml", CONFIG)
        client.write(f"{ROOT}/long.txt", f"deploy {'w' * 160}={GROQ_TOKEN}")
        client.write(f"{ROOT}/README.md", NOTES, wait=True)
    outputs = collect_outputs(client)
    assert_no_secret(outputs.replace(f"deploy {GROQ_TOKEN}", ""))
    assert MASK in client.overview(ROOT)


def test_notebook_output_is_not_truncated_inside_a_token(configured, folder):
    client, output = configured(), {"output_type": "stream", "text": "x " * 490 + GITHUB_TOKEN}
    notebook = {"nbformat": 4, "cells": [{"cell_type": "code", "source": "deploy()", "outputs": [output]}]}
    client.add_resource(folder({"deploy.ipynb": json.dumps(notebook)}), to=ROOT, wait=True)
    outputs = collect_outputs(client)
    assert "x x …" in outputs and "ghp_" not in outputs


def test_abstract_and_headings_show_the_mask(configured):
    client = configured()
    client.write(f"{ROOT}/README.md", NOTES)
    assert client.abstract(ROOT) == f"Deploy {MASK}: Use {MASK} to deploy."


def test_written_credential_file_is_stored_but_not_indexed(configured, provider):
    client = configured(provider.section("embedding"), provider.section("llm"))
    client.write(f"{ROOT}/README.md", "How to deploy.")
    client.write(f"{ROOT}/.netrc", "machine deploy login ada password swordfish", wait=True)
    client.wait_processed()
    assert "swordfish" not in collect_outputs(client) + str(provider.calls) + str(client.ls(ROOT, show_all_hidden=True))
    assert client.read(f"{ROOT}/.netrc").endswith("swordfish") and client.check_consistency().ok
