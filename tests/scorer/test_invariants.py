"""Drives the scheduler through random orders of events, and checks what must always hold."""

import math
import os
from functools import partial
from random import Random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from scorer.classes import ServiceClass, Tenant
from scorer.events import LineFull, NoEngine, Outcome, Request, Scrape, Usage
from scorer.prompt.chain import cut
from scorer.scheduler import Scheduler
from scorer.settings import Settings
from scorer.tickets import State, Ticket

PIECES = [Random(seed).randbytes(size) for seed, size in enumerate([0, 7, 64, 300, 5000, 40_000, 150_000])]
MAX_WAIT = 20.0
picks = st.integers(0, 1000)
pieces = st.integers(0, len(PIECES) - 1).map(lambda index: PIECES[index])
counts = st.none() | st.integers(0, 200_000)

CLASSES = [
    ServiceClass(),
    ServiceClass("first", 1),
    ServiceClass("brief", refuse_after=2),
    ServiceClass("batch", background=True),
]


def queue_of(ledger):
    copy = ledger._ends.newer
    while copy is not ledger._ends:
        yield copy
        copy = copy.newer


def nodes_of(node):
    for key, child in (node.children or {}).items():
        assert child.parent is node
        assert child.hashes[0] == key
        yield child
        yield from nodes_of(child)


