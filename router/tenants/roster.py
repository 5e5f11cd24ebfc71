"""The classes and tenants in force, and how a request's headers select among them.

A client can write any header. So a key is the only thing that proves a tenant; a header names one only if
the operator gave that tenant no keys; and a class can be had only if the operator allowed it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final

from msgspec import Struct

from router.http.headers import Headers
from router.refusals import Outcome, Refusal
from scorer.classes import ANONYMOUS, DEFAULT_CLASS, ServiceClass, Tenant

OTHERS: Final = "others"
CREDENTIAL_HEADERS: Final = (b"authorization", b"x-api-key", b"api-key")
_CLASS_HEADER: Final = b"x-prefix-router-class"
_OBJECTIVE_HEADERS: Final = (b"x-llm-d-inference-objective", b"x-gateway-inference-objective")
_FAIRNESS_HEADERS: Final = (b"x-llm-d-inference-fairness-id", b"x-gateway-inference-fairness-id")
# Enough to tell clients apart. It is written to Redis, so it is no more than that.
_ID_BYTES: Final = 6


@dataclass(frozen=True, slots=True)
class Account:
    """What the file grants to one tenant, or to all the others."""

    name: str = OTHERS
    weight: float = 1.0
    service_class: ServiceClass = DEFAULT_CLASS
    may_ask_for: Mapping[str, ServiceClass] = field(
        default_factory=lambda: {DEFAULT_CLASS.name: DEFAULT_CLASS}
    )
    keyed: bool = False
    requests_per_minute: float = 0.0
    """0 is no limit, here and below."""
    tokens_per_minute: float = 0.0
    cache_salt: str | None = field(default=None, repr=False)


class Caller(Struct, frozen=True, gc=False):
    account: Account
    tenant: Tenant
    service_class: ServiceClass

    @property
    def owner(self) -> str:
        """Of the responses that it stores. Those who hold a key of the pods' own are all one."""
        return self.account.name if self.account.keyed else ""


STRANGER: Final = Caller(Account(), ANONYMOUS, DEFAULT_CLASS)


@dataclass(frozen=True, slots=True)
class Roster:
    classes: Mapping[str, ServiceClass] = field(default_factory=lambda: STRANGER.account.may_ask_for)
    tenants: Mapping[str, Account] = field(default_factory=dict)
    by_key: Mapping[bytes, Account] = field(default_factory=dict, repr=False)
    salts: frozenset[str] = field(default=frozenset(), repr=False)
    others: Account = STRANGER.account
    require_keys: bool = False

    def identify(self, headers: Headers, tenant_header: bytes | None, via_gateway: bool) -> Caller:
        keys = _keys(headers)
        account = next(filter(None, map(self.by_key.get, keys)), None) if self.by_key else None
        if account is None:
            if self.require_keys:
                raise _unauthorized(bool(keys))
            trusted = (tenant_header,) if tenant_header else _FAIRNESS_HEADERS if via_gateway else ()
            name = _first_of(headers, trusted)
            account = self.tenants.get(name)
            if account is None or account.keyed:
                digest = key_digest(f"\0{name}") if name else keys[0] if keys else None
                tenant = Tenant("#" + digest[:_ID_BYTES].hex()) if digest else ANONYMOUS
                return Caller(self.others, tenant, _class_of(self.others, headers, via_gateway))
        return Caller(account, Tenant(account.name, account.weight), _class_of(account, headers, via_gateway))


def key_digest(key: str) -> bytes:
    return sha256(key.encode("latin-1")).digest()


def _keys(headers: Headers) -> list[bytes]:
    """Read as vLLM reads them, so that one key which the pods accept cannot be spelled as many tenants."""
    keys = []
    if authorization := headers.first(b"authorization"):
        scheme, _, token = authorization.partition(" ")
        keys.append(key_digest(token.strip() if scheme.lower() == "bearer" else authorization))
    if key := headers.first(b"x-api-key"):
        keys.append(key_digest(key))
    return keys


def _first_of(headers: Headers, names: tuple[bytes, ...]) -> str:
    for name in names:
        if value := headers.get(name):
            return value
    return ""


def _class_of(account: Account, headers: Headers, via_gateway: bool) -> ServiceClass:
    if asked := headers.get(_CLASS_HEADER):
        if asked not in account.may_ask_for:
            message = f"X-Prefix-Router-Class must be one of: {', '.join(account.may_ask_for)}."
            raise Refusal(403, Outcome.UNAUTHORIZED, message)
        return account.may_ask_for[asked]
    # A gateway's objectives may be meant for other pickers, so one that does not apply here is no error.
    objective = _first_of(headers, _OBJECTIVE_HEADERS) if via_gateway else ""
    return account.may_ask_for.get(objective, account.service_class)


def _unauthorized(has_key: bool) -> Refusal:
    message = "The API key is not valid." if has_key else "Send an API key, as Authorization or x-api-key."
    return Refusal(401, Outcome.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
