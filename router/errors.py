"""The router's own error replies, in the shape of the API that was called."""

from collections.abc import Mapping
from typing import Final

import msgspec

_ANTHROPIC_TYPES: Final = {
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Refusal(Exception):
    """Ends a request with an error reply. `outcome` is its label in the metrics."""

    def __init__(
        self, status: int, outcome: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.outcome = status, outcome
        self.headers = {"Content-Type": "application/json", **(headers or {})}

    def body(self, path: str) -> bytes:
        ours = self.status >= 500
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if ours else "invalid_request_error")
            return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": str(self)}})
        kind = (
            "server_error" if ours else "rate_limit_error" if self.status == 429 else "invalid_request_error"
        )
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"error": error})
