"""The waiting line: its order, its limits, and who gives way when it is full.

Within a rank, requests that can still be on time go first, led by the most value for the engine's time. The
late follow in order of arrival, until they are overdue and go to the front. Background requests are late from
the start, and those that share most of their prompt stand together.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum, auto
from operator import attrgetter
from typing import Final

from scorer.calibrate.demand import Rank
from scorer.classes import Tenant
from scorer.engine import Engine
from scorer.settings import Settings
from scorer.tickets import Ticket


class Stage(IntEnum):
    FOLLOWING = auto()
    OVERDUE = auto()
    ON_TIME = auto()
    LATE = auto()


@dataclass(slots=True, eq=False)
class Place:
    ticket: Ticket
    serial: int
    seconds: float  # Of engine time that it needs.
    stage: Stage
    group: int  # Shared by requests whose prompts are mostly the same.
    key: tuple[Rank, Stage, float, int] = field(init=False)
    # What its last quote said. The line only carries these.
    wants: Engine | None = None
    booked_until: float = 0.0
    work: float = 0.0
    second: bool = False  # Whether another had booked that engine.
    confined: bool = False  # Whether some engines of its model cannot take it.
    look_at: float = -math.inf

    def __post_init__(self) -> None:
        self.stage_as(self.stage)

    def stage_as(self, stage: Stage) -> None:
        ticket, self.stage = self.ticket, stage
        order = ticket.submitted_at
        if stage is Stage.ON_TIME:
            order = self.seconds / ticket.promise.value
        elif stage is Stage.LATE and ticket.request.service_class.background:
            order = self.group
        self.key = (ticket.promise.flow.rank, stage, order, self.serial)


@dataclass(slots=True, eq=False)
class _Holding:
    """One tenant's part of the line."""

    share: float = 0.0  # Of both limits, over its weight.
    places: list[Place] = field(default_factory=list)


_key: Final = attrgetter("key")
_share: Final = attrgetter("share")


class Line:
    def __init__(self, settings: Settings) -> None:
        self.held_bytes = 0
        self.ordered: list[Place] = []
        self.models: Counter[str | None] = Counter()
        self._settings = settings
        self._places: dict[Ticket, Place] = {}
        self._holdings: dict[str, _Holding] = {}
        self._groups: dict[int, dict[Place, None]] = {}
        self._seconds: dict[str | None, dict[Rank, float]] = {}  # Of engine time, by model.

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._places

    def count_of(self, tenant: str) -> int:
        return len(self._holdings[tenant].places) if tenant in self._holdings else 0

    def seconds_beside(self, ticket: Ticket) -> float:
        """The engine time needed by the requests that wait for its model, of its rank or above."""
        own, ranks = ticket.promise.flow.rank, self._seconds.get(ticket.request.model, {})
        return sum([seconds for rank, seconds in ranks.items() if rank <= own])

    def has_room_for(self, ticket: Ticket) -> bool:
        return self._settings.has_room_to_wait(len(self), self.held_bytes, ticket.request.body_bytes)

    def join(self, place: Place) -> None:
        self._places[place.ticket] = place
        holding = self._holdings.setdefault(place.ticket.request.tenant.id, _Holding())
        for places in (self.ordered, holding.places):
            insort(places, place, key=_key)
        self._groups.setdefault(place.group, {})[place] = None
        self._account(place, holding, 1)

    def leave(self, ticket: Ticket) -> Place:
        place, holding = self._places.pop(ticket), self._holdings[ticket.request.tenant.id]
        for places in (self.ordered, holding.places):
            del places[bisect_left(places, place.key, key=_key)]
        del self._groups[place.group][place]
        if not self._groups[place.group]:
            del self._groups[place.group]
        self._account(place, holding, -1)
        return place

    def restage(self, place: Place, stage: Stage) -> None:
        self.leave(place.ticket)
        place.stage_as(stage)
        self.join(place)

    def bring_forward(self, group: int) -> bool:
        """Their shared text is being prefilled, so late ones cost little now and would cost much later."""
        late = [each for each in self._groups.get(group, ()) if each.stage in (Stage.LATE, Stage.OVERDUE)]
        for place in late:
            place.look_at = -math.inf
            self.restage(place, Stage.FOLLOWING)
        return bool(late)

    def follow_ranks(self) -> None:
        for place in self.ordered:
            if place.key[0] != (rank := place.ticket.promise.flow.rank):
                self._count_seconds(place, -1)
                place.key = (rank, *place.key[1:])
                self._count_seconds(place, 1)
        for places in (self.ordered, *(holding.places for holding in self._holdings.values())):
            places.sort(key=_key)

    def gives_way_to(self, tenant: Tenant, body_bytes: int, rank: Rank | None = None) -> Ticket | None:
        """The last request of the heaviest tenant, if that is another, or the request is of a lower rank."""
        heaviest, own = max(self._holdings.values(), key=_share, default=None), self._holdings.get(tenant.id)
        if heaviest and heaviest.share > (own.share if own else 0.0) + self._share_of(tenant, body_bytes):
            return heaviest.places[-1].ticket
        return own.places[-1].ticket if own and rank is not None and own.places[-1].key[0] > rank else None

    def _share_of(self, tenant: Tenant, body_bytes: int) -> float:
        limits = self._settings
        return (1 / (limits.max_waiting + 1) + body_bytes / (limits.max_waiting_bytes + 1)) / tenant.weight

    def _account(self, place: Place, holding: _Holding, change: int) -> None:
        request = place.ticket.request
        self.held_bytes += change * request.body_bytes
        holding.share += change * self._share_of(request.tenant, request.body_bytes)
        self._count_seconds(place, change)
        self.models[request.model] += change
        if not holding.places:
            del self._holdings[request.tenant.id]
        if not self.models[request.model]:
            del self.models[request.model], self._seconds[request.model]

    def _count_seconds(self, place: Place, change: int) -> None:
        ranks = self._seconds.setdefault(place.ticket.request.model, {})
        ranks[place.key[0]] = ranks.get(place.key[0], 0.0) + change * place.seconds
