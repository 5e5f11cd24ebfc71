"""Routes that give a request's token ids and run nothing."""

from aiohttp import web

from sim.pod.backend import BACKEND
from sim.pod.completions import ChatBody, CompletionBody
from sim.pod.messages import MessagesBody
from sim.pod.responses import ResponsesBody
from sim.pod.wire import Json, json_reply, read_body, reply_id

routes = web.RouteTableDef()
_Renderable = CompletionBody | ChatBody | MessagesBody | ResponsesBody
_CHAT_BODIES: dict[str, type[_Renderable]] = {
    "chat/completions": ChatBody,
    "messages": MessagesBody,
    "responses": ResponsesBody,
}


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    is_chat = "messages" in await read_body(request, Json)
    body = await read_body(request, ChatBody) if is_chat else await read_body(request, CompletionBody)
    tokens = [token for prompt in _render(request, body) for token in prompt["token_ids"]]
    limit = request.app[BACKEND].max_model_len
    return json_reply({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None})


@routes.post("/v1/completions/render")
async def render_completion(request: web.Request) -> web.Response:
    return json_reply(_render(request, await read_body(request, CompletionBody)))


@routes.post("/v1/{api:chat/completions|messages|responses}/render")
async def render_chat(request: web.Request) -> web.Response:
    return json_reply(_render(request, await read_body(request, _CHAT_BODIES[request.match_info["api"]]))[0])


def _render(request: web.Request, body: _Renderable) -> list[Json]:
    max_tokens = body.max_output_tokens if isinstance(body, ResponsesBody) else body.max_tokens
    shared = {
        "request_id": reply_id(request, "cmpl-" if isinstance(body, CompletionBody) else "chatcmpl-"),
        "features": None,
        "sampling_params": {"max_tokens": max_tokens},
        "model": request.app[BACKEND].model_name(body.model),
        "stream": bool(body.stream),
        "cache_salt": body.cache_salt,
        "priority": 0,
    }
    return [{**shared, "token_ids": prompt.tolist()} for prompt in body.prompts()]
