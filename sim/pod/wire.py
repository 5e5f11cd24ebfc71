"""What every route shares: reading a body, and writing JSON, events and vLLM's errors."""

import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web

Json = dict[str, Any]
Positive = Annotated[int, msgspec.Meta(ge=1)]
TokenIds = list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]
T = TypeVar("T")

VERSION = "0.36.0+simulated"
DONE = b"data: [DONE]\n\n"


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = "BadRequestError"
    ) -> None:
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class LateError(ApiError):
    """One that vLLM finds only after a stream's headers have gone, and so sends as an event."""


def invalid(cause: object) -> ApiError:
    return ApiError(f"1 validation error:\n  {cause}", kind="Bad Request")


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None


class GenerationBody(Body, kw_only=True):
    stream: bool | None = False
    temperature: float | None = None


async def read_body(request: web.Request, shape: type[T]) -> T:
    if request.content_type != "application/json":
        raise invalid("Unsupported Media Type: Only 'application/json' is allowed")
    try:
        return msgspec.json.decode(await request.read(), type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(error) from None


def reply_id(request: web.Request, prefix: str) -> str:
    return prefix + (request.headers.get("X-Request-Id") or secrets.token_hex(8))


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def data_event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))


async def stream_reply(request: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    """The headers go at once, before any prefill."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    try:
        await response.prepare(request)
        async for piece in events:
            await response.write(piece)
        await response.write_eof()
    except ConnectionError:
        pass  # the client has left, and the caller aborts its request
    return response
