"""What is known of a request once its body has arrived. Only a tenant's salt changes the body."""

import asyncio
import os
import re
import zlib
from email.message import Message
from time import perf_counter
from typing import Final

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from router.config import MIB, Config
from router.http.headers import Headers
from router.http.memory import too_large
from router.refusals import Outcome, Refusal
from router.request.isolation import Isolation
from router.request.routes import PLAIN, Route
from scorer.prompt.formats import Api, Prompt, api_of, read_prompt, urgency_of
from scorer.scheduler import Scheduler

_PLAIN_ID: Final = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_SMALL_BODY: Final = 4096
_HEAVY_BODY: Final = 2 * MIB
_SECONDS_PER_PASS: Final = 0.005
_NEGLIGIBLE_SECONDS: Final = 0.0005
_DIGESTED_END_BYTES: Final = 4096
_LONGEST_ID: Final = 1024
_MOST_PARTS: Final = 256
_GZIP_OR_ZLIB: Final = 32 + zlib.MAX_WBITS
_FORM_FIELD: Final = re.compile(
    rb'(?is)\r\n(?:[^\r]+\r\n)*?[^\r]*;\s*name="?(model|stream)"?\r\n(?:[^\r]+\r\n)*\r\n(.*)'
)
_LONGEST_FORM_FIELD: Final = 1024


class Arrival(Struct, frozen=True, gc=False):
    route: Route = PLAIN
    prompt: Prompt = Prompt()
    body_bytes: int = 0
    digest: int = 0
    """Equal for two sendings of one request."""
    own_id: str | None = None
    """The `request_id` in its body, if that is the id which the pod should use. Empty if it is not plain."""
    reading_seconds: float = 0.0


class _Shape(Struct):
    messages: Raw = Raw()
    system: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()
    encoding_format: Raw = Raw()


def request_id(headers: Headers) -> str:
    given = headers.get(b"x-request-id")
    return given if given and _PLAIN_ID.fullmatch(given) else os.urandom(12).hex()


class Reader:
    """Parsing holds up the event loop, so large bodies take turns with streams and probes."""

    def __init__(self, config: Config, scheduler: Scheduler) -> None:
        self._config, self._scheduler = config, scheduler
        self._spent_this_pass = 0.0
        self._heavy = asyncio.Lock()

    async def read(
        self, route: Route | None, path: str, headers: Headers, body: bytes, isolation: Isolation | None
    ) -> tuple[Arrival, bytes]:
        """Also gives the body for the pod. With no route, the body's shape tells the API."""
        if len(body) > _HEAVY_BODY or headers.get(b"content-encoding"):
            await self._heavy.acquire()
            began = perf_counter()
            try:
                return self._read(route, path, headers, body, isolation)
            finally:
                # Such bodies get at most half of the loop's time, however little they weigh on the wire.
                spent = perf_counter() - began
                asyncio.get_running_loop().call_later(
                    spent if spent > _SECONDS_PER_PASS else 0, self._heavy.release
                )
        while self._spent_this_pass > _SECONDS_PER_PASS and len(body) > _SMALL_BODY:
            await asyncio.sleep(0)
        arrival, body = self._read(route, path, headers, body, isolation)
        if arrival.reading_seconds > _NEGLIGIBLE_SECONDS:
            self._spent_this_pass += arrival.reading_seconds
            asyncio.get_running_loop().call_soon(setattr, self, "_spent_this_pass", 0.0)
        return arrival, body

    def _read(
        self, route: Route | None, path: str, headers: Headers, body: bytes, isolation: Isolation | None
    ) -> tuple[Arrival, bytes]:
        began, coding = perf_counter(), headers.get(b"content-encoding").lower()
        inflated = _inflated(body, self._config.max_body_bytes) if coding else None
        text = inflated or body
        route = route or _route_by_shape(text)
        continued = None
        if isolation:
            salted, continued = isolation.apply(route.api, text)
            if salted is not text:
                body = text = salted
        prompt = _form(headers, text) if route.api is Api.OTHER else None
        prompt = prompt or read_prompt(route.api, text)
        if not self._config.allow_transfer_params:
            _refuse_transfers(prompt, opaque=coding not in ("", "identity", "gzip") and not inflated)
        chain = prompt.chain and self._scheduler.recognise(prompt.chain, prompt.text)
        own_id = None
        if prompt.request_id and not headers.get(b"x-request-id"):
            own_id = prompt.request_id.strip(b'"').decode("latin-1")
            own_id = own_id if _PLAIN_ID.fullmatch(own_id) else ""
        if continued and not prompt.previous_response_id:
            prompt = replace(prompt, previous_response_id=continued[:_LONGEST_ID])
        if (priority := headers.first(b"x-vllm-priority")) and (
            urgency := urgency_of(priority.encode())
        ) is not None:
            prompt = replace(prompt, urgency=urgency)
        if route.response_id:
            prompt = Prompt(previous_response_id=route.response_id)
        # The chain covers the prompt, and the options stand before or after that.
        if chain and len(text) > 2 * _DIGESTED_END_BYTES:
            ends = text[:_DIGESTED_END_BYTES] + text[-_DIGESTED_END_BYTES:]
            digest = xxh3_128_intdigest(ends, chain.hashes[-1]) ^ len(text)
        else:
            digest = xxh3_128_intdigest(path.encode("latin-1") if route.response_id or not text else text)
        prompt = replace(prompt, chain=chain, text=b"")
        return Arrival(route, prompt, len(body), digest, own_id, perf_counter() - began), body


