"""A prompt in the chat format that endpoints, vLLM and transformers share."""

import base64
import json
from typing import Any

from viking_ray.models.kinds import Prompt


def messages(prompt: Prompt, enforced: bool = False) -> list[dict[str, Any]]:
    """Unless the schema is sure to be `enforced`, the model is told of it."""
    system = encodable(prompt.system)
    if prompt.schema and not enforced:
        system += f"\n\nAnswer with JSON that fits this schema: {json.dumps(prompt.schema, ensure_ascii=False)}"
    user: Any = encodable(prompt.user)
    if prompt.image:
        user = [image_part(prompt.image), {"type": "text", "text": user}]
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": user}]


def image_part(image: bytes) -> dict[str, Any]:
    kind = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{base64.b64encode(image).decode()}"}}


def encodable(text: str) -> str:
    """JSON and file names can hold half a surrogate pair, on which a tokenizer fails its whole batch."""
    return text.encode(errors="replace").decode()
