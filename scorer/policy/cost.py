"""What a request would cost on each engine, in seconds of one request's waiting.

queue      the wait for prefill already there, for memory or a seat, and for others to earn credit
prefill    its uncached prefill, at the price of engine time, which rises as the pool gets crowded
decode     the slower steps that it will get, and will give the requests beside it
eviction   the prefill that others will repeat because its blocks displace theirs
affinity   small nudges that keep a conversation in place and deal new ones out evenly
misses     the objectives that it and the others are expected to miss, by size and rank
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Final

from msgspec.structs import replace

from scorer.calibrate.reuse import Reuse
from scorer.calibrate.speed import Speed
from scorer.engine import Engine
from scorer.policy.admission import Gate
from scorer.policy.affinity import BRANCHES_PER_COPY, Affinity
from scorer.policy.bookings import Bookings
from scorer.tickets import Cost, Ticket

# Even with nobody waiting, a second of prefill delays about this many requests that run or are about to.
_ENGINE_TIME: Final = 12.0
# The share of a reply for which the batch that it joins stays as it is.
_BATCH_LIFE: Final = 0.5

_total: Final = attrgetter("total")


def cheapest(costs: Sequence[Cost]) -> Cost:
    return min(costs, key=_total)


class Pricer:
    def __init__(self, affinity: Affinity, reuse: Reuse, gate: Gate, pool: Speed) -> None:
        self._affinity, self._reuse, self._gate, self._pool = affinity, reuse, gate, pool

    def costs(
        self, ticket: Ticket, engines: Sequence[Engine], bookings: Bookings, overdue: bool, now: float
    ) -> list[Cost]:
        """Misses take long to work out, so they are left at 0 for engines that lose even without them."""
        costs = self.without_misses(ticket, engines, bookings.ahead, now)
        least = math.inf
        for number, cost in sorted(enumerate(costs), key=lambda each: each[1].total):
            if cost.total > least:
                break
            follower = bookings.behind.get(cost.engine, 0.0)
            delay, misses, chance = self._gate.admit(ticket, cost, follower, overdue, now)
            total = cost.total + delay + misses
            least = min(least, total)
            costs[number] = replace(
                cost, total=total, queue=cost.queue + delay, misses=misses,
                starts_in=cost.starts_in + delay, chance=chance,
            )  # fmt: skip
        return costs

    def without_misses(
        self, ticket: Ticket, engines: Sequence[Engine], booked: Mapping[Engine, float], now: float
    ) -> list[Cost]:
        prompt, outputs, pool, pressures = (
            ticket.prompt,
            ticket.promise.outputs,
            self._pool,
            self._reuse.pressures,
        )
        if not prompt.request.generates:
            return [Cost(0.0, engine, requests=engine.load.in_flight + engine.foreign) for engine in engines]
        tokens, price = prompt.tokens, _ENGINE_TIME + self._gate.future_price(ticket, now)
        held, running = prompt.matches()
        # A prefix that many conversations begin with should be on more engines, so its prefill is free.
        # A burst on a prefix that is still being prefilled is different, and stays together.
        common = min(tokens, prompt.common_tokens(len(engines), BRANCHES_PER_COPY))
        nudges = self._affinity.nudges(prompt, engines, price * pool.prefill_seconds(common, tokens))
        steps = _BATCH_LIFE * outputs.mean
        priced = work = prefill = displaced = own_step = -1.0

        costs = []
        for engine, affinity in zip(engines, nudges, strict=True):
            cache, load = engine.cache, engine.load
            speed, matched = load.timing.speed, held.get(cache, 0.0) if engine.caching else 0.0
            if matched > tokens:
                matched = tokens
            # Most engines hold the same prefix as the one before, and are as fast.
            if matched != priced or speed is not pool:
                priced, charged = matched if speed is pool else -1.0, max(matched, common)
                work = speed.prefill_seconds(matched, tokens)
                # A slow engine takes longer, but its time is worth less: the pool loses the same either way.
                prefill = speed.prefill_seconds(charged, tokens) + price * pool.prefill_seconds(
                    charged, tokens
                )
                displaced = price * pool.rates.tokens * (tokens - charged)
                own_step = speed.rates.sequences + speed.rates.context * tokens
            if engine.foreign:
                engine.forget_stale_load(now)
            foreign, requests = engine.foreign, len(load.generating)
            step = speed.step_seconds(load.batch + 1, load.context + tokens)
            decode = steps * (step + (requests + 2 * foreign) * own_step)
            eviction = displaced * pressures.get(cache, 0.0)
            queue = starts_in = 0.0
            if requests:
                if load.prefill_ends_at > now:
                    queue, starts_in = load.prefill_ends_at - now, max(0.0, load.opens_at - now)
                # One request may queue for a seat, so that the seat is taken at once and a new limit shows.
                must_end = requests + foreign - load.seats
                short = cache.pinned + tokens - running.get(cache, 0.0) - load.room
                if short > 0 and engine.uses_memory:
                    must_end = max(must_end, requests * short / (cache.pinned + 1))
                if must_end >= 0:
                    queue += self._gate.until_ended(load, must_end)
                    starts_in = queue if must_end else starts_in
            # Requests that bypassed the router are of unknown size, and each is at least a step's work.
            queue += foreign * step
            if engine in booked:
                starts_in = queue = max(queue, booked[engine])
            total = queue + prefill + decode + eviction + affinity
            costs.append(
                Cost(total, engine, matched, queue, prefill, decode, eviction, affinity, 0.0,
                     load.in_flight + foreign, work, starts_in)
            )  # fmt: skip
        return costs
