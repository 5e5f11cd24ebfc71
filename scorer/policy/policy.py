"""The policy's parts, joined. Each hears of the events it needs, and keeps its own records."""

from collections.abc import Sequence

from scorer.calibrate.demand import Demand
from scorer.calibrate.outputs import OutputLengths
from scorer.calibrate.reuse import Reuse
from scorer.calibrate.speed import Speed
from scorer.engine import Engine
from scorer.policy.admission import Gate
from scorer.policy.affinity import Affinity
from scorer.policy.bookings import Bookings
from scorer.policy.candidates import preferred
from scorer.policy.cost import Pricer, cheapest
from scorer.policy.deadlines import Deadlines
from scorer.policy.line import Line
from scorer.policy.misses import promise_to
from scorer.policy.shares import Shares
from scorer.policy.turns import Turns
from scorer.settings import Settings
from scorer.tickets import Cost, Ticket


class Policy:
    def __init__(
        self, settings: Settings, engines: Sequence[Engine], outputs: OutputLengths, pool: Speed
    ) -> None:
        """`engines` is the scheduler's own list, which changes with the pool."""
        self._settings, self._engines, self._outputs, self._turn = settings, engines, outputs, 0
        self._demand, self._reuse, self._affinity, self._shares = Demand(), Reuse(), Affinity(pool), Shares()
        self._pricer = Pricer(self._affinity, self._reuse, Gate(self._demand, self._reuse, outputs), pool)
        self.line = Line(settings)
        deadlines = Deadlines(settings, engines, self.line, self._demand, self._reuse)
        self.turns = Turns(engines, self.line, deadlines, self._pricer, self._shares, self._demand)

    def adding(self, engine: Engine) -> None:
        self._affinity.add(engine)

    def removed(self, engine: Engine) -> None:
        self._affinity.drop(engine)
        self._reuse.drop(engine.cache)

    def scraped(self, engine: Engine, now: float) -> None:
        self._reuse.assess(engine.cache, now)
        self._affinity.scraped(engine)
        self._shares.review(self._backlogged, now)

    def _backlogged(self, tenant: str) -> bool:
        return self.line.count_of(tenant) > 2 * len(self._engines)

    def entered(self, ticket: Ticket, now: float) -> None:
        prompt, flow = ticket.prompt, self._shares.flow(ticket.request, now)
        outputs = self._outputs.like(ticket.request, prompt.tokens)
        objective = self._settings.objective
        ticket.promise = promise_to(prompt, flow, ticket.submitted_at, objective, outputs, self._demand)
        if ticket.promise.value:
            self._demand.arrived(now)

    def choose(self, ticket: Ticket, able: list[Engine], now: float) -> Cost | None:
        """Where a new request goes now, or None if it waits."""
        rule, generates = self._settings.policy, ticket.request.generates
        if rule == "default" and generates and now < ticket.submitted_at + self._settings.max_wait:
            return self.turns.arrive(ticket, able, now)
        engines = preferred(ticket, able)
        if rule == "default" and generates:
            ticket.costs = self._pricer.costs(ticket, engines, Bookings(), True, now)
            return cheapest(ticket.costs)
        costs = ticket.costs = self._pricer.without_misses(ticket, engines, {}, now)
        self._turn += 1
        turn = self._turn % len(costs)
        if rule == "round-robin":
            return costs[turn]
        return min([*costs[turn:], *costs[:turn]], key=lambda cost: cost.engine.load.in_flight)

    def adopt(self, ticket: Ticket, engine: Engine, now: float) -> Cost:
        return self._pricer.without_misses(ticket, [engine], {}, now)[0]

    def placing(self, ticket: Ticket, best: Cost, now: float) -> None:
        """The engine's cache and load do not show the request yet."""
        prompt, promise = ticket.prompt, ticket.promise
        if not ticket.request.generates:
            return
        seconds = best.engine.load.engine_seconds(prompt.tokens, best.matched, promise.outputs.mean)
        self._shares.charge(ticket.request, seconds, now)
        if promise.value:
            self._demand.learn_size(prompt.tokens + promise.outputs.mean, seconds)
        # A placement that was decided elsewhere has no costs, and its wait is unknown.
        if ticket.costs and (left := promise.first_token_by - now - best.work) > 0:
            waited = now - ticket.submitted_at
            self._demand.learn_wait(promise.flow.rank, waited / (waited + left), promise.value, now)
        self._affinity.placed(prompt, best.engine)
        self._reuse.learn(prompt, now)

    def placed(self, ticket: Ticket, engine: Engine, now: float) -> None:
        self._reuse.placed(engine.cache, ticket.prompt.tokens - ticket.predicted_tokens, now)

    def finished(self, ticket: Ticket, output: float, now: float) -> None:
        if not (engine := ticket.engine):
            self.turns.forget(ticket)
        elif ticket.request.generates:
            tokens, seconds = ticket.prompt.tokens, engine.load.engine_seconds
            charged = seconds(tokens, tokens, ticket.promise.outputs.mean)
            self._shares.charge(ticket.request, seconds(tokens, tokens, output) - charged, now)
            self.turns.engine_changed(engine)
