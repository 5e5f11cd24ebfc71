"""The `--endpoint` option, as `serve` and `doctor` read it."""

import re
from typing import Final

from scorer.errors import UserError

# People paste an SDK's base URL, or the URL from a curl command.
_API_PATH: Final = re.compile(r"/v1(/(chat/completions|completions|responses|messages|embeddings|models))?$")


def pod_urls(given: list[str]) -> tuple[str, ...]:
    return tuple(_pod_url(url) for url in map(str.strip, ",".join(given).split(",")) if url)


def _pod_url(text: str) -> str:
    from yarl import URL

    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        raise UserError(f"an --endpoint is not a URL: {error}") from None
    if url.user or url.password:
        raise UserError(
            "an --endpoint cannot hold credentials: clients send their own, and probes use --probe-api-key"
        )
    if url.scheme not in ("http", "https") or not url.host or url.query_string:
        raise UserError(f"--endpoint {text} is not of the form http://HOST:PORT")
    return str(url.with_path(_API_PATH.sub("", url.path.rstrip("/"))))
