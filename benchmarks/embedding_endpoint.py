"""The configured embedder behind an OpenAI-compatible endpoint on loopback, so that a peer has the same model."""

import base64
import sys

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from viking_ray.config import load_config
from viking_ray.models.choosing import choose
from viking_ray.models.loading import load_embedder


def main(port: str, file: str, name: str) -> None:
    embedder = load_embedder(choose(load_config(file, name), None)[0])

    async def embeddings(request: Request) -> JSONResponse:
        body = await request.json()
        vectors = embedder.embed([body["input"]] if isinstance(body["input"], str) else body["input"])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
        packed = body.get("encoding_format") == "base64"
        encoded = (base64.b64encode(vector).decode() if packed else vector.tolist() for vector in vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        usage = {"prompt_tokens": 0, "total_tokens": 0}
        return JSONResponse({"object": "list", "model": name, "data": data, "usage": usage})

    app = Starlette(routes=[Route("/v1/embeddings", embeddings, methods=["POST"])])
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
