"""Errors, in the shape of the API that was called."""

from typing import Final

import msgspec

from router.refusals import Refusal

_ANTHROPIC_PATH: Final = "/v1/messages"
_ANTHROPIC_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(refusal: Refusal, path: str = "") -> bytes:
    status = refusal.status
    if path.startswith(_ANTHROPIC_PATH):
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": str(refusal)}})
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return msgspec.json.encode(
        {"error": {"message": str(refusal), "type": kind, "param": None, "code": status}}
    )


def error_event(refusal: Refusal, path: str) -> bytes:
    """For a stream whose status has been sent already. Both vendors' SDKs raise on it."""
    name = b"event: error\n" if path.startswith(_ANTHROPIC_PATH) else b""
    return b"%bdata: %b\n\n" % (name, error_body(refusal, path))
