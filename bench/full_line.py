"""The scheduler's CPU time for each event, while its waiting line is kept full."""

import gc
import itertools
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from random import Random
from time import thread_time

import numpy as np

from bench.replays.grid import MIDDLE
from bench.replays.markdown import table, verdict
from scorer.settings import Settings
from sim.replay.loop import Loop
from sim.replay.production import Production
from sim.traces.mixing import TrafficClass, load_traffic

LINE = Settings().max_waiting
WARM_UP_REQUESTS = 600
EVENTS_A_POD = 400  # enough for the requests that first fill the line to become late
TARGET_MS = 2
_KINDS = {
    "submit": "Arrival",
    "first_token": "First token",
    "finish": "End",
    "scraped": "Scrape",
    "due": "Timer",
}


class _Enough(Exception):
    pass


class _Timed:
    """Stands in for a scheduler. An event is one call and the `due` after it, or a `due` alone."""

    def __init__(self, scheduler, most):
        self._most = most
        self.events = []  # kind and seconds, from when the line was first full
        self._scheduler, self._was_full, self._last_call = scheduler, False, "due"

    def __getattr__(self, name):
        found = getattr(self._scheduler, name)
        self._was_full = self._was_full or len(self._scheduler.waiting) >= LINE
        if name not in _KINDS or not self._was_full:
            return found
        if name != "due" or self._last_call == "due":
            if len(self.events) == self._most:
                raise _Enough
            self.events.append([name, 0.0])
        self._last_call = name

        def timed(*arguments):
            began = thread_time()
            try:
                return found(*arguments)
            finally:
                self.events[-1][1] += thread_time() - began

        return timed


class _TopUp:
    """Arrivals: the first few at a moderate rate, to learn from, and then one whenever the line has room."""

    def __init__(self, trace, pods, scheduler):
        self._trace, self._speed, self._scheduler, self._sent = trace, pods / 8, scheduler, 0

    @property
    def next_at(self):
        if self._sent == len(self._trace.requests):
            raise _Enough
        if len(self._scheduler.waiting) >= LINE:
            return math.inf
        return self._trace.requests[min(self._sent, WARM_UP_REQUESTS)].at / self._speed

    def pop(self):
        self._sent += 1
        return self._sent - 1

    def class_of(self, _number):
        return self._trace.parts[0].traffic_class

    def ended(self, _number, _now):
        pass


def events_of(pods, tenants, background):
    trace, random = load_traffic([], [TrafficClass(sources=("batch",))]), Random(0)
    [part] = trace.parts
    trace.parts = (part._replace(traffic_class=replace(part.traffic_class, background=background)),)
    for request in trace.requests:
        request.tenant = f"tenant-{random.randrange(tenants)}"
    # Large blocks spare the engine models, which are not timed.
    setup = replace(MIDDLE, pods=pods, block_tokens=128, patience=math.inf)
    engines = setup.engines(trace)
    router = Production(trace, setup, engines, Settings())
    loop = Loop(trace, setup, engines, router)
    loop.arrivals = _TopUp(trace, pods, router.scheduler)
    router.scheduler = timed = _Timed(router.scheduler, EVENTS_A_POD * pods)
    gc.collect()
    gc.freeze()  # a live router has no trace for the collector to walk
    with suppress(_Enough):
        loop.run()
    gc.unfreeze()
    return timed.events


def _row(events):
    if not events:
        return ["The line never filled"]
    by_kind = defaultdict(list)
    for kind, seconds in events:
        by_kind[kind].append(1000 * seconds)
    times = np.concatenate(list(by_kind.values()))
    mean, p99 = times.mean(), np.percentile(times, 99)
    return [
        *(f"{each:.2f}: {verdict(each <= TARGET_MS)}" for each in (mean, p99)),
        f"{times.max():.1f}",
        *(f"{np.mean(by_kind[kind]):.2f}" if kind in by_kind else "" for kind in _KINDS),
    ]


async def full_line():
    rows = [
        [
            pods,
            f"{tenants:,}",
            "Background" if background else "Default",
            *_row(events_of(pods, tenants, background)),
        ]
        for pods, tenants, background in itertools.product((8, 64), (1, 1000), (False, True))
    ]
    table(
        f"The scheduler's CPU time for an event (ms), with {LINE:,} requests waiting",
        ["Pods", "Tenants", "Class", "Mean", "p99", "Most", *_KINDS.values()],
        rows,
        f"Up to {EVENTS_A_POD} events for each modelled pod, of the `batch` workload. "
        f"The target is {TARGET_MS} ms. The last columns are means by the kind of event.",
    )
    return []
