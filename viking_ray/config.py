"""The configuration: one TOML file, or OpenViking's ov.conf, under environment variables, under a command's options."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretBytes,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from viking_ray import limits, ovconf, uris
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.models.presets import resolve
from viking_ray.models.spec import BUILT_IN, SELF_HOSTED, Model, model_named
from viking_ray.parsing.text import text_of
from viking_ray.requests import Quota, Scale

# The self-hosted providers that can take each role.
ABLE = {
    "embedding": (*BUILT_IN, "transformers"),
    "llm": ("vllm", "transformers", "python"),
    "vision": ("vllm", "transformers", "python"),
    "rerank": ("transformers",),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Prompts(Section):
    """In place of the built-in instructions."""

    file: str = Field(default="", max_length=2000)
    directory: str = Field(default="", max_length=2000)
    image: str = Field(default="", max_length=2000)


class Ingest(Section):
    list_workers: int = Field(default=4, ge=1)
    parse_workers: int | None = Field(default=None, ge=1)  # By default, one for each CPU of the cluster.
    parse_seconds: float = Field(default=120, gt=0)
    parse_memory_mib: int = Field(default=4096, ge=256)
    patience_minutes: float = Field(default=30, ge=0)  # How long a job waits for a model that is down.


class Layout(Section):
    """How the shards are dealt to actors. `scale` changes it while serving."""

    shards: int = Field(default=1, ge=1, le=limits.GROUPS)
    shard_replicas: int = Field(default=1, ge=1, le=limits.REPLICAS)
    hot: dict[str, Annotated[int, Field(ge=0, le=limits.REPLICAS)]] = {}

    @field_validator("hot")
    @classmethod
    def _canonical(cls, hot: dict[str, int]) -> dict[str, int]:
        latest = {uris.show(Identity().resolve(uri)): count for uri, count in hot.items()}
        return {uri: count for uri, count in latest.items() if count}

    def changed(self, request: Scale) -> "Layout":
        hot = {uri: count for uri, count in self.hot.items() if uri not in request.hot} | request.hot
        return Layout.model_validate(self.model_dump() | request.model_dump(exclude_none=True) | {"hot": hot})


class Cluster(Layout):
    replicas: int = Field(default=1, ge=1)  # Of the gateway.
    max_replicas: int = Field(default=1, ge=1)  # Above `replicas`, Serve adds and removes them by the load.
    downscale_seconds: float = Field(default=300, ge=0)
    shard_size: int | None = Field(default=None, ge=1)  # By default, the store's.

    @property
    def most_replicas(self) -> int:
        return max(self.replicas, self.max_replicas)

    def layout(self) -> Layout:
        return Layout(shards=self.shards, shard_replicas=self.shard_replicas, hot=self.hot)


class Upkeep(Section):
    interval_seconds: float = Field(default=3600, gt=0, allow_inf_nan=False)  # Between two rounds of vacuum.
    grace_seconds: float = Field(default=600, ge=0, allow_inf_nan=False)  # How long a moved blob stays readable.


class Log(Section):
    access: bool = False  # A line for every request, and not only those that fail or are slow.
    slow_seconds: float = Field(default=10, gt=0)


class Encryption(Section):
    """Where the root key is."""

    key: SecretStr = SecretStr("")
    key_file: str = ""
    vault_key: str = ""  # In the transit engine.
    vault_mount: str = "transit"
    vault_address: str = ""
    vault_token: SecretStr = SecretStr("")
    kms_key: str = ""
    _store_key: SecretBytes | None = None

    @classmethod
    def unlocked(cls, store_key: SecretBytes) -> "Encryption":
        """What the other processes of a deployment get: the store's own key, and no way to the root key."""
        (made := cls.model_construct())._store_key = store_key
        return made

    @property
    def store_key(self) -> SecretBytes | None:
        return self._store_key

    @property
    def provider(self) -> str:
        return "vault" if self.vault_key else "kms" if self.kms_key else "local"

    @model_validator(mode="after")
    def _one_key(self) -> "Encryption":
        if sum(map(bool, (self.key, self.key_file, self.vault_key, self.kms_key, self.store_key))) != 1:
            raise ValueError("give exactly one of key, key_file, vault_key and kms_key (docs/encryption.md)")
        return self


Weight = Annotated[float, Field(ge=0, le=100)]


