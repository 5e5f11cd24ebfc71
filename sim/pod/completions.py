"""OpenAI's completions and chat completions."""

import time
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from sim.pod.backend import BACKEND, Prompts, encode_prompts
from sim.pod.live import Job
from sim.pod.template import Message, render_chat
from sim.pod.tokenizer import Tokens, spell, tokenize
from sim.pod.wire import (
    DONE,
    VERSION,
    ApiError,
    GenerationBody,
    Json,
    Positive,
    TokenIds,
    data_event,
    json_reply,
    read_body,
    reply_id,
    stream_reply,
)

routes = web.RouteTableDef()
_FINGERPRINT = {"system_fingerprint": f"vllm-{VERSION}"}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _OpenAiBody(GenerationBody, kw_only=True):
    n: Positive | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = False
    # Not vLLM's: dictates the output, so that a recording of a real model can be played back.
    output_token_ids: TokenIds | None = None


class CompletionBody(_OpenAiBody, kw_only=True):
    prompt: Prompts
    max_tokens: Positive | None = 16

    def prompts(self) -> list[Tokens]:
        return encode_prompts(self.prompt)


class ChatBody(_OpenAiBody, kw_only=True):
    messages: list[Message]
    tools: list[Message] | None = None
    add_generation_prompt: bool = True
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def prompts(self) -> list[Tokens]:
        return [tokenize(render_chat(self.messages, self.tools, self.add_generation_prompt))]


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, CompletionBody))


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, ChatBody))


async def _answer(request: web.Request, body: CompletionBody | ChatBody) -> web.StreamResponse:
    if body.stream_options and not body.stream:
        message = "Stream options can only be defined when `stream=True`. (parameter=stream_options)"
        raise ApiError(message, "stream_options")
    backend = request.app[BACKEND]
    with backend.job(
        request, body, body.prompts(), body.max_tokens, body.n or 1, body.output_token_ids
    ) as job:
        reply = _Reply(request, body, job)
        if body.stream:
            return await stream_reply(request, reply.events())
        await job.finish()
        return json_reply(reply.whole())


class _Reply:
    def __init__(self, request: web.Request, body: CompletionBody | ChatBody, job: Job) -> None:
        self.body, self.job = body, job
        self.is_chat = isinstance(body, ChatBody)
        self.has_details = request.app[BACKEND].config.report_cached_tokens
        self.prompt_tokens = sum(len(sequence.prompt) for sequence in job.sequences[:: body.n or 1])
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self.head = {
            "id": reply_id(request, "chatcmpl-" if self.is_chat else "cmpl-"),
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": job.model,
        }

    def whole(self) -> Json:
        choices = []
        for index, sequence in enumerate(self.job.sequences):
            choice = self._choice(index, sequence.output, sequence.finish_reason)
            if self.is_chat:
                choice["message"] = {"role": "assistant", "content": sequence.text, "refusal": None}
            else:
                choice |= {"text": sequence.text, "prompt_token_ids": self._prompt_ids(index)}
            choices.append(choice)
        usage = self._usage(self.prompt_tokens, self.job.output_tokens)
        usage["prompt_tokens_details"] = self._details() if self.has_details else None
        prompt_ids = {"prompt_token_ids": self._prompt_ids(0)} if self.is_chat else {}
        return {**self.head, "choices": choices, **_FINGERPRINT, "usage": usage, **prompt_ids}

    async def events(self) -> AsyncIterator[bytes]:
        options = self.body.stream_options or StreamOptions()
        counted = options.include_usage and options.continuous_usage_stats
        async for index, positions in self.job.progress():
            sequence = self.job.sequences[index]
            chunks = []
            if self.is_chat and not positions.start:
                delta = {"role": "assistant", "content": ""}
                opening = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                chunk: Json = {**self.head, "choices": [opening], "prompt_token_ids": self._prompt_ids(index)}
                chunks.append(chunk)
            for position in positions:
                is_last = position + 1 == len(sequence.output)
                token = sequence.output[position : position + 1]
                choice = self._choice(index, token, sequence.finish_reason if is_last else None)
                if self.is_chat:
                    choice["delta"] = {"content": spell(token)[0]}
                else:
                    choice["text"] = spell(token)[0]
                    choice["prompt_token_ids"] = None if position else self._prompt_ids(index)
                chunks.append({**self.head, "choices": [choice]})
                if is_last and not options.include_usage:
                    chunks[-1] |= _FINGERPRINT
            if counted:
                for count, chunk in enumerate(chunks, positions.stop + 1 - len(chunks)):
                    chunk["usage"] = self._usage(len(sequence.prompt), count)
            yield b"".join(map(data_event, chunks))
        ending = DONE
        if options.include_usage:
            usage = self._usage(self.prompt_tokens, self.job.output_tokens)
            if self.has_details:
                usage["prompt_tokens_details"] = self._details()
            ending = data_event({**self.head, "choices": [], "usage": usage, **_FINGERPRINT}) + DONE
        yield ending

    def _choice(self, index: int, tokens: list[int], finish_reason: str | None) -> Json:
        return {
            "index": index,
            "logprobs": None,
            "finish_reason": finish_reason,
            "stop_reason": None,
            "token_ids": tokens if self.body.return_token_ids else None,
        }

    def _prompt_ids(self, index: int) -> list[int] | None:
        return self.job.sequences[index].prompt.tolist() if self.body.return_token_ids else None

    def _details(self) -> Json:
        created = {"created_cache_tokens": self.job.newly_cached_tokens} if self.is_chat else {}
        return {"cached_tokens": self.job.cached_tokens, **created}

    @staticmethod
    def _usage(prompt: int, output: int) -> Json:
        return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}
