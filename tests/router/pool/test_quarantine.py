"""The quarantine's verdicts, on a clock that the tests move."""

import itertools
from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest

from router.pool.quarantine import Quarantine
from router.pool.visits import Fault, Visits
from router.refusals import Refusal


@dataclass(eq=False)
class Pod:
    name: str = "pod"
    passed_at: float = 0.0


class Scene:
    """A pool whose pods are replaced as soon as they die. Requests are their digests."""

    def __init__(self, monkeypatch, pods):
        self.now, self.pods, self.visits = 0.0, [Pod() for _ in range(pods)], Visits()
        self.quarantine = Quarantine(self.visits)
        for module in ("quarantine", "visits"):
            monkeypatch.setattr(f"router.pool.{module}.monotonic", lambda: self.now)

    def status(self, request):
        try:
            self.quarantine.check(request)
        except Refusal as refusal:
            return refusal.status
        return 200

    def send(self, request, pod=0):
        return self.visits.begin(self.pods[pod], request, str(request))

    def kill(self, pod=0, after=0.0, fault=Fault.BROKEN):
        """Gives the requests that it had."""
        self.now += after
        dead, self.pods[pod] = self.pods[pod], Pod(passed_at=self.now)
        lost = sorted(self.visits.open.get(dead, ()), key=lambda visit: visit.digest)
        for visit in lost:
            self.visits.end(visit, fault)
        self.quarantine.pod_died(dead, len(self.pods) - 1)
        return [visit.digest for visit in lost]

    def crash(self, request, fault=Fault.BROKEN):
        self.send(request)
        self.kill(after=0.02, fault=fault)


@pytest.fixture
def scene(monkeypatch):
    return Scene(monkeypatch, 4)


@pytest.mark.parametrize(("fault", "at_first"), [(Fault.BROKEN, 503), (Fault.ERROR, 422)])
def test_two_crashes_in_a_calm_pool_bar_a_request(scene, fault, at_first):
    scene.crash(1, fault)
    assert scene.status(1) == 200
    scene.crash(1, fault)
    assert scene.status(1) == at_first
    scene.kill(after=30)
    assert scene.status(1) == 422


@pytest.mark.parametrize("fault", [Fault.BROKEN, Fault.ERROR])
@pytest.mark.parametrize("order", ["other own own", "own other own", "own own other"])
def test_two_deaths_in_a_wave_prove_nothing(scene, order, fault):
    for death in order.split():
        scene.crash(1, fault) if death == "own" else scene.kill(after=0.3)
    assert scene.status(1) == 200


def test_a_request_that_crashes_pods_is_still_stopped_in_a_wave(monkeypatch):
    scene = Scene(monkeypatch, 8)
    for _ in range(3):
        for request in (1, 2):
            scene.crash(request)
    scene.now += 5
    assert (scene.status(1), scene.status(2)) == (422, 422)


def test_timing_out_on_two_frozen_pods_proves_nothing(scene):
    """The router's own timer makes the two ages equal."""
    for pod in (0, 1):
        scene.pods[pod].passed_at = scene.now - 0.1
        scene.send(1, pod)
        scene.kill(pod, after=1.0, fault=Fault.SILENT)
    assert scene.status(1) == 200


def test_failing_on_two_pods_that_die_seconds_later_proves_nothing(scene):
    for pod in (0, 1):
        visit = scene.send(1, pod)
        scene.now += 0.1
        scene.visits.end(visit, Fault.ERROR)
        scene.pods[pod].passed_at = scene.now + 2.9
        scene.kill(pod, after=3)
    assert scene.status(1) == 200


@pytest.mark.parametrize(("pods", "deaths", "seconds"), [(4, 3, 0.5), (4, 8, 4), (32, 32, 2), (32, 32, 20)])
def test_waves_of_deaths_under_harmless_traffic_bar_nothing(monkeypatch, pods, deaths, seconds):
    barred = []
    for seed in range(10):
        scene, random, requests = Scene(monkeypatch, pods), Random(seed), itertools.count()
        lost = Counter()
        for moment in sorted(1 + random.uniform(0, seconds) for _ in range(deaths)):
            while (arrival := scene.now + random.expovariate(4 * pods)) < moment:
                scene.now = arrival
                scene.send(next(requests), random.randrange(pods))
            for visit in [visit for visits in scene.visits.open.values() for visit in visits]:
                if moment - visit.sent_at > 1:
                    scene.visits.end(visit, None)
                    scene.quarantine.served(visit)
            dead = random.randrange(pods)
            for request in scene.kill(dead, after=moment - scene.now):
                lost[request] += 1
                if scene.status(request) == 200:
                    scene.send(request, (dead + random.randrange(1, pods)) % pods)
        scene.now += 5
        # Nothing tells a request that was on every pod that died from one that killed them.
        barred += [seed for request in lost if lost[request] < deaths and scene.status(request) != 200]
    assert not barred
