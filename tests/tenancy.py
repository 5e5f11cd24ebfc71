"""Files for --config, and requests that carry a tenant's key."""

import json
from hashlib import sha256

from tests.harness import COMPLETIONS, words

TURNS = [{"role": "user", "content": words(200, "shared")}]
PROMPTS = {
    COMPLETIONS: {"prompt": words(200, "shared")},
    "/v1/chat/completions": {"messages": TURNS},
    "/v1/messages": {"messages": TURNS},
    "/v1/responses": {"input": TURNS, "max_output_tokens": 4},
}


def digest(key):
    return "sha256:" + sha256(key.encode()).hexdigest()


def keyed(**tenants):
    """Each tenant's key is `key-of-` and its name."""
    return {name: {"keys": [digest(f"key-of-{name}")]} | fields for name, fields in tenants.items()}


def bearer(name):
    return {"Authorization": f"Bearer key-of-{name}"}


def config_file(folder, **sections):
    path = folder / "config.yaml"
    path.write_text(json.dumps(sections))
    return path


async def send(router, headers, path=COMPLETIONS, **fields):
    body = {"model": "m", "max_tokens": 4} | PROMPTS.get(path, {}) | fields
    response = await router.http.post(router.url + path, json=body, headers=headers)
    await response.read()
    return response