class Events(RuleBasedStateMachine):
    @initialize(tokens=st.sampled_from([None, 3000, 60_000]))
    def start(self, tokens):
        self.scheduler = Scheduler(Settings(ledger_tokens=tokens, max_wait=MAX_WAIT, max_waiting=12))
        self.now, self.open, self.texts, self.engines = 0.0, [], [b""], []
        self.add_engine()
        self.add_engine()

    def settle(self):
        scheduler = self.scheduler
        for ticket in scheduler.due(self.now):
            assert self.now - ticket.submitted_at <= MAX_WAIT + 1e-6
            if ticket.engine is None:
                self.end(ticket, Outcome.REFUSED)
        assert scheduler.wake_at > self.now

    def end(self, ticket, outcome, *usage):
        self.open.remove(ticket)
        self.scheduler.finish(ticket, self.now, outcome, *usage)

    @rule()
    def add_engine(self):
        self.engines.append(self.scheduler.add_engine(f"pod-{len(self.engines)}"))

    @precondition(lambda self: self.scheduler.engines)
    @rule(pick=picks, change=st.sampled_from(["remove", "ready", "avoid", "restart"]))
    def change_engine(self, pick, change):
        engine = self.scheduler.engines[pick % len(self.scheduler.engines)]
        if change == "remove":
            self.scheduler.remove_engine(engine)
        elif change == "restart":
            engine.reset()
        else:
            engine.set_status(ready=engine.ready ^ (change == "ready"), avoided=change == "avoid")
        self.settle()

    @rule(
        requests=st.lists(st.tuples(picks, pieces, pieces), max_size=6),
        form=st.sampled_from(["turn", "text", "unreadable"]),
        stream=st.booleans(),
    )
    def submit(self, requests, form, stream):
        for pick, reply, piece in requests:
            earlier = self.texts[pick % len(self.texts)]
            text = earlier + reply + piece
            self.texts.append(text[:400_000])
            span = (len(earlier), len(earlier) + len(reply)) if form == "turn" else None
            chain = None if form == "unreadable" else cut(text, "m", reply=span)
            whose = {"service_class": CLASSES[pick % 4], "tenant": Tenant(str(pick % 3), 1 + pick % 3)}
            more = {"body_bytes": len(text), "urgency": pick % 5, "generates": pick % 7 > 0 or bool(chain)}
            ticket = Ticket(Request(chain, "m", stream, **whose, **more))
            try:
                if self.scheduler.submit(ticket, self.now):
                    assert ticket.engine.ready
                    assert 0 <= ticket.predicted_tokens <= ticket.prompt.tokens
                elif len(self.scheduler.waiting) == 1 and not any(
                    each.state is State.WAITING for each in self.open
                ):
                    assert min(ticket.costs, key=lambda cost: cost.total).engine.load.in_flight
                assert all(0 <= cost.matched <= ticket.prompt.tokens for cost in ticket.costs)
                assert all(0 <= cost.total < math.inf for cost in ticket.costs)
                self.open.append(ticket)
            except (NoEngine, LineFull):
                pass
            self.settle()

    @precondition(lambda self: self.open)
    @rule(pick=picks)
    def first_token(self, pick):
        self.scheduler.first_token(self.open[pick % len(self.open)], self.now)
        self.settle()

    @precondition(lambda self: self.open)
    @rule(
        pick=picks,
        outcome=st.sampled_from(Outcome),
        usage=st.builds(Usage, counts, counts, counts),
        many=picks,
        plausible=st.booleans(),
    )
    def finish(self, pick, outcome, usage, many, plausible):
        for _ in range(min(len(self.open), 1 + many % 3)):
            ticket = self.open[pick % len(self.open)]
            # A hit may move a branch point again, after the measurement.
            claim = ticket.assignment and ticket.assignment.claim
            path = ticket.prompt.path() if claim and not claim.fork else []
            if plausible:
                tokens = round(ticket.prompt.tokens)
                cached = usage.cached_tokens and min(tokens, usage.cached_tokens)
                usage = Usage(usage.prompt_tokens and tokens, cached, usage.output_tokens)
            self.end(ticket, outcome, usage)
            self.scheduler.finish(ticket, self.now, outcome)
            if path and usage.prompt_tokens and claim.measured:
                assert max(node.end for node in path[:2]) <= usage.prompt_tokens + 1e-6
        self.settle()

    @precondition(lambda self: self.scheduler.engines)
    @rule(
        pick=picks,
        growth=st.none() | st.integers(-1000, 100_000),
        hits=counts,
        waiting=st.none() | st.integers(0, 30),
    )
    def scrape(self, pick, growth, hits, waiting):
        engine = self.scheduler.engines[pick % len(self.scheduler.engines)]
        last = engine.scrape or Scrape(taken_at=0)
        if growth is None:
            # Only counters that match what was sent are learned from.
            growth = round(sum(claim.tokens for claim in engine.audit._uncounted))
        scrape = Scrape(
            taken_at=self.now,
            running=engine.load.in_flight,
            waiting=waiting,
            pinned_share=0.3,
            queries=max(0, (last.queries or 0) + growth),
            hits=None if hits is None else (last.hits or 0) + min(hits, abs(growth)),
            cache_tokens=100_000,
            block_tokens=512 if pick % 7 == 0 else 16,
        )
        self.scheduler.scraped(engine, scrape, self.now)
        self.settle()

    @rule(seconds=st.sampled_from([0.001, 0.3, 4, 30]))
    def pass_time(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now = min(until, self.scheduler.wake_at)
            self.settle()

    @invariant()
    def counts_match_the_open_requests(self):
        assert len(self.scheduler.waiting) == sum(ticket.state is State.WAITING for ticket in self.open)
        for engine in self.engines:
            assert engine.load.in_flight == sum(ticket.engine is engine for ticket in self.open)
            assert len(engine.load.prefilling) == sum(t.prefilling for t in self.open if t.engine is engine)
            totals = engine.audit.totals
            assert totals.false_hits <= totals.predicted + 1e-3
            assert not math.isnan(engine.load.prefill_ends_at + engine.load.step)

    @invariant()
    def ledgers_add_up_and_evict_oldest_first(self):
        nodes = list(nodes_of(self.scheduler.tree.root))
        assert all(node.copies or node.children or node.tickets for node in nodes)
        assert sum(node.tickets for node in nodes) == sum(
            ticket.request.chain is not None for ticket in self.open
        )
        for engine in self.engines:
            ledger, queue = engine.ledger, list(queue_of(engine.ledger))
            copies = [node.copies[ledger] for node in nodes if ledger in node.copies]
            reserved = sum(
                ticket.assignment.reserved_tokens for ticket in self.open if ticket.engine is engine
            )
            assert {copy for copy in copies if not copy.pins} == {copy for copy in queue if copy.node}
            assert ledger.pinned == pytest.approx(reserved + sum(c.size for c in copies if c.pins), abs=1e-3)
            assert ledger.idle == pytest.approx(sum(copy.size - copy.evicted for copy in queue), abs=1e-3)
            assert ledger.idle <= max(0, ledger.capacity - ledger.pinned) + 1e-3
            live = [copy.evicted < copy.size for copy in queue if copy.size > 1e-6]
            assert live == sorted(live)

    def teardown(self):
        for ticket in list(getattr(self, "open", ())):
            self.end(ticket, Outcome.ABORTED)
        for engine in getattr(self, "engines", ()):
            assert (engine.load.in_flight, engine.ledger.pinned, engine.load.prefilling) == (0, 0, {})
            engine.reset()
        if hasattr(self, "scheduler"):
            assert not self.scheduler.tree.root.children
            assert self.scheduler.waiting.held_bytes == 0
            policy = self.scheduler._policy
            assert not (policy.line._holdings or policy.line._seconds or policy.turns._desk._latest)
            assert self.scheduler.settled
            assert (
                self.scheduler.last_costs.keys()
                <= policy._affinity._taken.keys()
                == set(self.scheduler.engines)
            )


Events.TestCase.settings = settings(
    max_examples=50,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestEvents = Events.TestCase


@pytest.mark.parametrize("seed", range(int(os.environ.get("WALKS", "150"))))
def test_a_long_walk(seed):
    """Hypothesis keeps its runs short, and seldom gets as far as eviction and learning."""
    random, events = Random(seed), Events.__new__(Events)
    choice, pick = random.choice, partial(random.randint, 0, 1000)
    piece = partial(choice, choice([PIECES, PIECES[:5], PIECES[3:]]))
    weights, lies = [random.random() * most for most in (0.05, 0.15, 4, 3, 5, 4, 3)], random.random() ** 3

    def count():
        return choice([None, random.randint(0, choice([1, 300, 5000, 200_000]))])

    events.start(choice([None, None, 3000, 60_000]))
    for step, event in enumerate(random.choices(range(len(weights)), weights, k=400)):
        honest, engines = random.random() > lies, events.scheduler.engines
        if event == 0:
            events.add_engine()
        elif event == 1 and engines:
            events.change_engine(pick(), choice(["remove", "ready", "avoid", "restart"]))
        elif event == 2:
            requests = [(pick(), piece(), piece()) for _ in range(choice([1, 1, 4]))]
            events.submit(requests, choice(["turn", "text"] * 2 + ["unreadable"]), choice([True, False]))
        elif event == 3 and events.open:
            events.first_token(pick())
        elif event == 4 and events.open:
            outcome = choice([Outcome.DONE] * 4 + list(Outcome))
            events.finish(pick(), outcome, Usage(count(), count(), count()), pick(), honest)
        elif event == 5 and engines:
            growth = None if honest else random.randint(-1000, 100_000)
            events.scrape(pick(), growth, count(), choice([None, 0, random.randint(0, 30)]))
        elif event == 6:
            events.pass_time(choice([0.001, 0.3, 4, 30]))
        if not step % 20:
            events.counts_match_the_open_requests()
            events.ledgers_add_up_and_evict_oldest_first()
    events.teardown()
