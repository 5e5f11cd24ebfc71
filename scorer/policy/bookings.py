"""Each waiting request books the engine that it wants, so that those behind it cannot keep taking it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from scorer.engine import Engine
from scorer.policy.line import Place, Stage
from scorer.tickets import Cost


class Bookings(NamedTuple):
    """What other waiting requests want of each engine, as one request sees it."""

    ahead: Mapping[Engine, float] = {}  # Seconds until those ahead in the line will have been prefilled.
    behind: Mapping[Engine, float] = {}  # The prefill of one that is behind.


class BookingDesk:
    def __init__(self) -> None:
        self.front: list[Place] = []  # The first in the line to have booked, for arrivals to reckon with.
        self._latest: dict[Engine, Place] = {}  # The last to book each engine that can still be on time.

    def book(self, place: Place, best: Cost, now: float) -> None:
        self.cancel(place)
        place.wants, place.work = best.engine, best.work
        # One that is about to turn late stands ahead of others that are not, and must not hold them up.
        if best.chance or place.stage is not Stage.ON_TIME:
            place.booked_until = now + best.queue + best.work
        if best.chance:
            self._latest[best.engine] = place

    def cancel(self, place: Place) -> None:
        place.booked_until = -math.inf
        if place.wants and self._latest.get(place.wants) is place:
            del self._latest[place.wants]

    def ahead_of(self, place: Place, now: float) -> dict[Engine, float]:
        ahead: dict[Engine, float] = {}
        for other in self.front:
            if other.key < place.key:
                add_booking(ahead, other, now)
        return ahead

    def seen_from(self, place: Place, ahead: dict[Engine, float]) -> Bookings:
        latest = self._latest.items()
        return Bookings(ahead, {engine: other.work for engine, other in latest if other.key > place.key})


def add_booking(ahead: dict[Engine, float], place: Place, now: float) -> bool:
    """Whether the place has a booking that still holds."""
    if place.wants is None or place.booked_until <= now:
        return False
    if place.booked_until - now > ahead.get(place.wants, 0.0):
        ahead[place.wants] = place.booked_until - now
    return True
