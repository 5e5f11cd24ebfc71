"""Keeps tenants out of each other's caches and stored responses, by the few fields that reach into them.

Elsewhere a body that the router cannot read is left for the pod to judge. Here that would be a way round.
"""

import re
from hashlib import sha256
from typing import Final

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from router.refusals import Outcome, Refusal
from router.tenants.roster import Roster
from scorer.prompt.formats import Api, has_too_many_values

# No configured salt holds this, so what stands before it tells whose cache a salt leads to.
_SEPARATOR: Final = "~"
_OWN_SALT_DIGITS: Final = 24
_OBJECT_IN_ANY_ENCODING: Final = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*+\{")
_EMPTY_OBJECT: Final = re.compile(rb"\s*+\{\s*+\}")


class _Fields(Struct, gc=False):
    cache_salt: str | UnsetType | None = UNSET
    previous_response_id: str | None = None
    request_id: str | None = None


_read_fields: Final = msgspec.json.Decoder(_Fields).decode
_read_members: Final = msgspec.json.Decoder(dict[str, Raw]).decode


class Isolation(Struct, frozen=True, gc=False):
    roster: Roster
    salt: str | None

    def apply(self, api: Api, body: bytes) -> tuple[bytes, str | None]:
        """The body for the pod, and the stored response that it continues."""
        if not body or (api is Api.OTHER and not _OBJECT_IN_ANY_ENCODING.match(body)):
            return body, None
        try:
            fields = _read_fields(body)
            salted = _with_salt(body, self.salt, fields.cache_salt) if self.salt else body
        except (ValueError, RecursionError) as error:
            raise Refusal(
                400, Outcome.REJECTED, f"The body must be a JSON object in UTF-8: {error}."
            ) from None
        if not self.salt and (fields.cache_salt or "").partition(_SEPARATOR)[0] in self.roster.salts:
            raise Refusal(403, Outcome.UNAUTHORIZED, "This cache_salt is reserved.")
        if api is Api.RESPONSES and fields.request_id is not None and self.roster.by_key:
            message = "request_id would become the response's id, which could be another's. Use X-Request-Id."
            raise Refusal(400, Outcome.REJECTED, message)
        return salted, fields.previous_response_id


def _with_salt(body: bytes, salt: str, own: str | UnsetType | None) -> bytes:
    if own is UNSET:
        member = b'"cache_salt":"%b"%b' % (salt.encode(), b"" if _EMPTY_OBJECT.match(body) else b",")
        return body.replace(b"{", b"{" + member, 1)
    if has_too_many_values(body):
        raise ValueError("it has too many values")
    if own:
        # A tenant's own users stay apart from each other too.
        salt += _SEPARATOR + sha256(own.encode()).hexdigest()[:_OWN_SALT_DIGITS]
    return msgspec.json.encode({**_read_members(body), "cache_salt": salt})
