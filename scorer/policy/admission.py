"""When a request had best start on an engine, and the misses to expect if it does.

It starts at once, unless waiting spares more misses than the wait is worth. If it has no slack left, and
would cause more misses than it has to lose, it is put off and will be late. It is never put off for the sake
of a lower rank.
"""

from typing import Final, NamedTuple

from scorer.calibrate.demand import Demand
from scorer.calibrate.outputs import OutputLengths
from scorer.calibrate.reuse import Reuse
from scorer.load import OVERRUN, Load
from scorer.policy.misses import chance, harm, safe_step, scarcity
from scorer.tickets import Cost, Ticket

# A miss is as bad as a wait of this many times the engine time of a usual request.
_MISS: Final = 32.0
# Late and background requests may cause this many misses for a usual request's engine time.
SLIGHT: Final = 0.03
# Waits for credit turn out about this many times as long as forecast, since other requests start meanwhile.
_WAIT_OVERRUN: Final = 2.0
# The chance that a request which waits for the engine starts right behind this one.
_FOLLOWED: Final = 0.5
# A conversation that loses its cache returns cold and displaces another. That costs this many requests.
_KNOCK_ON: Final = 4.0


class Admission(NamedTuple):
    delay: float  # Beyond the engine's own queue.
    misses: float  # Priced in seconds.
    chance: float  # That it would be on time, if it were not put off.


class Gate:
    def __init__(self, demand: Demand, reuse: Reuse, outputs: OutputLengths) -> None:
        self._demand, self._reuse, self._outputs = demand, reuse, outputs

    def future_price(self, ticket: Ticket, now: float) -> float:
        """What a second of engine time costs those who are yet to come, in seconds."""
        return _MISS * scarcity(self._demand, ticket.promise.flow.rank, now)

    def until_ended(self, load: Load, requests: float) -> float:
        """Seconds until this many of the engine's requests have ended."""
        return max(1.0, requests) * self._outputs.all.mean * load.step / max(1.0, load.batch)

    def admit(self, ticket: Ticket, cost: Cost, follower: float, overdue: bool, now: float) -> Admission:
        """`follower` is the prefill, in seconds, of a request behind it that waits for this engine."""
        promise, tokens, load, demand = ticket.promise, ticket.prompt.tokens, cost.engine.load, self._demand
        if load.prefilling:
            load.catch_up(now)
        speed = load.timing.speed
        step = speed.step_seconds(load.batch + 1, load.context + tokens)
        work = cost.work * load.timing.serial_share
        slack = promise.first_token_by - now - cost.queue - (1 + OVERRUN) * cost.work - 2 * step
        if ticket.request.stream or not promise.value:
            credit, late = 0.0, min(1.0, max(0.0, -slack / (2 * OVERRUN * cost.work + step)))
        else:
            credit, late = slack, 0.0
            slack += max(0.0, promise.token_seconds - step) * promise.outputs.ordered[0]
        stake = promise.value * (1 - late)
        risk = chance(promise, credit, 1.0, step) if stake else 0.0
        on_time, miss_price = (1 - late) * (1 - risk), _MISS * demand.usual_seconds
        benefit = promise.value * on_time
        own = promise.value - benefit
        if not load.generating:
            return Admission(0.0, miss_price * own, on_time)
        if follower and benefit:
            own += _FOLLOWED * benefit * (chance(promise, credit - follower, 1.0, step) - risk)

        others, above, below, wait = harm(load, promise.flow.rank, now + cost.queue, work, step)
        wait = max(_WAIT_OVERRUN * wait, load.step)
        # Waiting cures slow steps only where the engine would be quick enough with nobody else on it.
        curable = speed.step_seconds(1, tokens) < (safe := safe_step(promise))
        if curable and step > safe and (each := (load.step - speed.rates.steps) / load.batch) > 0:
            wait = max(wait, self.until_ended(load, (step - safe) / each))
        if young_for := self._displaces_for(ticket, cost, now):
            others += _KNOCK_ON * max(1.0, promise.value) * scarcity(demand, promise.flow.rank, now)
            wait = max(wait, young_for)

        size = load.engine_seconds(tokens, cost.matched, promise.outputs.mean) / (demand.usual_seconds or 1.0)
        # An engine on which nobody is on time is left to the late, unless a higher rank needs it.
        future = size * scarcity(demand, promise.flow.rank, now, only_above=overdue or not load.hopeful)
        if slack < wait and (above if overdue else others - below) + future > benefit + SLIGHT * size:
            # The longer it has been put off, the longer it is likely to be, so it turns to other engines.
            delay = max(wait, work) + now - ticket.submitted_at
            return Admission(delay, miss_price * promise.value, on_time)
        avoidable = others + stake * risk if curable else 0.0
        if slack > load.step and miss_price * avoidable > wait:
            delay = min(wait, slack)
            return Admission(delay, miss_price * (own + others - avoidable * delay / wait), on_time)
        return Admission(0.0, miss_price * (own + others), on_time)

    def _displaces_for(self, ticket: Ticket, cost: Cost, now: float) -> float:
        """Seconds until a cold turn would no longer evict conversations that are about to return."""
        protected_age, tokens = self._reuse.protected_age, ticket.prompt.tokens
        if not protected_age or 2 * cost.matched >= tokens:
            return 0.0
        # The whole conversation is admitted with it, and will grow to the usual size.
        evicted = cost.engine.cache.evictions(max(tokens - cost.matched, self._demand.usual_tokens))
        return max(0.0, evicted[-1][1] + protected_age - now) if evicted else 0.0
