"""NVIDIA Dynamo's KV router, without KV events."""

from sim.baselines.baseline import Baseline
from sim.baselines.ledgers import Expiring, Holds, Ledger, PinningLru
from sim.replay.job import Job


class Dynamo(Baseline):
    """The prefill that a pod would have to do, plus the distinct tokens that it would have in flight."""

    TTL_SECONDS = 120

    def own_ledger(self) -> Ledger:
        return Expiring(len(self.pods), self.segments, self.TTL_SECONDS)

    def prepare(self) -> None:
        self._active = [Holds(self.segments) for _ in self.pods]

    def choose(self, job: Job, matches: list[int], now: float) -> int:
        path = job.request.path
        # The prompt's own length is in both terms for every pod, so it is left out.
        pod = self.cheapest(
            [
                self.prefill_tokens[pod] - matches[pod] + active.tokens - active.match(path)
                for pod, active in enumerate(self._active)
            ]
        )
        self._active[pod].add(path)
        return pod

    def finish(self, job: Job, now: float) -> None:
        super().finish(job, now)
        self._active[job.pod].remove(job.request.path)


class DynamoLru(Dynamo):
    def own_ledger(self) -> Ledger:
        return PinningLru(len(self.pods), self.segments, self.advertised_tokens)
