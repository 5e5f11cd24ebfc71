"""Comments for a stream that waits in the router, so that a proxy in front does not take it for idle."""

import asyncio
import math
from typing import Final

from router.http.clients import Client
from router.http.headers import header_lines
from router.request.exchange import Exchange, State

_COMMENT: Final = b": waiting\n\n"
_STREAM: Final = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


async def keep_alive(client: Client, exchange: Exchange, seconds: float) -> None:
    """The first comment settles the status, so a class that asks for a 429 gets none."""
    while True:
        await asyncio.sleep(seconds)
        if exchange.service_class.refuse_after < math.inf:
            return
        if exchange.state is not State.WAITING or not exchange.placement.request.stream or client.behind:
            continue
        if client.begun:
            client.write(_COMMENT)
        else:
            headers = header_lines((), _STREAM | exchange.client_headers(own_reply=True))
            client.begin(200, b"OK", headers, _COMMENT, None)
