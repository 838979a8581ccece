"""The configuration, in our form and in OpenViking's."""

from pathlib import Path

import pytest
from viking_ray.actors.sizing import size

from viking_ray.config import Config, load_config
from viking_ray.errors import InvalidArgument, Unimplemented

CONFIGS = Path(__file__).parent.parent / "configs"
OV_CONF = """{
  // As published examples are.
  "server": {"host": "127.0.0.1", "port": 1934, "root_api_key": "root-secret"},
  "storage": {"workspace": "/srv/ov", "vectordb": {"backend": "local"}},
  "embedding": {"max_concurrent": 3, "dense": {
    "provider": "volcengine", "model": "doubao-embedding-vision-250615", "api_key": "${ARK}",
    "dimension": 1024, "input": "multimodal", },},
  "vlm": {"model": "gpt-4o-mini", "api_key": "llm-secret", "temperature": 0, "extra_headers": {"X-Team": "a"}},
  "rerank": {},
}"""


def test_the_environment_is_over_the_file_and_an_option_over_both(tmp_path, monkeypatch):
    (file := tmp_path / "a.toml").write_text('data = "a"\nport = 1\n[llm]\nprovider = "vllm"\nmodel = "m"', "utf-16")
    monkeypatch.setenv("VIKING_RAY_CONFIG", str(file))
    monkeypatch.setenv("VIKING_RAY_PORT", "2")
    monkeypatch.setenv("VIKING_RAY_DATA", "b")
    monkeypatch.setenv("VIKING_RAY_LLM__WORKERS", "3")
    config = load_config(embedder="static", data="c")
    assert (config.data, config.port, config.llm.name, config.llm.workers) == ("c", 2, "vllm:m", 3)
    assert config.embedding.name == "static"


def test_an_ov_conf_works_as_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ARK", "ark-secret")
    (tmp_path / "ov.conf").write_text(OV_CONF)
    config = load_config(str(tmp_path / "ov.conf"))
    assert (config.data, config.port, config.rerank) == ("/srv/ov/viking-ray", 1934, None)
    embedding = config.embedding
    assert (embedding.dimensions, embedding.multimodal, embedding.concurrency) == (1024, True, 3)
    assert embedding.api_key.get_secret_value() == "ark-secret"
    assert (config.llm.provider, config.llm.options, config.vision) == ("openai", {"temperature": 0}, config.llm)
    assert "storage.vectordb.backend" in caplog.text and "secret" not in caplog.text + repr(config)
    monkeypatch.delenv("ARK")
    with pytest.raises(InvalidArgument, match="api_key names a variable that is not set"):
        load_config(str(tmp_path / "ov.conf"))


def test_an_ov_confs_encryption_is_taken_or_refused_and_never_dropped(tmp_path):
    def translated(settings):
        (tmp_path / "ov.conf").write_text(f"{{encryption: {{{settings}}}}}")
        return load_config(str(tmp_path / "ov.conf")).encryption

    assert translated("enabled: false, local: {key_file: 'k'}") is None
    assert translated("enabled: true").key_file == "~/.openviking/master.key"
    assert translated("enabled: true, provider: 'local', local: {key_file: 'k'}").key_file == "k"
    vault = translated("enabled: true, provider: 'vault', local: {key_file: 'k'}, vault: {address: 'a', token: 'hvs'}")
    assert (vault.vault_key, vault.vault_address, vault.vault_token.get_secret_value()) == (
        "openviking-root-key",
        "a",
        "hvs",
    )
    with pytest.raises(Unimplemented, match="volcengine_kms"):
        translated("enabled: true, provider: 'volcengine_kms'")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "prot"),
        ('[llm]\nmodel = "m"\nprovider = "vllm"\napikey = "secret"', "llm.apikey"),
        ('[embedding]\nprovider = "vllm"\nmodel = "m"', "vllm cannot do this"),
        ('[llm]\nmodel = "gpt-4o"', "OPENAI_API_KEY"),
        ("data = ", "line 1|end of document"),
    ],
)
def test_a_mistake_is_named_and_no_value_shown(tmp_path, monkeypatch, text, message):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InvalidArgument, match=message) as raised:
        load_config(str(tmp_path / "a.toml"))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("name", ["laptop", "hosted", "one-gpu", "gpu-cluster"])
def test_the_ready_ones_are_valid(name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    assert load_config(str(CONFIGS / f"{name}.toml")).data


@pytest.mark.parametrize(
    ("gpus", "llm", "expected"),
    [
        (0, {}, [(1, 0), (1, 0)]),
        (1, {}, [(1, 0.1), (1, 0.9)]),
        (4, {}, [(1, 1), (3, 1)]),
        (8, {"gpus": 2}, [(1, 1), (3, 2)]),
        (8, {"options": {"tensor_parallel_size": 4}}, [(1, 1), (1, 4)]),
        (8, {"workers": 2}, [(1, 1), (2, 1)]),
    ],
)
def test_how_gpus_are_shared(gpus, llm, expected):
    config = Config(embedding={"provider": "transformers", "model": "e"}, llm={"provider": "vllm", "model": "m", **llm})
    assert [size(config, spec, gpus, 16) for spec in (config.embedding, config.llm)] == expected
    alone = Config(embedding={"provider": "minilm"}, llm={"provider": "vllm", "model": "m"})
    assert [size(alone, spec, gpus, 16)[0] for spec in (alone.embedding, alone.llm)] == [16, gpus or 1]
