"""Where each provider is, and how it departs from OpenAI's API. docs/providers.md gives the sources."""

import os
import re
from typing import Literal, NamedTuple

import httpx
from pydantic import SecretStr

from viking_ray.errors import InvalidArgument
from viking_ray.models.spec import BUILT_IN, SELF_HOSTED, Model

GENERIC = "openai-compatible"


class Preset(NamedTuple):
    api_base: str = ""  # Empty: there is no fixed host.
    key_variable: str = ""
    names: str = ""  # Matches the model names that are plainly this provider's.
    limit: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: float | None = 0  # None where 0 is not allowed.
    json: Literal["json_schema", "json_object", ""] = "json_schema"
    embeddings: Literal["openai", "volcengine", "jina", "minimax", ""] = "openai"  # The shape of a request.
    largest_batch: int = 2048
    multimodal: str = ""  # Matches the embedding models that take images. Empty: we know no way to send one.
    rerank: Literal["cohere", "dashscope", ""] = ""
    context_tokens: int | None = None  # The server's default context size, if it is below that of Model.
    truncates_prompts: bool = False  # The server may drop part of a long prompt and still answer 200.
    spent: str = "insufficient_quota|exceeded_current_quota|insufficient.balance|credit balance is too low|余额不足"


PRESETS = {
    "openai": Preset(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        r"gpt-\d|o\d(-|$)|text-embedding-(3|ada)-",
        limit="max_completion_tokens",
    ),
    "azure": Preset("", "AZURE_OPENAI_API_KEY", limit="max_completion_tokens"),
    "volcengine": Preset(
        "https://ark.cn-beijing.volces.com/api/v3",
        "ARK_API_KEY",
        r"doubao-|ep-\d{8}",
        embeddings="volcengine",
        largest_batch=256,
        multimodal="vision",
    ),
    "anthropic": Preset("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", "claude-", json="", embeddings=""),
    "gemini": Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", "gemini-", largest_batch=100
    ),
    "deepseek": Preset("https://api.deepseek.com", "DEEPSEEK_API_KEY", "deepseek-", json="json_object", embeddings=""),
    "moonshot": Preset(
        "https://api.moonshot.ai/v1",
        "MOONSHOT_API_KEY",
        "kimi-|moonshot-",
        temperature=None,
        json="json_object",
        embeddings="",
    ),
    "zhipu": Preset(
        "https://open.bigmodel.cn/api/paas/v4",
        "ZHIPUAI_API_KEY",
        r"glm-|embedding-\d$",
        temperature=None,
        json="json_object",
        largest_batch=64,
        rerank="cohere",
    ),
    "dashscope": Preset(
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "DASHSCOPE_API_KEY",
        r"qwen[\d.]*-(vl-)?(max|plus|turbo|flash|long|rerank$)|text-embedding-v\d|gte-rerank",
        json="json_object",
        largest_batch=10,
        rerank="dashscope",
        spent="arrearage",  # Its insufficient_quota is a limit per minute.
    ),
    "minimax": Preset(
        "https://api.minimax.io/v1",
        "MINIMAX_API_KEY",
        "minimax-|embo-",
        limit="max_completion_tokens",
        temperature=None,
        json="",
        embeddings="minimax",
        largest_batch=32,
    ),
    "jina": Preset(
        "https://api.jina.ai/v1",
        "JINA_API_KEY",
        "jina-",
        embeddings="jina",
        multimodal="clip|embeddings-v4",
        rerank="cohere",
    ),
    "ollama": Preset("http://127.0.0.1:11434/v1", context_tokens=4096, truncates_prompts=True),
    "vllm-server": Preset("", "VLLM_API_KEY", rerank="cohere"),
    "litellm": Preset("", "LITELLM_API_KEY", rerank="cohere", truncates_prompts=True),
    GENERIC: Preset(rerank="cohere", truncates_prompts=True),
}
_ALIASES = {
    "doubao": "volcengine",
    "ark": "volcengine",
    "azure-openai": "azure",
    "claude": "anthropic",
    "google": "gemini",
    "kimi": "moonshot",
    "glm": "zhipu",
    "zhipuai": "zhipu",
    "qwen": "dashscope",
}


def resolve(model: Model) -> Model:
    """The model with its provider, address and key filled in."""
    provider = _provider(model)
    if provider not in BUILT_IN and not model.model.strip():
        raise InvalidArgument(f"The provider {provider} is given without a model. Set model to its name.")
    if provider in SELF_HOSTED:
        return model.model_copy(update={"provider": provider})

    preset = PRESETS[provider]
    base = (model.api_base.strip() or preset.api_base).rstrip("/")
    if not base:
        raise InvalidArgument(f"{provider} has no fixed address. Set api_base to that of your endpoint.")
    if _parse(base).path == "/" and provider in ("ollama", "vllm-server"):
        base += "/v1"
    at_home = _is_home(base, preset)
    key = model.api_key.get_secret_value().strip()
    if not key and preset.key_variable and (at_home or not preset.api_base):
        key = os.environ.get(preset.key_variable, "").strip()
    if not key and preset.key_variable and at_home and not model.headers:
        raise InvalidArgument(f"{provider}:{model.model} needs a key. Set {preset.key_variable}, or api_key.")
    sent = "".join([key, *model.headers, *(value.get_secret_value() for value in model.headers.values())])
    if not (sent.isascii() and sent.isprintable()):
        raise InvalidArgument(f"The key or a header for {provider} has a character that HTTP forbids. Copy it again.")
    update: dict[str, object] = {"provider": provider, "api_base": base, "api_key": SecretStr(key)}
    if preset.context_tokens and "context_tokens" not in model.model_fields_set:
        update["context_tokens"] = preset.context_tokens
    return model.model_copy(update=update)


def preset_of(model: Model) -> Preset:
    """For a resolved model. `openai` at another address usually means some server that imitates it."""
    preset = PRESETS[model.provider]
    return PRESETS[GENERIC] if model.provider == "openai" and not _is_home(model.api_base, preset) else preset


def _provider(model: Model) -> str:
    given, base = model.provider.strip().lower().replace("_", "-"), model.api_base.strip()
    given = "vllm-server" if given == "vllm" and base else _ALIASES.get(given, given)
    if given in PRESETS or given in SELF_HOSTED:
        return given
    if base:  # The address outweighs the name: anyone can serve a model called deepseek-r1.
        return next((name for name, preset in PRESETS.items() if _is_home(base, preset)), GENERIC)
    if not given and not re.search("[/:]", model.model):  # Those mark a name on the hub or in Ollama.
        for name, preset in PRESETS.items():
            if preset.names and re.match(preset.names, model.model.lower()):
                return name
    cause = f"There is no provider '{given}'" if given else f"The name '{model.model}' does not say whose model it is"
    raise InvalidArgument(
        f"{cause}. Set provider to one of {', '.join([*SELF_HOSTED, *PRESETS])}, "
        "or api_base to an OpenAI-compatible endpoint."
    )


def _is_home(base: str, preset: Preset) -> bool:
    url, home = _parse(base), httpx.URL(preset.api_base)
    return (url.scheme, url.netloc) == (home.scheme, home.netloc)


def _parse(base: str) -> httpx.URL:
    """An address is shown in errors and logs, so it may hold no secret; one that might is not repeated here."""
    try:
        url = httpx.URL(base)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise InvalidArgument(
            "api_base must look like https://HOST/PATH, with no password or query. "
            "Put those in api_key, headers or api_version."
        )
    return url
