"""A message's headers, kept as they were sent."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Final

_ONE_HOP: Final = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"te"}
    | {b"trailer", b"transfer-encoding", b"upgrade", b"host", b"expect", b"content-length"}
)


class Headers:
    __slots__ = ("_names", "_values", "fields")

    def __init__(self, fields: list[tuple[bytes, bytes]]) -> None:
        self.fields, self._names = fields, [name.lower() for name, _ in fields]
        self._values = dict(zip(self._names, fields))  # noqa: B905 (a keyword doubles the call's cost)

    def get(self, name: bytes) -> str:
        """The last value under a lower-case name, or an empty string."""
        return self._values[name][1].decode("latin-1").strip(" \t") if name in self._values else ""

    def first(self, name: bytes) -> str:
        """The first value, which is the one that a pod's server goes by."""
        if name not in self._values:
            return ""
        return self.fields[self._names.index(name)][1].decode("latin-1").strip(" \t")

    def all(self, name: bytes) -> list[bytes]:
        """The items of every list under a lower-case name, in lower case."""
        if name not in self._values:
            return []
        listed = b",".join([value for key, value in self.fields if key.lower() == name])
        return [item.strip(b" \t") for item in listed.lower().split(b",")]

    def passed_on(self, dropped: tuple[bytes, ...] = ()) -> list[tuple[bytes, bytes]]:
        """Those for the next hop, less any whose lower-case name starts with one of `dropped`."""
        own = _ONE_HOP.union(self.all(b"connection")) if b"connection" in self._values else _ONE_HOP
        kept = [name not in own and not name.startswith(dropped) for name in self._names]
        return list(compress(self.fields, kept))


def header_lines(fields: Iterable[tuple[bytes, bytes]], added: Mapping[str, str]) -> bytes:
    """Each line ends in CRLF."""
    lines = list(map(b": ".join, fields))
    for name, value in added.items():
        lines.append(f"{name}: {value}".encode("latin-1"))
    return b"\r\n".join([*lines, b""])
