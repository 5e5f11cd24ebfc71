"""What `explain` and `doctor` share: they ask a running router's admin port."""

from typing import Annotated, Any, Final

from typer import Option

from scorer.errors import UserError

_TIMEOUT_SECONDS: Final = 30

AdminUrl = Annotated[
    str | None,
    Option(
        "--admin-url",
        "--admin",
        envvar="PREFIX_ROUTER_ADMIN_URL",
        help="The router's admin address, if it is not on this host.",
    ),
]
AdminPort = Annotated[
    int, Option(envvar="PREFIX_ROUTER_ADMIN_PORT", min=1, max=65535, help="Its admin port on this host.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def ask(url: str | None, port: int, path: str, method: str = "GET") -> dict[str, Any]:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    import msgspec

    base = (url or f"127.0.0.1:{port}").rstrip("/")
    base = base if base.startswith(("http://", "https://")) else f"http://{base}"
    try:
        try:
            request = Request(base + path, method=method)
            body = build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS).read()
        except HTTPError as refusal:
            raise UserError(msgspec.json.decode(refusal.read(), type=dict[str, str])["error"]) from None
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, KeyError):
        raise UserError(f"{base} is not a router's admin port (--admin-url, --admin-port)") from None
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"no router answers at {base} (--admin-url, --admin-port): {cause}") from None