@dataclass(frozen=True)
class Ranking:
    """What each signal adds to a file's rank. Not a `Section`, which is slow to send with every query."""

    whole: Weight = 0.25  # The keywords of its whole text,
    names: Weight = 0.1  # of its path, headings and definitions,
    passage: Weight = 0.2  # and of its best passage.
    meaning: Weight = 0.8
    context: Weight = 0.1  # The most that a directory adds to a file below it.
    asides: Annotated[float, Field(ge=0, lt=1)] = 0.15  # The share of their rank that tests and changelogs lose.

    def __post_init__(self) -> None:
        if not (self.whole or self.names or self.passage or self.meaning):
            raise ValueError("nothing could be found. Give whole, names, passage or meaning a weight above 0")


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VIKING_RAY_", env_nested_delimiter="__", frozen=True)

    data: str = ""
    read_only: bool = False
    host: str = "127.0.0.1"
    port: int = Field(default=1933, ge=1, le=65534)
    root_key: SecretStr = SecretStr("")
    root_key_file: str = ""
    auth_mode: Literal["dev", "api_key", "trusted"] | None = None  # By default, api_key if there is a root key.
    quota: Quota = Quota()  # Of each account that has none of its own.
    import_roots: list[str] = []
    allow_private_networks: bool = False
    extract_memories: bool = True
    kept_searches: int = Field(default=50, ge=0, le=200)  # Of each user, by a server.
    metrics: bool = True
    log: Log = Log()
    embedding: Model | None = None  # By default, the store's.
    llm: Model | None = None
    vision: Model | None = None
    rerank: Model | None = None
    prompts: Prompts = Prompts()
    ranking: Ranking = Ranking()
    ingest: Ingest = Ingest()
    cluster: Cluster = Cluster()
    upkeep: Upkeep = Upkeep()
    encryption: Encryption | None = None
    file: str = ""  # Where this was read from.
    _key_file: str = ""  # It outlasts the unlocking of `encryption`.

    def model_post_init(self, _: Any, /) -> None:
        if self.encryption and self.encryption.key_file:
            self._key_file = os.path.abspath(os.path.expanduser(self.encryption.key_file))

    @property
    def own_paths(self) -> list[str]:
        """What no import may take."""
        return [path for path in (self.data, self.file, self.root_key_file, self._key_file) if path]

    @property
    def store(self) -> str:
        if not self.data:
            raise InvalidArgument("No store is named. Give --data, or set data in the configuration.")
        return self.data

    @property
    def exposed(self) -> bool:
        """Whether other machines can reach the server."""
        return self.host not in ("127.0.0.1", "localhost")

    @property
    def mode(self) -> str:
        """How a server knows its callers."""
        return self.auth_mode or ("api_key" if self.root_key or self.root_key_file else "dev")

    @field_validator(*ABLE)
    @classmethod
    def _resolve(cls, model: Model | None, info: ValidationInfo) -> Model | None:
        model, able = model and resolve(model), ABLE[str(info.field_name)]
        if model and model.provider in SELF_HOSTED and model.provider not in able:
            raise ValueError(f"{model.provider} cannot do this. Use an endpoint, or {' or '.join(able)}")
        if model and model.replicas and (model.hosted or info.field_name in ("llm", "vision")):
            raise ValueError("only a self-hosted embedder or reranker has replicas")
        return model

    @classmethod
    def settings_customise_sources(cls, _: Any, /, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:  # type: ignore[override]
        return sources["env_settings"], sources["init_settings"]


def load_config(file: str | None = None, embedder: str | None = None, **options: Any) -> Config:
    """No file is looked for: one that nobody named must not send anything to an endpoint."""
    file = file or os.environ.get("VIKING_RAY_CONFIG") or os.environ.get("OPENVIKING_CONFIG_FILE") or ""
    file = file and os.path.abspath(os.path.expanduser(file))
    config = parse_config(_read(Path(file)) | {"file": file} if file else {}, file)
    if embedder and not (config.embedding and config.embedding.name == embedder):
        options["embedding"] = resolve(model_named(embedder))
    return config.model_copy(update={name: value for name, value in options.items() if value is not None})


def load_encryption(file: str) -> Encryption:
    """A key file, or a configuration's [encryption]. The environment has no say, since it may name another key."""
    given = _read(Path(file)).get("encryption", {}) if file.lower().endswith((".toml", ".conf")) else {"key_file": file}
    try:
        return Encryption.model_validate(given)
    except ValidationError as error:
        raise InvalidArgument(f"The [encryption] of {file} is not valid. {_causes(error)}.") from None


def parse_config(given: dict[str, Any], source: str) -> Config:
    try:
        return Config(**given)
    except ValidationError as error:
        where = f"{source}, or a" if source else "A"
        raise InvalidArgument(
            f"{where} VIKING_RAY_ variable is not valid. {_causes(error)}. See docs/models.md."
        ) from None
    except SettingsError as error:
        raise InvalidArgument(f"A VIKING_RAY_ variable is not valid: {error}. See docs/models.md.") from None


def _causes(error: ValidationError) -> str:
    """Without the values, which may be secrets."""
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}".lstrip(": ") for each in error.errors())


def _read(file: Path) -> dict[str, Any]:
    try:
        text = text_of(file.read_bytes()) or ""
        return tomllib.loads(text) if file.suffix.lower() == ".toml" else ovconf.translate(text)
    except OSError as error:
        raise InvalidArgument(f"The configuration {file} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InvalidArgument(f"{file} is not valid: {error}. Ours is a .toml file; an ov.conf is JSON.") from None
