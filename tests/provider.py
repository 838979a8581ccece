"""An OpenAI-compatible endpoint on loopback whose faults can be forced. Its vectors are the real static model's."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from viking_ray.models.loading import load_embedder
from viking_ray.models.spec import model_named


class Provider:
    """`fault(route, body)` may return a status, a chat's content or a whole response body, to answer with instead."""

    def __init__(self):
        self.calls, self.fault = [], lambda route, body: None
        self._embedder = load_embedder(model_named("static"))
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, answer = provider._answer(self.path.rsplit("/", 1)[1], body)
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def section(self, role, model="scripted", **fields):
        lines = {"model": model, "api_base": self.url, "retries": 1, **fields}
        return f"[{role}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for route, body in self.calls if route == "completions"]

    @property
    def inputs(self):
        return [body["input"] for route, body in self.calls if route == "embeddings"]

    def _answer(self, route, body):
        self.calls.append((route, body))
        if isinstance(forced := self.fault(route, body), int):
            return forced, {}
        if isinstance(forced, dict):
            return 200, forced
        if route == "embeddings":
            vectors = self._embedder.embed(body["input"])[:, : 64 if body["model"] == "narrow" else None]
            return 200, {"data": [{"index": n, "embedding": vector.tolist()} for n, vector in enumerate(vectors)]}
        if route == "rerank":
            return 200, {"results": [{"index": n, "relevance_score": score} for n, score in enumerate(forced)]}
        digest = hashlib.sha256(str(body["messages"][-1]).encode()).hexdigest()[:8]
        content = json.dumps({"abstract": f"Summary {digest}.", "overview": f"Points {digest}."})
        message = {"content": content if forced is None else forced}
        return 200, {"choices": [{"message": message}], "usage": {"prompt_tokens": 90, "completion_tokens": 10}}
