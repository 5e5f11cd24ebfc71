"""The one object that the proxy, the gateway picker and the replay drive.

A driver submits a ticket and gets its engine at once or from a later `due`. It then reports the first
token, if it sees one, and calls `finish` however the request ends. Choosing and recording are one step,
so the next pick sees this one.
"""

import math
from statistics import median
from typing import Final

from scorer.cost import costs
from scorer.engine import Engine
from scorer.events import NoEngine, Outcome, Scrape, Ticket, Usage
from scorer.ledger import matches, seen
from scorer.settings import Settings
from scorer.speed import Slowness
from scorer.tree import Tree
from scorer.weights import Weights

_NO_USAGE: Final = Usage()
_BYTES_PER_TOKEN: Final = 4
_OUTPUT_MEMORY: Final = 0.98


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engines: list[Engine] = []
        self.wake_at = math.inf
        """When to call `due` if nothing else happens first."""
        self.waiting: list[Ticket] = []
        self._tree = Tree()
        self._weights = Weights()
        self._usual_output = 256.0
        self._turn = 0

    def add_engine(self, name: str, now: float) -> Engine:
        known = [engine.slowness for engine in self.engines] or [Slowness()]
        slowness = Slowness(median(s.prefill for s in known), median(s.decode for s in known))
        engine = Engine(name, self.settings, self._weights, slowness)
        self.engines.append(engine)
        return engine

    def remove_engine(self, engine: Engine) -> None:
        """Its open requests still end with `finish`."""
        self.engines.remove(engine)
        engine.ready = False
        engine.reset()

    def scraped(self, engine: Engine, scrape: Scrape, now: float) -> None:
        engine.observe(scrape, now)

    def submit(self, ticket: Ticket, now: float) -> bool:
        """True if the ticket has its engine now. Unless this raises, `finish` must follow."""
        engines = self._candidates(ticket)
        if not engines:
            raise NoEngine
        self._enter(ticket, now)
        path = ticket.leaf.path() if ticket.leaf else []
        ticket.costs = options = costs(ticket, path, engines, self._tree.requests, now)
        ticket.seen_tokens = seen(path)
        if len(engines) < len(self.engines):
            chosen = set(engines)
            ticket.excluded = [(e, _why_not(e, ticket)) for e in self.engines if e not in chosen]
        self._turn += 1
        turn = self._turn % len(options)
        if self.settings.policy == "round-robin":
            best = options[turn]
        elif self.settings.policy == "least-requests":
            best = min(options[turn:] + options[:turn], key=lambda cost: cost.engine.in_flight)
        else:
            best = min(options, key=lambda cost: cost.total)
        for cost in options:
            cost.engine.last_cost = cost
        if best.eviction or not any(cost.eviction for cost in options):
            for engine in engines:
                engine.taken *= 1 - 1 / (16 * len(engines))
            best.engine.taken += 1
        best.engine.start(ticket, path, best.matched, self._expected_output(ticket), now)
        return True

    def adopt(self, ticket: Ticket, engine: Engine, now: float) -> None:
        """Record a placement that was decided elsewhere. `finish` must follow."""
        self._enter(ticket, now)
        path = ticket.leaf.path() if ticket.leaf else []
        engine.start(
            ticket, path, matches(path)[0].get(engine.ledger, 0.0), self._expected_output(ticket), now
        )

    def due(self, now: float) -> list[Ticket]:
        """The tickets that stop waiting now. One with no engine has nowhere left to go."""
        return []

    def first_token(self, ticket: Ticket, now: float) -> None:
        if ticket.engine and not ticket.finished and ticket.first_token_at == math.inf:
            ticket.engine.first_token(ticket, now)

    def finish(self, ticket: Ticket, now: float, outcome: Outcome, usage: Usage = _NO_USAGE) -> None:
        """Release everything that the ticket holds. Calling it again does nothing."""
        if ticket.finished:
            return
        ticket.finished = True
        leaf, engine = ticket.leaf, ticket.engine
        if leaf and ticket.chain and ticket.plain_usage and usage.prompt_tokens:
            leaf.measure(usage.prompt_tokens)
            self._weights.learn(ticket.model, ticket.chain, usage.prompt_tokens)
        if engine:
            output = usage.output_tokens
            if output and outcome is Outcome.DONE:
                self._usual_output += (1 - _OUTPUT_MEMORY) * (output - self._usual_output)
            engine.finish(ticket, outcome, usage, output or 0, now)
            if not engine.ready and engine not in self.engines:
                engine.reset()
        if leaf:
            ticket.leaf = None
            self._tree.leave(leaf)

    def _enter(self, ticket: Ticket, now: float) -> None:
        ticket.submitted_at = min(ticket.submitted_at, now)
        if chain := ticket.chain:
            ticket.leaf = self._tree.enter(chain, self._weights.tokens_per_byte(ticket.model, chain))
            ticket.prompt_tokens = ticket.leaf.end
        else:
            ticket.prompt_tokens = min(ticket.body_bytes / _BYTES_PER_TOKEN, 8192)

    def _candidates(self, ticket: Ticket) -> list[Engine]:
        model, tried = ticket.model, ticket.tried
        able = [
            engine
            for engine in (self.engines if ticket.only is None else ticket.only)
            if engine.ready and (model is None or engine.models is None or model in engine.models)
        ]
        if tried:
            able = [engine for engine in able if engine not in tried]
        return [engine for engine in able if not engine.avoided] or able

    def _expected_output(self, ticket: Ticket) -> float:
        return min(self._usual_output, ticket.max_tokens or math.inf)


def _why_not(engine: Engine, ticket: Ticket) -> str:
    if not engine.ready:
        return "not ready"
    if ticket.only is not None and engine not in ticket.only:
        return "the request is bound to other pods"
    if ticket.model is not None and engine.models is not None and ticket.model not in engine.models:
        return "does not serve the model"
    return "already tried" if engine in ticket.tried else "failing or refusing requests"
