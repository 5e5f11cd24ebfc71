"""What became of each request in a replay, for the scores that its figures do not give."""

import msgspec

from scorer.settings import Settings
from sim.baselines.programs import programs_of
from sim.replay.measure import measured, meets, tokens_of
from sim.replay.run import replay
from sim.scenario.setup import Setup
from sim.traces.trace import Trace


class Fate(msgspec.Struct, frozen=True, array_like=True):
    arrived_at: float
    wait: float  # for its first token, its refusal or giving up
    ended_at: float
    tokens: int
    served: bool
    on_time: bool
    measured: bool
    follow_up: bool
    background: bool
    tenant: str | None


def fates(trace: Trace, policy: str, setup: Setup, settings: Settings) -> list[Fate]:
    run = replay(trace, policy, setup, settings)
    counted, first_turns = set(measured(run.jobs, run.full_until)), programs_of(trace).ids
    return [
        Fate(
            arrived_at=job.arrived_at,
            wait=(job.finished_at if job.failed else job.first_token_at) - job.arrived_at,
            ended_at=job.finished_at,
            tokens=tokens_of(job.request),
            served=not job.failed,
            on_time=meets(job, setup.slo),
            measured=job in counted,
            follow_up=first_turns[job.number] != job.number,
            background=job.traffic_class.background,
            tenant=job.request.tenant,
        )
        for job in run.jobs
    ]
