"""The one object that the proxy, the gateway picker and the replay drive.

A driver submits a ticket and gets its engine at once or from a later `due`. It then reports the first
token, if it sees one, and calls `finish` however the request ends. Choosing and recording are one step,
so the next pick sees this one. After each event, and at `wake_at`, it calls `due`.
Drivers may read tickets and engines, but change them only through these methods and `Engine.set_status`.
"""

from typing import Final

from msgspec.structs import replace

from scorer.cache.tree import Tree
from scorer.cache.view import PromptView
from scorer.calibrate.outputs import OutputLengths
from scorer.calibrate.speed import Speed
from scorer.calibrate.usage import UsageCheck
from scorer.classes import Tenant
from scorer.engine import Engine
from scorer.events import LineFull, NoEngine, Outcome, Scrape, Usage
from scorer.policy import candidates
from scorer.policy.policy import Policy
from scorer.prompt.chain import Chain
from scorer.prompt.ratios import TokenRatios
from scorer.settings import Settings
from scorer.tickets import Cost, State, Ticket

_NO_USAGE: Final = Usage()


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engines: list[Engine] = []
        self.last_costs: dict[Engine, Cost] = {}  # Of the latest request placed that each could have taken.
        self.tree = Tree()
        self._ratios, self._outputs, self._usage = TokenRatios(), OutputLengths(), UsageCheck()
        self._speed = Speed()
        self._policy = Policy(settings, self.engines, self._outputs, self._speed)
        self.waiting, self._turns = self._policy.line, self._policy.turns

    @property
    def wake_at(self) -> float:
        """When to call `due` if nothing else happens first."""
        return self._turns.wake_at

    @property
    def settled(self) -> bool:
        """Whether `due` is sure to have nothing."""
        return self._turns.settled

    def add_engine(self, name: str) -> Engine:
        engine = Engine(name, self.settings, self._speed)
        self._policy.adding(engine)
        self.engines.append(engine)
        return engine

    def remove_engine(self, engine: Engine) -> None:
        """Its open requests still end with `finish`."""
        self.engines.remove(engine)
        engine.set_status(ready=False)
        self.last_costs.pop(engine, None)
        engine.reset()
        self._policy.removed(engine)

    def scraped(self, engine: Engine, scrape: Scrape, now: float) -> None:
        engine.observe(scrape, now)
        self._policy.scraped(engine, now)

    def recognise(self, chain: Chain, text: bytes) -> Chain:
        """For a driver that has the prompt's bytes: the chain, told which earlier prompt it continues."""
        turn = None if chain.previous else self.tree.short_turn(chain, text)
        return replace(chain, previous=turn) if turn else chain

    def submit(self, ticket: Ticket, now: float) -> bool:
        """True if the ticket has its engine now. Unless this raises, `finish` must follow."""
        if not (able := candidates.able(ticket, self.engines)):
            raise NoEngine
        self._enter(ticket, now)
        try:
            best = self._policy.choose(ticket, able, now)
        except LineFull:
            self.finish(ticket, now, Outcome.REFUSED)
            raise
        if best:
            self._place(ticket, best, now)
        else:
            ticket.state = State.WAITING
        return best is not None

    def adopt(self, ticket: Ticket, engine: Engine, now: float) -> None:
        """Record a placement that was decided elsewhere. `finish` must follow."""
        self._enter(ticket, now)
        self._place(ticket, self._policy.adopt(ticket, engine, now), now)

    def due(self, now: float) -> list[Ticket]:
        """The tickets that stop waiting now. One with no engine was `dropped`, or has nowhere left to go."""
        tickets = []
        for ticket, best in () if self.settled else self._turns.due(now):
            if best:
                self._place(ticket, best, now)
            tickets.append(ticket)
        return tickets

    def displace(self, tenant: Tenant, body_bytes: int) -> Ticket | None:
        """Make room for a tenant's request, by dropping one that waits for a heavier tenant, if any does.

        The dropped ticket is also among those of the next `due`.
        """
        return self._turns.displace(tenant, body_bytes)

    def first_token(self, ticket: Ticket, now: float) -> None:
        if ticket.state is State.PLACED and (assignment := ticket.assignment):
            ticket.state = State.DECODING
            assignment.engine.first_token(assignment, now)
            self._turns.engine_changed(assignment.engine)

    def finish(self, ticket: Ticket, now: float, outcome: Outcome, usage: Usage = _NO_USAGE) -> None:
        """Release everything that the ticket holds. Nothing else does, and a second call does nothing."""
        if ticket.state is State.FINISHED:
            return
        ticket.state, output = State.FINISHED, 0.0
        if assignment := ticket.assignment:
            engine = assignment.engine
            believed = self._usage.believed(ticket.prompt, usage, engine.context_limit)
            if believed.prompt_tokens:
                ticket.prompt.measure(believed.prompt_tokens)
            if believed.output_tokens and outcome is Outcome.DONE:
                self._outputs.learn(ticket.promise.outputs, believed.output_tokens)
            engine.release(assignment, outcome, believed, believed.output_tokens == usage.output_tokens, now)
            output = believed.output_tokens or engine.load.generated(assignment.entry)
            if not engine.ready and engine not in self.engines:
                engine.reset()
        self._policy.finished(ticket, output, now)
        ticket.prompt.close()

    def _enter(self, ticket: Ticket, now: float) -> None:
        request = ticket.request
        ticket.submitted_at = min(ticket.submitted_at, now)
        ratio = self._ratios.of(request.model, request.chain.kind) if request.chain else None
        ticket.prompt = PromptView(self.tree, request, ratio)
        self._policy.entered(ticket, now)

    def _place(self, ticket: Ticket, best: Cost, now: float) -> None:
        for cost in ticket.costs:
            self.last_costs[cost.engine] = cost
        if 0 < len(ticket.costs) < len(self.engines):
            ticket.excluded = candidates.exclusions(ticket, self.engines)
        self._policy.placing(ticket, best, now)
        ticket.assignment = best.engine.assign(ticket.prompt, ticket.promise, best.matched, now)
        ticket.state = State.PLACED
        self._policy.placed(ticket, best.engine, now)
