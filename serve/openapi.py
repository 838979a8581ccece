"""The OpenAPI document, made from the route table, the request classes and the engine's docstrings."""

from functools import cache
from typing import Any

from pydantic.json_schema import models_json_schema

import viking_ray
from viking_ray.engine import Engine, request_type
from viking_ray.routes import PREFIX, ROUTES, UPLOAD, changes_data, has_body, parameters_of

_RESPONSES = {
    "2XX": {"description": 'The result, in {"status": "ok", "result": ...}.'},
    "default": {"description": '{"status": "error", "error": {"code", "message", "details"}}'},
}
_FILE = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}


@cache
def describe_api() -> dict[str, Any]:
    models = [(request_type(name), "validation") for name in ROUTES]
    _, definitions = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    schemas = definitions["$defs"]
    paths = {
        "/health": {"get": _operation("health", "Whether the gateway answers.", "system")},
        "/ready": {"get": _operation("ready", "Whether storage, the shards and the model work.", "system")},
        PREFIX + UPLOAD: {"post": _operation("upload", "Upload a file or a zip, to add it next.", "resources")},
    }
    paths[PREFIX + UPLOAD]["post"]["requestBody"] = {"content": {"multipart/form-data": {"schema": _FILE}}}
    for name, (method, route) in ROUTES.items():
        operation = _operation(name, getattr(Engine, name).__doc__, route.split("/")[0])
        schema = schemas[request_type(name).__name__]
        in_path, required = parameters_of(route), schema.get("required", ())
        fields = {name: field for name, field in schema["properties"].items() if name not in in_path}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": schema["properties"][name]} for name in in_path
        ]
        if not has_body(name):
            operation["parameters"] += [
                {"name": k, "in": "query", "required": k in required, "schema": v} for k, v in fields.items()
            ]
        elif fields:
            body = schema | {"properties": fields, "required": [name for name in required if name in fields]}
            if changes_data(name):
                body["additionalProperties"] = False
            operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
        paths.setdefault(PREFIX + route, {})[method.lower()] = operation
    info = {"title": "viking-ray", "version": viking_ray.__version__}
    components = {
        "schemas": schemas,
        "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}},
    }
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components, "security": [{"key": []}, {}]}


def _operation(name: str, summary: str, tag: str) -> dict[str, Any]:
    return {"operationId": name, "summary": summary, "tags": [tag], "responses": _RESPONSES}
