"""The headers of forwarded requests and replies, as bytes."""

from collections.abc import Iterable, Mapping
from typing import Final

from aiohttp.http import RawRequestMessage, RawResponseMessage

from router.routes import STEERING_HEADERS

_OWN_HEADERS: Final = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"te"}
    | {b"trailer", b"transfer-encoding", b"upgrade", b"host", b"expect", b"content-length", b"x-request-id"}
)
_STEERING: Final = tuple(prefix.encode() for prefix in STEERING_HEADERS)


def passed_on(
    headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes] = _OWN_HEADERS
) -> list[tuple[bytes, bytes]]:
    """Headers without those that belong to one hop, or that could choose a pod."""
    return [
        header
        for header in headers
        if (name := header[0].lower()) not in dropped and not name.startswith(_STEERING)
    ]


def header_lines(message: RawRequestMessage | RawResponseMessage, added: Mapping[str, str]) -> bytes:
    """A message's headers for the next hop, with the router's own in place of the sender's."""
    dropped = _OWN_HEADERS
    connection = message.headers.get("Connection")
    if connection and connection != "keep-alive":
        dropped = dropped.union(map(bytes.strip, connection.lower().encode(errors="replace").split(b",")))
    if len(added) > 1:
        dropped = dropped.union(name.lower().encode() for name in added)
    lines = list(map(b": ".join, passed_on(message.raw_headers, dropped)))
    for name, value in added.items():
        lines.append(f"{name}: {value}".encode())
    return b"\r\n".join(lines)
