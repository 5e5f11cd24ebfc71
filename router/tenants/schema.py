"""The fields of `--config`. docs/tenants.md describes each."""

import math
import re
from dataclasses import astuple
from pathlib import Path
from typing import Final

from router.config import MIB
from router.tenants.document import Value, parse, quoted, suggestion
from router.tenants.roster import OTHERS, Account, Roster
from scorer.classes import DEFAULT_CLASS, ServiceClass
from scorer.errors import UserError
from scorer.objectives import Objective

MOST_BYTES: Final = MIB
"""As much as a ConfigMap holds."""
MOST_CLASSES: Final = 64
HIGHEST_PRIORITY: Final = 1_000_000
DIGEST_PREFIX: Final = "sha256:"
_MOST_SECONDS, _MOST_PER_MINUTE, _HEAVIEST = 1e9, 1e12, 1e6
_NAME: Final = re.compile(r"[A-Za-z0-9][\w.-]{0,62}", re.ASCII)
_DIGEST: Final = re.compile(DIGEST_PREFIX + "([0-9a-f]{64})", re.IGNORECASE)
# vLLM takes 128 characters without @, / or \. The rest is left for a client's own salt.
_SALT: Final = re.compile(r"[\w.:+=-]{1,96}", re.ASCII)
_CHOICE_FIELDS: Final = ("class", "may_ask_for")
_LIMIT_FIELDS: Final = ("requests_per_minute", "tokens_per_minute")


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot be read: {error.strerror}") from None


def load_roster(path: Path, objective: Objective) -> tuple[Roster, bytes]:
    """With the bytes that it was read from."""
    try:
        return read_roster(data := read_file(path), objective), data
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_roster(data: bytes, objective: Objective) -> Roster:
    """`objective` gives whatever a class's own leaves out."""
    if len(data) > MOST_BYTES:
        raise UserError(f"the file is over {MOST_BYTES // MIB} MiB")
    top = parse(data).fields("classes", "tenants", OTHERS, "require_keys")
    classes = {DEFAULT_CLASS.name: DEFAULT_CLASS}
    for name, value in _named(top["classes"]).items():
        classes[name] = _service_class(name, value, objective)
        if len(classes) > MOST_CLASSES:
            raise value.wrong(f"is past the limit of {MOST_CLASSES} classes")
    tenants: dict[str, Account] = {}
    by_key: dict[bytes, Account] = {}
    for name, value in _named(top["tenants"]).items():
        account = tenants[name] = _account(name, value, classes)
        for key in value.entries()["keys"].items() if account.keyed else ():
            if (holder := by_key.setdefault(_digest(key), account)) is not account:
                raise key.wrong(f"has a key that {holder.name} has too")
    keyed = any(account.keyed for account in tenants.values())
    require_keys = top["require_keys"].truth(default=keyed)
    for name, value in top["tenants"].entries().items():
        if require_keys and not tenants[name].keyed:
            raise value.wrong("has no keys, so it would be refused; give it keys, or set require_keys: false")
    others = Account(OTHERS, 1.0, *_choice(top[OTHERS].fields(*_CHOICE_FIELDS), classes))
    salts = frozenset(filter(None, (account.cache_salt for account in tenants.values())))
    return Roster(classes, tenants, by_key, salts, others, require_keys)


def _named(section: Value) -> dict[str, Value]:
    entries = section.entries()
    for name, value in entries.items():
        if not _NAME.fullmatch(name):
            raise value.wrong("needs a name of 1 to 63 letters, digits and _.- that starts with no symbol")
    return entries


def _service_class(name: str, value: Value, usual: Objective) -> ServiceClass:
    fields = value.fields("priority", "objective", "background", "refuse_after")
    priority = fields["priority"].number(-HIGHEST_PRIORITY, HIGHEST_PRIORITY, default=0)
    if priority != int(priority):
        raise fields["priority"].wrong(f"must be a whole number, not {priority:g}")
    background, objective = fields["background"].truth(default=False), None
    if fields["objective"]:
        if background:
            raise fields["objective"].wrong("cannot go with background, which has no objective")
        times = zip(
            fields["objective"].fields("ttft", "ttft_per_1k", "token").values(), astuple(usual), strict=True
        )
        objective = Objective(*(time.number(0, _MOST_SECONDS, default) for time, default in times))
    refuse_after = fields["refuse_after"].number(0, _MOST_SECONDS, default=math.inf)
    return ServiceClass(name, int(priority), objective, background, refuse_after)


def _account(name: str, value: Value, classes: dict[str, ServiceClass]) -> Account:
    if name == OTHERS:
        raise value.wrong("has the name that stands for clients who are no tenant")
    fields = value.fields("keys", *_CHOICE_FIELDS, "weight", *_LIMIT_FIELDS, "cache_salt")
    salt = fields["cache_salt"].text() if fields["cache_salt"] else None
    if salt is not None and not _SALT.fullmatch(salt):
        raise fields["cache_salt"].wrong("must be 1 to 96 letters, digits and _.:+=-")
    requests, tokens = (fields[limit].number(1, _MOST_PER_MINUTE, default=0) for limit in _LIMIT_FIELDS)
    return Account(
        name,
        fields["weight"].number(1 / _HEAVIEST, _HEAVIEST, default=1),
        *_choice(fields, classes),
        # Even with none listed: revoking a tenant's last key must not open the door.
        keyed="keys" in value.entries(),
        requests_per_minute=requests,
        tokens_per_minute=tokens,
        cache_salt=salt,
    )


def _choice(
    fields: dict[str, Value], classes: dict[str, ServiceClass]
) -> tuple[ServiceClass, dict[str, ServiceClass]]:
    """An account's own class, and all that it may ask for."""

    def named(value: Value) -> ServiceClass:
        if (name := value.text()) not in classes:
            raise value.wrong(f"names {quoted(name)}, which is not a class; {suggestion(name, classes)}")
        return classes[name]

    own = named(fields["class"]) if fields["class"] else classes[DEFAULT_CLASS.name]
    if fields["may_ask_for"]:
        allowed = list(map(named, fields["may_ask_for"].items()))
    else:
        allowed = [each for each in classes.values() if rank(each) < rank(own)]
    return own, {each.name: each for each in (own, *allowed)}


def rank(service_class: ServiceClass) -> int:
    """Higher goes first, and every background class after all the others."""
    return service_class.priority - service_class.background * (2 * HIGHEST_PRIORITY + 1)


def _digest(key: Value) -> bytes:
    # The value is not quoted back: it may be a key, written here by mistake.
    if not (digest := _DIGEST.fullmatch(key.text())):
        raise key.wrong(f"takes digests, as {DIGEST_PREFIX} and 64 hex digits; `prefix-router key` makes one")
    return bytes.fromhex(digest[1])
