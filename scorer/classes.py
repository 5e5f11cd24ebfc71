"""Whose request it is, and what service the operator has promised it."""

import math
from typing import Final

from msgspec import Struct

from scorer.objectives import Objective


class ServiceClass(Struct, frozen=True, cache_hash=True):
    name: str = "default"
    priority: int = 0
    """Higher goes first. Only the operator sets it."""
    objective: Objective | None = None
    """None takes the router's own."""
    background: bool = False
    """It has no objective, and runs on what the other classes leave."""
    refuse_after: float = math.inf
    """A request that has waited in the router for this many seconds gets a 429."""


class Tenant(Struct, frozen=True, cache_hash=True):
    id: str = ""
    """The same on every replica, and never a credential."""
    weight: float = 1.0
    """Its share of the engines' time, beside the other tenants of a class."""


DEFAULT_CLASS: Final = ServiceClass()
ANONYMOUS: Final = Tenant()
