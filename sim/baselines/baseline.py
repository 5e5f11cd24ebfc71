"""What all baselines share: a ledger, and counts of the work that they have sent to each pod."""

from collections.abc import Iterable, Sequence
from random import Random

from sim.baselines.ledgers import Exact, Ledger
from sim.engine.scheduler import Engine
from sim.replay.job import Job, Router
from sim.replay.setup import Setup
from sim.traces.trace import Trace

# vLLM's default. A trace's larger blocks are only its resolution, and must not resize these ledgers.
VLLM_BLOCK_TOKENS = 16


class Baseline(Router):
    def __init__(self, trace: Trace, setup: Setup, engines: list[Engine], exact: bool) -> None:
        self.setup, self.engines, self.exact = setup, engines, exact
        self.segments = trace.segments
        self.pods = range(len(engines))
        self.advertised_tokens = max(1, round(engines[0].capacity_tokens * setup.advertised_ratio))
        self.advertised_block = setup.block_tokens or VLLM_BLOCK_TOKENS
        self.ledger = Exact(engines, trace.segments) if exact else self.own_ledger()
        self.in_flight = [0] * len(engines)
        self.prefill_tokens = [0] * len(engines)  # thought uncached, of requests with no first token yet
        self.prefilling: list[dict[Job, int]] = [{} for _ in engines]  # the same by request, oldest first
        self._random = Random(f"ties {setup.seed}")
        self.prepare()

    def own_ledger(self) -> Ledger:
        return Ledger(len(self.pods))

    def prepare(self) -> None:
        """Set up whatever else the rule keeps."""

    def choose(self, job: Job, matches: list[int], now: float) -> int:
        raise NotImplementedError

    def submit(self, job: Job, now: float) -> bool:
        matches = self.ledger.match(job, now)
        pod = self.choose(job, matches, now)
        self.place(job, pod, matches[pod], now)
        return True

    def place(self, job: Job, pod: int, match: int, now: float) -> None:
        # Rounded as the engine will, so that only real mistakes count against the ledger.
        block = self.engines[pod].block_size
        job.pod, job.predicted_tokens = pod, min(match, job.request.prompt_tokens - 1) // block * block
        self.ledger.add(job, now)
        self.in_flight[pod] += 1
        self.prefilling[pod][job] = job.request.prompt_tokens - match
        self.prefill_tokens[pod] += self.prefilling[pod][job]

    def first_token(self, job: Job, now: float) -> None:
        self.prefill_tokens[job.pod] -= self.prefilling[job.pod].pop(job)
        self.ledger.prefilled(job)

    def finish(self, job: Job, now: float) -> None:
        if not job.stream:
            self.first_token(job, now)
        self.in_flight[job.pod] -= 1
        self.ledger.release(job)

    def cheapest(self, costs: Sequence[float], among: Iterable[int] | None = None) -> int:
        """Ties are broken at random."""
        pods = list(among or self.pods)
        lowest = min(costs[pod] for pod in pods)
        return self._random.choice([pod for pod in pods if costs[pod] <= lowest + 1e-6])

    def peak_prefill_rate(self) -> float:
        """Tokens a second as llm-d's guide calibrates it: one cold prompt of a full step, on an idle pod."""
        profile = self.setup.profile
        tokens = profile.max_batch_tokens
        return tokens / (profile.step_seconds + profile.prefill_seconds(0, tokens))


class RoundRobin(Baseline):
    _last = -1

    def choose(self, job: Job, matches: list[int], now: float) -> int:
        self._last = (self._last + 1) % len(self.pods)
        return self._last


class LeastRequests(Baseline):
    def choose(self, job: Job, matches: list[int], now: float) -> int:
        return self.cheapest(self.in_flight)
