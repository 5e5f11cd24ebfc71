"""Connections to pods."""

from collections.abc import Mapping
from typing import Final

import aiohttp

from router.config import Config

# vLLM closes a connection that has been idle for 5 s.
_KEEPALIVE_SECONDS: Final = 4.0


def new_session(
    config: Config, *, headers: Mapping[str, str] | None = None, reuse: bool = True
) -> aiohttp.ClientSession:
    """A session that adds nothing to a request, changes nothing in a reply and never queues."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, force_close=not reuse, keepalive_timeout=_KEEPALIVE_SECONDS if reuse else None
        ),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=config.connect_timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )
