"""One absurd reply, scrape or request changes little, and a real change is still followed."""

from random import Random

import pytest
from msgspec.structs import replace

from scorer.events import Outcome, Request, Scrape, Usage
from scorer.prompt.chain import cut
from scorer.scheduler import Scheduler
from scorer.settings import Settings
from scorer.tickets import Ticket

CACHE = 100_000


class World:
    """One engine that holds all it is sent, and whose replies and scrapes are true unless told otherwise."""

    def __init__(self, seed=0, reports=True):
        self.random, self.reports = Random(seed), reports
        self.scheduler = Scheduler(Settings())
        self.engine = self.scheduler.add_engine("pod")
        self.system = self.random.randbytes(4096)
        self.texts, self.now = [], 0.0
        self.page = Scrape(
            taken_at=0, running=0, waiting=0, pinned_share=0, queries=0, hits=0, first_tokens=0,
            cache_tokens=CACHE, block_tokens=16, started_at=1e9,
        )  # fmt: skip
        self.scrape()

    def scrape(self, **lies):
        self.now += 0.01
        self.scheduler.scraped(self.engine, replace(self.page, taken_at=self.now, **lies), self.now)

    def serve(self, output=200, stall=(0, 0), during=None, bytes_per_token=4, **lies):
        again = len(self.texts) >= 20
        text = self.random.choice(self.texts) if again else self.system + self.random.randbytes(8192)
        tokens = len(text) // bytes_per_token
        cached = tokens - 16 if again else 1024 * bool(self.texts)
        self.texts += [] if again else [text]
        ticket = Ticket(Request(cut(text, "m", kind=0), "m"))
        assert self.scheduler.submit(ticket, self.now)
        self.now += 0.007 + 33e-6 * (tokens - cached) + stall[0]
        self.scheduler.first_token(ticket, self.now)
        page = self.page
        self.page = replace(
            page, queries=page.queries + tokens, hits=page.hits + cached, first_tokens=page.first_tokens + 1
        )
        if during is not None:
            self.scrape(**{"running": 1, "pinned_share": (tokens + output / 2) / CACHE} | during)
        self.now += 0.0072 * output + stall[1]
        usage = Usage(tokens, cached, output) if self.reports else Usage(None, None, output)
        self.scheduler.finish(ticket, self.now, Outcome.DONE, replace(usage, **lies))

    def run(self, requests, **options):
        for _ in range(requests):
            self.serve(during={}, **options)

    def learned(self):
        scheduler, engine = self.scheduler, self.engine
        return {
            "output": scheduler._outputs.all.mean,
            "service": scheduler._policy._demand.usual_seconds,
            "tokens per byte": scheduler._ratios.of("m", 0).per_byte,
            "reuse": 1 + scheduler._policy._reuse.chance(5),
            "prefill": engine.load.timing.speed.prefill,
            "decode": engine.load.timing.speed.decode,
            "capacity": engine.ledger.capacity,
            "room": engine.load.room,
            "block": engine.ledger.block_tokens,
            "caching": engine.caching,
            "foreign": 32 + engine.foreign,
            "held": sum(copy.size - copy.evicted for copy in engine.ledger.cached() if copy.node),
        }


def absurd(random):
    return random.choice([0, 1, 999_999_999, int(10 ** random.uniform(0, 7))])


def a_reply(world, random):
    fields = random.sample(["prompt_tokens", "cached_tokens", "output_tokens"], random.randint(1, 3))
    world.serve(during={}, **{field: absurd(random) for field in fields})


def a_stall(world, random):
    world.serve(during={}, stall=random.choice([(600, 0), (0, 600)]))


def a_scrape(world, random):
    fields = [name for name in Scrape.__struct_fields__ if name != "taken_at"]
    lies = {field: absurd(random) for field in random.sample(fields, random.choice([1, 1, 2, len(fields)]))}
    for _ in range(4):
        world.serve()
    world.serve(during=lies | ({"caching": False} if "caching" in lies else {}))


def a_huge_request(world, random):
    earlier = random.choice(world.texts)
    chain = cut(earlier + bytes(4 << 20), "m", kind=0, reply=(len(earlier), len(earlier) + 100))
    ticket = Ticket(Request(chain, "m", max_tokens=random.choice([1, 2**31 - 1])))
    world.scheduler.submit(ticket, world.now)
    world.scheduler.first_token(ticket, world.now) if random.random() < 0.5 else None
    world.scheduler.finish(ticket, world.now, random.choice([Outcome.REFUSED, Outcome.ABORTED]))


@pytest.mark.parametrize(
    ("outlier", "cases"), [(a_reply, 60), (a_scrape, 120), (a_stall, 12), (a_huge_request, 12)]
)
def test_one_outlier_moves_nothing_by_much(outlier, cases):
    for seed in range(cases):
        random = Random(seed)
        world = World(seed, reports=random.random() < 0.5)
        world.run(random.choice([24, 60]))
        before = world.learned()
        outlier(world, random)
        for _ in range(4):
            after = world.learned()
            del after["reuse"]
            assert after == pytest.approx({name: before[name] for name in after}, rel=0.3), seed
            world.scrape()
        assert world.engine.audit.totals.wipes == 0


def test_a_huge_request_leaves_the_chance_of_reuse_and_no_hashes_behind():
    usual, other = World(), World()
    for world in (usual, other):
        world.run(40)
    a_huge_request(other, Random(0))
    for world in (usual, other):
        world.run(30)
    assert other.learned() == pytest.approx(usual.learned(), rel=0.3)
    copies = [copy for copy in other.engine.ledger.cached() if copy.node]
    assert max(len(copy.node.hashes) for copy in copies) < 200


def test_replies_of_30_000_tokens_are_soon_the_usual():
    world = World()
    world.run(30)
    world.run(60, output=30_000)
    assert world.learned()["output"] > 15_000
    assert world.learned()["decode"] < 1.5


def test_rare_long_replies_count_in_full():
    world, averages = World(), []
    for _ in range(20):
        world.serve(output=30_000)
        for _ in range(19):
            world.serve(output=100)
            averages.append(world.learned()["output"])
    assert sum(averages[-19:]) / 19 == pytest.approx(30_000 / 20 + 95, rel=0.1)


def test_an_engine_that_stays_slow_is_soon_known_to_be():
    world = World()
    world.run(30)
    world.run(20, stall=(0, 9 * 0.0072 * 200))
    assert world.learned()["decode"] > 4


@pytest.mark.parametrize("reports", [True, False])
def test_text_that_is_far_denser_than_the_guess_is_learned(reports):
    world = World(reports=reports)
    world.scrape(cache_tokens=10 * CACHE)
    world.page = replace(world.page, cache_tokens=10 * CACHE)
    world.run(12, bytes_per_token=1 if reports else 2)
    assert world.learned()["tokens per byte"] == pytest.approx(1 if reports else 0.5, rel=0.2)


@pytest.mark.parametrize(
    ("change", "name", "expected"),
    [
        ({"cache_tokens": 20_000}, "capacity", 20_000),
        ({"block_tokens": 784}, "block", 784),
        ({"caching": False}, "caching", False),
        ({"running": 256, "waiting": 4000}, "foreign", 32 + 4256),
        ({"started_at": 2e9}, "held", 0),
        ({"queries": 0, "hits": 0}, "held", 0),
        ({"queries": 10**7}, "held", 0),
    ],
)
def test_a_real_change_is_believed_at_the_second_scrape(change, name, expected):
    world = World()
    world.run(30)
    world.scrape()
    world.page = replace(world.page, **change)
    world.scrape()
    assert world.learned()[name] != expected
    world.scrape()
    assert world.learned()[name] == expected


def test_a_restart_is_believed_at_once_after_an_outage():
    world = World()
    world.run(5)
    world.engine.set_status(ready=False)
    world.scrape(started_at=2e9, queries=0)
    assert world.learned()["held"] == 0


def test_invented_models_push_out_only_each_other():
    world = World()
    world.run(5, bytes_per_token=3)
    learned = world.learned()["tokens per byte"]
    for number in range(4200):
        ticket = Ticket(Request(cut(b"a few words", str(number)), str(number)))
        world.scheduler.submit(ticket, world.now)
        world.scheduler.finish(ticket, world.now, Outcome.DONE, Usage(4))
    assert world.learned()["tokens per byte"] == learned > 0.3
