"""Health, the model list, LoRA adapters and the cache reset."""

import msgspec
from aiohttp import web

from sim.pod.backend import BACKEND
from sim.pod.wire import VERSION, ApiError, json_reply, read_body

routes = web.RouteTableDef()


class _Unload(msgspec.Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str


@routes.get("/health")
@routes.get("/ping")
async def health(_: web.Request) -> web.Response:
    return web.Response()


@routes.get("/version")
async def version(_: web.Request) -> web.Response:
    return json_reply({"version": VERSION})


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    base = backend.config.model
    shared = {"object": "model", "created": int(backend.started_at), "owned_by": "vllm", "permission": []}
    cards = [{"id": base, **shared, "root": base, "parent": None, "max_model_len": backend.max_model_len}]
    for name, path in backend.adapters.items():
        cards.append({"id": name, **shared, "root": path, "parent": base, "max_model_len": None})
    return json_reply({"object": "list", "data": cards})


@routes.post("/v1/load_lora_adapter")
async def load_adapter(request: web.Request) -> web.Response:
    body, adapters = await read_body(request, _Load), request.app[BACKEND].adapters
    if body.lora_name in adapters:
        raise ApiError(
            f"The lora adapter '{body.lora_name}' has already been loaded.", kind="InvalidUserInput"
        )
    adapters[body.lora_name] = body.lora_path
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@routes.post("/v1/unload_lora_adapter")
async def unload_adapter(request: web.Request) -> web.Response:
    name = (await read_body(request, _Unload)).lora_name
    if request.app[BACKEND].adapters.pop(name, None) is None:
        raise ApiError(f"The lora adapter '{name}' cannot be found.", status=404, kind="NotFoundError")
    return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: web.Request) -> web.Response:
    outcomes = [engine.reset_cache() for engine in request.app[BACKEND].engines]
    return json_reply({"success": all(outcomes)})
