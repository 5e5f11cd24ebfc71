"""OpenAI's Responses, with the store that VLLM_ENABLE_RESPONSES_API_STORE turns on."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator

from aiohttp import web
from cachetools import LRUCache

from sim.pod.backend import BACKEND
from sim.pod.live import Job
from sim.pod.template import Message, render_chat
from sim.pod.tokenizer import Tokens, spell, tokenize
from sim.pod.wire import (
    ApiError,
    GenerationBody,
    Json,
    Positive,
    json_reply,
    named_event,
    read_body,
    stream_reply,
)

routes = web.RouteTableDef()


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | list[Message]
    instructions: str | None = None
    tools: list[Message] | None = None
    max_output_tokens: Positive | None = None
    previous_response_id: str | None = None
    store: bool | None = True
    background: bool | None = False

    def conversation(self) -> list[Message]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def prompts(self) -> list[Tokens]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [tokenize(render_chat([*system, *self.conversation()], self.tools))]


class _Response:
    def __init__(self, body: ResponsesBody, model: str) -> None:
        self.conversation = body.conversation()
        self.task: asyncio.Task[None] | None = None
        self.item: Json = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant"}
        self.body: Json = {
            "id": f"resp_{secrets.token_hex(8)}",
            "created_at": int(time.time()),
            "incomplete_details": None,
            "instructions": body.instructions,
            "model": model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto" if body.tools else "none",
            "tools": body.tools or [],
            "background": bool(body.background),
            "max_output_tokens": body.max_output_tokens,
            "previous_response_id": body.previous_response_id,
            "status": "queued" if body.background else "in_progress",
            "usage": None,
        }

    async def run(self, job: Job) -> None:
        with job:
            await job.finish()
        self._complete(job)

    async def events(self, job: Job) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def event(name: str, **fields: object) -> bytes:
            return named_event(f"response.{name}", **fields, sequence_number=next(numbers))

        # These two do not wait for the prefill.
        yield event("created", response=self.body) + event("in_progress", response=self.body)
        place = {"item_id": self.item["id"], "output_index": 0, "content_index": 0}
        empty = {**self.item, "content": [], "status": "in_progress"}
        opening = event("output_item.added", item=empty, output_index=0)
        opening += event("content_part.added", part=_text_part(""), **place)
        async for _, new in job.progress():
            words = spell(job.sequences[0].output[new.start : new.stop])
            yield opening + b"".join(event("output_text.delta", delta=w, logprobs=[], **place) for w in words)
            opening = b""
        self._complete(job)
        part = self.item["content"][0]
        yield (
            event("output_text.done", text=part["text"], logprobs=[], **place)
            + event("content_part.done", part=part, **place)
            + event("output_item.done", item=self.item, output_index=0)
            + event("completed", response=self.body)
        )

    def _complete(self, job: Job) -> None:
        sequence = job.sequences[0]
        self.item |= {"content": [_text_part(sequence.text)], "status": "completed"}
        # Unlike the other APIs, this one reports cached tokens whatever the server's flags.
        details = {"cached_tokens": job.cached_tokens, "cache_write_tokens": job.newly_cached_tokens}
        usage = {
            "input_tokens": len(sequence.prompt),
            "input_tokens_details": details,
            "output_tokens": job.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": len(sequence.prompt) + job.output_tokens,
        }
        self.body |= {"output": [self.item], "status": "completed", "usage": usage}
        if sequence.finish_reason == "length":
            self.body |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


class Store(LRUCache[str, _Response]):
    def __init__(self) -> None:
        super().__init__(maxsize=10_000)

    def __missing__(self, key: str) -> _Response:
        raise ApiError(f"Response with id '{key}' not found.", "response_id", 404, "invalid_request_error")


STORE = web.AppKey("responses", Store)


@routes.post("/v1/responses")
async def create(request: web.Request) -> web.StreamResponse:
    body, backend, store = await read_body(request, ResponsesBody), request.app[BACKEND], request.app[STORE]
    if body.previous_response_id:
        previous = store[body.previous_response_id]
        body.input = [*previous.conversation, *previous.body["output"], *body.conversation()]
    is_stored = backend.config.store_responses and body.store
    if body.background and not is_stored:
        raise ApiError("background needs a stored response.", "background", kind="invalid_request_error")
    job = backend.job(request, body, body.prompts(), body.max_output_tokens)
    response = _Response(body, job.model)
    if is_stored:
        store[response.body["id"]] = response
    if body.stream:
        with job:
            return await stream_reply(request, response.events(job))
    if body.background:
        response.task = asyncio.create_task(response.run(job))
    else:
        await response.run(job)
    return json_reply(response.body)


@routes.get("/v1/responses/{id}")
async def retrieve(request: web.Request) -> web.Response:
    return json_reply(request.app[STORE][request.match_info["id"]].body)


@routes.post("/v1/responses/{id}/cancel")
async def cancel(request: web.Request) -> web.Response:
    response = request.app[STORE][request.match_info["id"]]
    if response.task is None or not response.task.cancel():
        raise ApiError("Cannot cancel a synchronous response.", "response_id", kind="invalid_request_error")
    response.body["status"] = "cancelled"
    return json_reply(response.body)


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
