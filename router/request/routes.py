"""The requests that are forwarded. Engines have control routes under /v1 too, so the list is exact.

Paths are matched as they were sent, so neither an encoded slash nor a dot segment can match.
"""

import re
from collections.abc import Iterable
from typing import Final
from urllib.parse import unquote

from msgspec import Struct

from router.refusals import Outcome, Refusal
from scorer.errors import UserError
from scorer.prompt.formats import Api

STEERING_HEADERS: Final = (
    b"x-data-parallel-",
    b"x-gateway-",
    b"x-llm-d-",
    b"x-prefix-router-",
    b"x-prefiller-",
)
"""Headers that start so could choose a pod or a rank, which a client may not do."""


class Route(Struct, frozen=True):
    api: Api = Api.OTHER
    response_id: str | None = None
    """The stored response that the path names."""
    lists_models: bool = False
    model: str | None = None
    """The only one to list."""
    metered: bool = True
    """Whether its body is text for the model, and so counts against a limit in tokens."""


PLAIN: Final = Route()
_UNMETERED: Final = (
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
)
_BUILT_IN: Final = {
    "/v1/chat/completions": {"POST": Route(Api.CHAT)},
    "/v1/completions": {"POST": Route(Api.COMPLETIONS)},
    "/v1/responses": {"POST": Route(Api.RESPONSES)},
    "/v1/messages": {"POST": Route(Api.MESSAGES)},
    "/v1/models": {"GET": Route(lists_models=True)},
    "/version": {"GET": PLAIN},
} | {
    path: {"POST": Route(metered=path not in _UNMETERED)}
    for path in (
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
        *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/generative_scoring"),
        *("/v1/chat/completions/batch", "/inference/v1/generate", "/cohere/v2/chat"),
        *("/v1/decisions", "/v1/systemone", "/v1/audio/speech", *_UNMETERED),
    )
}
_STORED: Final = re.compile(r"/v1/responses/([A-Za-z0-9_-]{1,200})(/cancel)?")
_ONE_MODEL: Final = "/v1/models/"
_SEGMENT: Final = r"/[\w~-][\w.:@~-]*"
_SEGMENTS: Final = re.compile(f"(?:{_SEGMENT})+", re.ASCII)
_ALLOWED: Final = re.compile(rf"(GET|POST|PUT|PATCH|DELETE) ((?:{_SEGMENT})+(?:/\*?)?)", re.ASCII)


class Routes:
    def __init__(self, allowed: Iterable[tuple[str, str]]) -> None:
        self._exact = {path: dict(methods) for path, methods in _BUILT_IN.items()}
        self._below: list[tuple[str, str]] = []
        for method, path in allowed:
            if path.endswith("/*"):
                self._below.append((method, path.removesuffix("/*")))
            else:
                self._exact.setdefault(path, {}).setdefault(method, PLAIN)

    def find(self, method: str, path: str) -> Route:
        """`path` is raw and has no query."""
        if route := self._exact.get(path, {}).get(method):
            return route
        methods = self._methods(path)
        if not methods:
            message = "The router does not serve this path (--allow-route)."
            raise Refusal(404, Outcome.UNKNOWN_ROUTE, message)
        # A browser asks before it sends, and the pods have the answer.
        if route := PLAIN if method == "OPTIONS" else methods.get(method):
            return route
        listed = ", ".join(methods)
        raise Refusal(405, Outcome.UNKNOWN_ROUTE, f"This path takes {listed} only.", {"Allow": listed})

    def _methods(self, path: str) -> dict[str, Route]:
        methods = {
            method: PLAIN
            for method, parent in self._below
            if path.startswith(parent) and _SEGMENTS.fullmatch(path, len(parent))
        } | self._exact.get(path, {})
        if stored := _STORED.fullmatch(path):
            methods["POST" if stored[2] else "GET"] = Route(response_id=stored[1])
        elif path.startswith(_ONE_MODEL) and _SEGMENTS.fullmatch(unquote(path).replace("//", "/")):
            methods["GET"] = Route(lists_models=True, model=unquote(path.removeprefix(_ONE_MODEL)))
        return methods


def allowed_routes(given: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Read `--allow-route`. A variable's value comes split at its spaces."""
    routes = []
    for text in re.split(r"\s*,[\s,]*|\s+(?=[A-Za-z]+\s)", " ".join(given).strip(" ,")):
        method, _, path = " ".join(text.split()).partition(" ")
        if route := _ALLOWED.fullmatch(f"{method.upper()} {path}"):
            routes.append((route[1], route[2]))
        elif text:
            raise UserError(
                f"--allow-route takes a method and a path, as in 'POST /x' or 'GET /y/*', not {text!r}"
            )
    return tuple(routes)


def path_prefix(given: str) -> str:
    """Read `--path-prefix`."""
    prefix = f"/{given.strip().strip('/')}".rstrip("/")
    if prefix and not _SEGMENTS.fullmatch(prefix):
        raise UserError(f"--path-prefix takes a plain path such as /llm, not {given!r}")
    return prefix
