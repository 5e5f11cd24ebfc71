"""The figures of a run. docs/replay.md defines each."""

import math
from collections.abc import Sequence
from typing import Final

import msgspec
import numpy as np

from scorer.errors import UserError
from sim.replay.job import Job
from sim.replay.setup import Slo

WARM_UP_SHARE: Final = 0.1


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    policy: str
    # The whole run.
    requests: int
    prompt_tokens: int
    skipped: int
    refused: int
    # The measured part.
    measured_requests: int
    measured_prompt_tokens: int
    measured_seconds: float
    hit_rate: float
    false_hit_rate: float
    false_miss_rate: float
    overlooked_rate: float
    overlooked_tokens: int
    slo_attainment: float
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    tpot_mean: float
    e2e_mean: float
    e2e_p99: float
    router_wait_mean: float
    throughput: float
    goodput: float
    output_tokens_per_second: float
    preemptions: int
    imbalance: float
    pod_requests: list[int]
    pod_prefill_tokens: list[int]

    @property
    def wrong_rate(self) -> float:
        return self.false_hit_rate + self.false_miss_rate


def measured(jobs: Sequence[Job], full_until: float) -> Sequence[Job]:
    """Those that arrived after the warm-up and, unless too few did, while a closed loop was full."""
    warm = jobs[int(len(jobs) * WARM_UP_SHARE) :]
    while_full = [job for job in warm if job.arrived_at <= full_until]
    return while_full if len(while_full) > len(jobs) * WARM_UP_SHARE else warm


def meets(job: Job, slo: Slo) -> bool:
    return job.first_token_at - job.arrived_at <= slo.ttft and _token_seconds(job) <= slo.token_seconds


def figures_of(
    policy: str, jobs: Sequence[Job], full_until: float, slo: Slo, pods: int, skipped: int
) -> Figures:
    """`jobs` are in order of arrival. `full_until` is infinite unless the loop was closed."""
    counted = measured(jobs, full_until)
    served = [job for job in counted if not job.refused]
    if not served:
        raise UserError(f"no request was served after the warm-up; {skipped} were too long")
    start = counted[0].arrived_at
    if start < counted[-1].arrived_at <= full_until < math.inf:
        completed = [job for job in jobs if start < job.finished_at <= full_until]
        seconds = offered_seconds = full_until - start
    else:
        completed = served
        seconds = max(job.finished_at for job in served) - start
        offered_seconds = counted[-1].arrived_at - start or seconds

    tokens = sum(job.request.prompt_tokens for job in served)
    errors = np.array([job.predicted_tokens - job.cached_tokens for job in served])
    overlooked = sum(job.overlooked_tokens for job in served)
    ttft = np.array([job.first_token_at - job.arrived_at for job in served])
    e2e = np.array([job.finished_at - job.arrived_at for job in served])
    pod_requests, pod_prefill = [0] * pods, [0] * pods
    for job in served if pods else ():
        pod_requests[job.pod] += 1
        pod_prefill[job.pod] += job.request.prompt_tokens - job.cached_tokens
    return Figures(
        policy=policy,
        requests=len(jobs),
        prompt_tokens=sum(job.request.prompt_tokens for job in jobs),
        skipped=skipped,
        refused=sum(job.refused for job in jobs),
        measured_requests=len(counted),
        measured_prompt_tokens=tokens,
        measured_seconds=seconds,
        hit_rate=sum(job.cached_tokens for job in served) / tokens,
        false_hit_rate=int(errors[errors > 0].sum()) / tokens,
        false_miss_rate=int(-errors[errors < 0].sum()) / tokens,
        overlooked_rate=overlooked / tokens,
        overlooked_tokens=overlooked,
        slo_attainment=sum(meets(job, slo) for job in served) / len(counted),
        ttft_mean=float(ttft.mean()),
        ttft_p50=float(np.percentile(ttft, 50)),
        ttft_p90=float(np.percentile(ttft, 90)),
        ttft_p99=float(np.percentile(ttft, 99)),
        tpot_mean=sum(map(_token_seconds, served)) / len(served),
        e2e_mean=float(e2e.mean()),
        e2e_p99=float(np.percentile(e2e, 99)),
        router_wait_mean=sum(job.placed_at - job.arrived_at for job in served) / len(served),
        throughput=len(completed) / seconds,
        goodput=sum(meets(job, slo) for job in completed) / offered_seconds,
        output_tokens_per_second=sum(job.request.output_tokens for job in completed) / seconds,
        preemptions=sum(job.preemptions for job in served),
        imbalance=max(pod_prefill) * pods / sum(pod_prefill) if pods else 0.0,
        pod_requests=pod_requests,
        pod_prefill_tokens=pod_prefill,
    )


def _token_seconds(job: Job) -> float:
    return (job.finished_at - job.first_token_at) / max(1, job.request.output_tokens - 1)
