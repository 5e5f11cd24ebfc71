"""One router against three that are dealt requests at random, with and without Redis."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random

from bench.replays.lab import CLAUDE_CODE, CONVERSATION, MAX_TURNS, SYNTHETIC, TRACE_FILES
from bench.replays.markdown import table, verdict
from bench.replicas.fleet import replicas
from bench.rig.routers import objective_flags
from scorer.settings import Settings
from scorer.tickets import Ticket
from sim.pod.launch import launch_pods
from sim.replay.figures import Figures, figures_of
from sim.replay.live import LiveReplay
from sim.replay.loop import Loop
from sim.replay.production import Production
from sim.scenario.job import Job, Router
from sim.scenario.setup import Setup
from sim.traces.load import load_trace
from sim.traces.trace import Limits, Trace
from tests.valkey import Valkey

FLEETS = {"One router": (1, False), "Three, with Redis": (3, True), "Three, no Redis": (3, False)}
TIME_SCALE = 0.2
EVENT_SECONDS = 0.005
LIVE_SETUP = Setup(concurrency=96)
# Loads at which placement matters: a busy pool, and a quarter more.
PUBLIC_LOADS = {CONVERSATION: (2.9, 3.6), SYNTHETIC: (2.9, 3.6), CLAUDE_CODE: (42, 53)}


class _DealtReplay(LiveReplay):
    def __init__(self, trace: Trace, urls: Sequence[str]) -> None:
        super().__init__(trace, LIVE_SETUP, urls[0], TIME_SCALE)
        self._urls, self._deal = urls, Random(0)

    async def _send(self, job: Job) -> None:
        self._url = self._deal.choice(self._urls)
        await super()._send(job)
        # Once the last conversation has begun, later requests are not measured.
        while self._arrivals.full_until < math.inf and self._arrivals.next_at < math.inf:
            self._arrivals.pop()


async def live() -> None:
    trace, rows, runs = load_trace(["agent"], Limits()), [], []
    scaled = (f"--probe-interval={TIME_SCALE}", *objective_flags(LIVE_SETUP.slo, TIME_SCALE))
    for name, (count, shared) in FLEETS.items():
        async with (
            Valkey() as valkey,
            launch_pods(LIVE_SETUP.pods, f"--time-scale={TIME_SCALE}") as pods,
            replicas(count, pods, *scaled, *([f"--redis={valkey.url}"] if shared else [])) as fleet,
        ):
            runs.append((await _DealtReplay(trace, [replica.url for replica in fleet]).run()).figures)
        run = runs[-1]
        met = _verdict(runs[0], run) if shared else ""
        rows.append(
            [name, f"{run.hit_rate:.1%}", f"{run.goodput:.2f}", f"{run.ttft_p50:.2f}", run.refused, met]
        )
    columns = ["Routers", "Hit rate", "Goodput (req/s)", "Median TTFT (s)", "Failed", "2 points and 10%"]
    note = f"Real routers and Valkey; 8 simulated pods; `agent`, 96 at once, at time scale {TIME_SCALE}."
    table("Three replicas, live", columns, rows, note)


class _Replica(Production):
    def adopt(self, job: Job, theirs: Ticket, pod: int, now: float) -> None:
        ticket = Ticket(theirs.request)
        self._tickets[job] = ticket
        self.scheduler.adopt(ticket, self._views[pod], now)


class _Fleet(Router):
    """Schedulers in simulated time, each with its own waiting line."""

    scrape_interval = Production.scrape_interval

    def __init__(self, members: list[_Replica], shared: bool) -> None:
        self._members, self._shared, self._deal = members, shared, Random(0)
        self._owners: dict[Job, _Replica] = {}
        self._events: deque[tuple[float, _Replica, Callable[..., None], tuple[object, ...]]] = deque()

    @property
    def wake_at(self) -> float:
        next_event_at = self._events[0][0] if self._events else math.inf
        return min(next_event_at, *(member.wake_at for member in self._members))

    def submit(self, job: Job, now: float) -> bool:
        member = self._owners[job] = self._deal.choice(self._members)
        if placed := member.submit(job, now):
            self._placed(job, now)
        return placed

    def due(self, now: float) -> Sequence[Job]:
        while self._events and self._events[0][0] <= now:
            _, peer, method, arguments = self._events.popleft()
            method(peer, *arguments, now)
        return [self._placed(job, now) for member in self._members for job in member.due(now)]

    def scrape(self, now: float) -> None:
        for member in self._members:
            member.scrape(now)

    def first_token(self, job: Job, now: float) -> None:
        self._owners[job].first_token(job, now)
        self._tell(self._owners[job], now, _Replica.first_token, job)

    def finish(self, job: Job, now: float) -> None:
        self._owners[job].finish(job, now)
        self._tell(self._owners.pop(job), now, _Replica.finish, job)

    def _placed(self, job: Job, now: float) -> Job:
        owner = self._owners[job]
        if not job.refused:
            self._tell(owner, now, _Replica.adopt, job, owner._tickets[job], job.pod)
        return job

    def _tell(self, owner: _Replica, now: float, method: Callable[..., None], *arguments: object) -> None:
        peers = [member for member in self._members if self._shared and member is not owner]
        self._events.extend((now + EVENT_SECONDS, peer, method, arguments) for peer in peers)


def _replay(trace: Trace, setup: Setup, count: int, shared: bool) -> Figures:
    engines = setup.engines(trace)
    members = [_Replica(trace, setup, engines, Settings()) for _ in range(count)]
    loop = Loop(trace, setup, engines, _Fleet(members, shared))
    loop.run()
    return figures_of("default", loop.jobs, loop.arrivals.full_until, setup.slo, setup.pods, 0)


def _cases(traces: Path | None) -> Iterator[tuple[str, Trace, Setup]]:
    if traces is None:
        yield "`chat`, speed 4", load_trace(["chat"], Limits()), Setup(speed=4)
        yield "`agent`, 96 at once", load_trace(["agent"], Limits()), LIVE_SETUP
        return
    for name, loads in PUBLIC_LOADS.items():
        trace = load_trace([str(traces / TRACE_FILES[name])], Limits(max_turns=MAX_TURNS))
        for load in loads:
            if trace.closed_loop:
                yield f"{name}, {load} at once", trace, Setup(concurrency=int(load))
            else:
                yield f"{name}, speed {load}", trace, Setup(speed=load)


def offline(traces: Path | None) -> None:
    rows = []
    for name, trace, setup in _cases(traces):
        runs = [_replay(trace, setup, *fleet) for fleet in FLEETS.values()]
        rows.append([name, *(f"{run.hit_rate:.1%}, {run.goodput:.2f}" for run in runs), _verdict(*runs[:2])])
    note = (
        f"Hit rate, and goodput in requests/s, on 8 simulated pods. Events take {EVENT_SECONDS * 1e3:g} ms."
    )
    table("Three replicas, in simulated time", ["Workload", *FLEETS, "2 points and 10%"], rows, note)


def _verdict(one: Figures, three: Figures) -> str:
    return verdict(three.hit_rate >= one.hit_rate - 0.02 and three.goodput >= 0.9 * one.goodput)
