"""When each request is sent: by the trace's clock, or when an earlier one has ended."""

import math
from collections import Counter, defaultdict
from heapq import heappop, heappush
from random import Random

from scorer.errors import UserError
from sim.replay.setup import Setup
from sim.traces.trace import Trace

_LONGEST_SECONDS = 1e9  # past this, a float no longer resolves an engine's step well


class Arrivals:
    """A seed other than 0 shuffles the conversations, or the requests that share a timestamp."""

    def __init__(self, trace: Trace, setup: Setup) -> None:
        self.full_until = math.inf  # when a slot first finds no conversation left to take
        self._trace = trace
        self._slots = setup.slots(trace)
        self._due: list[tuple[float, float, int]] = []  # time, rank among equals, request
        requests, random = trace.requests, Random(setup.seed)
        if self._slots is None:
            self._due = sorted(
                (request.at / setup.speed, random.random() if setup.seed else 0, number)
                for number, request in enumerate(requests)
            )
            if self._due[-1][0] > _LONGEST_SECONDS:
                raise UserError(f"{trace.name}: the timestamps span over 30 years; check their unit")
            return
        self._followers: dict[int, list[int]] = defaultdict(list)
        openers: dict[int, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            if request.after is None:
                openers[self._conversation(number)].append(number)
            else:
                self._followers[request.after].append(number)
        self._unfinished = Counter(map(self._conversation, range(len(requests))))
        self._unopened = list(reversed(openers.values()))
        if setup.seed and trace.closed_loop:
            random.shuffle(self._unopened)
        self._ever_full = len(openers) >= self._slots
        for _ in range(min(self._slots, len(openers))):
            self._schedule(self._unopened.pop(), 0.0)

    @property
    def next_at(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def pop(self) -> int:
        return heappop(self._due)[2]

    def ended(self, number: int, now: float) -> None:
        if self._slots is None:
            return
        self._schedule(self._followers.get(number, []), now)
        conversation = self._conversation(number)
        self._unfinished[conversation] -= 1
        if not self._unfinished[conversation]:
            if self._unopened:
                self._schedule(self._unopened.pop(), now)
            elif self._ever_full:
                self.full_until = min(self.full_until, now)

    def _conversation(self, number: int) -> int:
        return self._trace.requests[number].conversation if self._trace.closed_loop else number

    def _schedule(self, numbers: list[int], now: float) -> None:
        for number in numbers:
            pause = self._trace.requests[number].at if self._trace.closed_loop else 0.0
            heappush(self._due, (now + pause, 0, number))
