"""How a request can end, and the exception that ends one with a reply of the router's own."""

from collections.abc import Mapping
from enum import StrEnum, auto


class Outcome(StrEnum):
    """The `outcome` label. docs/metrics.md explains each."""

    OK = auto()
    REJECTED = auto()
    POD_ERROR = auto()
    TIMEOUT = auto()
    CLIENT_LEFT = auto()
    NO_POD = auto()
    UNKNOWN_MODEL = auto()
    UNKNOWN_ROUTE = auto()
    TOO_LARGE = auto()
    BUFFER_FULL = auto()
    LINE_FULL = auto()
    EXPIRED = auto()
    RATE_LIMITED = auto()
    UNAUTHORIZED = auto()
    QUARANTINED = auto()
    ROUTER_ERROR = auto()


class Refusal(Exception):
    def __init__(
        self, status: int, outcome: Outcome, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.outcome = status, outcome
        retry = {"Retry-After": "1"} if status in (429, 503) else {}
        self.headers = {"Content-Type": "application/json", **retry, **(headers or {})}
