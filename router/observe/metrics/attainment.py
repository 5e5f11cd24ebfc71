"""How each class and tenant is served: requests and tokens by verdict, and who is waiting."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Final, NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from router.observe.metrics.verdicts import Verdict, judge, objective_of
from router.request.core import Core
from router.request.exchange import Exchange, RequestEnded, State
from router.series import family
from router.tenants.roster import OTHERS
from scorer.classes import DEFAULT_CLASS

# Each makes ten series, and the event loop renders them all at every scrape.
MOST_GROUPS: Final = 256
OVERFLOW: Final = "_more"
"""Stands for the tenants past that limit. No configured name starts with a symbol."""


class Group(NamedTuple):
    service_class: str
    tenant: str


@dataclass(slots=True)
class Counts:
    requests: Counter[Verdict] = field(default_factory=Counter)
    tokens: Counter[Verdict] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.requests + other.requests, self.tokens + other.tokens)

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(self.requests - other.requests, self.tokens - other.tokens)


@dataclass(slots=True)
class Waiting:
    requests: int = 0
    longest_seconds: float = 0.0
    """Among those with an objective: background work may wait for any time."""


class Attainment(Collector):
    def __init__(self, core: Core, open_requests: Collection[Exchange], marks: int) -> None:
        self._core, self._open = core, open_requests
        self._totals: dict[Group, Counts] = {Group(DEFAULT_CLASS.name, OTHERS): Counts()}
        self._marks: deque[dict[Group, Counts]] = deque([{}], maxlen=marks)
        core.events.subscribe(RequestEnded, self._record)
        core.registry.register(self)

    def mark(self) -> None:
        """Also forgets the classes and tenants that have left the file, to make room for new ones."""
        roster = self._core.directory.roster
        for group in list(self._totals):
            known = group.tenant in roster.tenants or group.tenant in (OTHERS, OVERFLOW)
            if not known or group.service_class not in roster.classes:
                for counts in (self._totals, *self._marks):
                    counts.pop(group, None)
        self._marks.append({group: counts + Counts() for group, counts in self._totals.items()})

    def recent(self) -> dict[Group, Counts]:
        """Since the oldest mark, for the groups that had traffic."""
        then = self._marks[0]
        growth = ((group, counts - then.get(group, Counts())) for group, counts in self._totals.items())
        return {group: counts for group, counts in growth if counts.requests}

    def waiting(self) -> dict[str, Waiting]:
        """By class, whether for room or for a pod."""
        classes = defaultdict(Waiting, {name: Waiting() for name in self._core.directory.roster.classes})
        now = monotonic()
        for exchange in self._open:
            if exchange.state is State.WAITING:
                waiting = classes[exchange.service_class.name]
                waiting.requests += 1
                if objective_of(exchange):
                    waiting.longest_seconds = max(waiting.longest_seconds, now - exchange.arrived_at)
        return classes

    def collect(self) -> Iterator[Metric]:
        labels = ("class", "tenant", "result")
        requests = family("objective_requests_total", "Requests judged against their objective.", *labels)
        tokens = family("objective_tokens_total", "Their prompt and output tokens.", *labels)
        for group, counts in self._totals.items():
            for verdict in Verdict:
                requests.add_metric([*group, verdict], counts.requests[verdict])
                tokens.add_metric([*group, verdict], counts.tokens[verdict])
        waiting = family("class_waiting_requests", "Requests that wait in the router.", "class")
        longest = family("class_longest_wait_seconds", "The age of the oldest with an objective.", "class")
        for name, line in self.waiting().items():
            waiting.add_metric([name], line.requests)
            longest.add_metric([name], line.longest_seconds)
        yield from (requests, tokens, waiting, longest)

    def _record(self, event: RequestEnded) -> None:
        exchange = event.exchange
        if judged := judge(exchange, monotonic()):
            group, (verdict, tokens) = Group(exchange.service_class.name, exchange.tenant_label), judged
            counts = self._totals.get(group) or self._add(group)
            counts.requests[verdict] += 1
            counts.tokens[verdict] += round(tokens)

    def _add(self, group: Group) -> Counts:
        if len(self._totals) >= MOST_GROUPS:
            group = group._replace(tenant=OVERFLOW)
        return self._totals.setdefault(group, Counts())
