"""Anthropic's messages."""

from collections.abc import AsyncIterator

from aiohttp import web

from sim.pod.backend import BACKEND
from sim.pod.live import Job
from sim.pod.template import Message, render_chat
from sim.pod.tokenizer import Tokens, spell, tokenize
from sim.pod.wire import (
    GenerationBody,
    Json,
    Positive,
    json_reply,
    named_event,
    read_body,
    reply_id,
    stream_reply,
)

routes = web.RouteTableDef()


class _CountBody(GenerationBody, kw_only=True):
    messages: list[Message]
    system: str | list[Message] | None = None
    tools: list[Message] | None = None

    def prompts(self) -> list[Tokens]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [tokenize(render_chat([*system, *self.messages], self.tools))]


class MessagesBody(_CountBody, kw_only=True):
    max_tokens: Positive


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    body = await read_body(request, _CountBody)
    request.app[BACKEND].model_name(body.model)
    return json_reply({"input_tokens": len(body.prompts()[0])})


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    body, backend = await read_body(request, MessagesBody), request.app[BACKEND]
    has_details = backend.config.report_cached_tokens
    with backend.job(request, body, body.prompts(), body.max_tokens) as job:
        head = {
            "id": reply_id(request, "chatcmpl-"),
            "type": "message",
            "role": "assistant",
            "model": job.model,
        }
        if body.stream:
            return await stream_reply(request, _events(job, head, has_details))
        await job.finish()
        content = [{"type": "text", "text": job.sequences[0].text}]
        usage = _usage(job, has_details)
        return json_reply({**head, "content": content, "stop_reason": "max_tokens", "usage": usage})


async def _events(job: Job, head: Json, has_details: bool) -> AsyncIterator[bytes]:
    sequence = job.sequences[0]
    usage = {"input_tokens": len(sequence.prompt), "output_tokens": 0}
    message: Json = {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    opening = named_event("message_start", message=message)
    opening += named_event("content_block_start", content_block={"type": "text", "text": ""}, index=0)
    async for _, new in job.progress():
        yield opening + b"".join(
            named_event("content_block_delta", delta={"type": "text_delta", "text": word}, index=0)
            for word in spell(sequence.output[new.start : new.stop])
        )
        opening = b""
    stop = {"stop_reason": "max_tokens", "stop_sequence": None}
    yield (
        named_event("content_block_stop", index=0)
        + named_event("message_delta", delta=stop, usage=_usage(job, has_details))
        + named_event("message_stop")
    )


def _usage(job: Job, has_details: bool) -> Json:
    usage = {"input_tokens": len(job.sequences[0].prompt), "output_tokens": job.output_tokens}
    if has_details:
        usage["input_tokens"] -= job.newly_cached_tokens + job.cached_tokens
        usage["cache_creation_input_tokens"] = job.newly_cached_tokens
        usage["cache_read_input_tokens"] = job.cached_tokens
    return usage
