import json
import secrets

from router.cli.asking import AsJson


def key(as_json: AsJson = False) -> None:
    """Make an API key for a tenant, and its digest for --config."""
    from router.tenants.roster import key_digest
    from router.tenants.schema import DIGEST_PREFIX

    made = "sk-" + secrets.token_urlsafe(32)
    digest = DIGEST_PREFIX + key_digest(made).hex()
    print(json.dumps({"key": made, "digest": digest}) if as_json else f"key:    {made}\ndigest: {digest}")