def _refuse_transfers(prompt: Prompt, opaque: bool) -> None:
    if prompt.names_hosts:
        message = (
            "kv_transfer_params, ec_transfer_params and bootstrap_* name hosts for a pod to connect to, "
            "which clients may not do (--allow-transfer-params)."
        )
        raise Refusal(400, Outcome.REJECTED, message)
    if opaque and not prompt.readable:
        message = (
            "The router cannot look into this Content-Encoding. Use gzip, or set --allow-transfer-params."
        )
        raise Refusal(415, Outcome.REJECTED, message)


def _inflated(body: bytes, limit: int) -> bytes | None:
    """As much as any server could get out of it, so that nothing hides behind a cut or a second member."""
    members: list[bytes] = []
    room = limit + 1
    try:
        while body and len(members) < _MOST_PARTS and room:
            inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            members.append(inflater.decompress(body, room))
            body, room = inflater.unused_data, room - len(members[-1])
    except zlib.error:
        body = b""
    if body or not room:
        raise too_large(limit)
    return b"".join(members) or None


def _form(headers: Headers, body: bytes) -> Prompt | None:
    """The fields of a multipart form that matter here. Its file is stepped over, not copied."""
    if not body.startswith((b"--", b"\r\n--")):
        return None if body else Prompt()
    kind = Message()
    kind["Content-Type"] = headers.get(b"content-type")[:_LONGEST_FORM_FIELD]
    if not (boundary := kind.get_boundary()):
        return None
    delimiter, fields = b"--" + boundary.encode(errors="replace"), {}
    start = body.find(delimiter)
    for _ in range(_MOST_PARTS):
        if start < 0 or (end := body.find(b"\r\n" + delimiter, start)) < 0:
            break
        if end - start < _LONGEST_FORM_FIELD and (
            field := _FORM_FIELD.match(body, start + len(delimiter), end)
        ):
            fields[field[1]] = field[2].decode(errors="replace")
        start = end + 2
    return Prompt(fields.get(b"model") or None, stream=fields.get(b"stream", "").lower() == "true")


def _route_by_shape(body: bytes) -> Route:
    try:
        shape = msgspec.json.decode(body, type=_Shape)
    except (ValueError, RecursionError):
        return PLAIN
    # The input of an embedding is a list of texts, or comes with a format.
    items = bytes(memoryview(shape.input)[:64]).translate(None, b" \t\r\n").startswith((b'"', b"[{"))
    given = map(bool, (shape.messages, shape.system, shape.prompt, items and not shape.encoding_format))
    return Route(api_of(*given))
