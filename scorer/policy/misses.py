"""What a miss counts for, the chance of one, and how a newcomer changes that chance for others.

A running request has *credit*: its tokens so far times the objective, less the time since its first. A
prefill spends the credit of every request beside it, and quick steps earn it back. One that goes into debt
misses only if it ends before it has caught up, which the lengths of like replies give as a chance.
"""

import math
import sys
from bisect import bisect_right
from typing import Final, NamedTuple

from scorer.cache.view import PromptView
from scorer.calibrate.demand import Demand, Rank
from scorer.calibrate.outputs import Lengths
from scorer.load import Load
from scorer.objectives import Objective
from scorer.promise import Flow, Promise

# Attainment counts both requests and tokens. Large requests are the ones put off, so tokens weigh more.
_BY_SIZE: Final = 0.9
# Prefills to come lengthen steps by about this share, and the batch's changes leave as much in doubt.
_MARGIN: Final = 0.1
_SAFE_SHARE: Final = (1 - _MARGIN) / (1 + _MARGIN)
# A miss counts this many times more for a request of a higher rank, and as many times less for a lower.
_RANK_WEIGHT: Final = 8.0
# The misses that a usual request's work causes among those yet to come, when all spend all their slack.
_CROWDING_MISSES: Final = 2.0
# In a large batch, an even sample of this many requests stands for all that are at risk.
_MOST_EXAMINED: Final = 10


class Harm(NamedTuple):
    misses: float
    above: float  # Those of them in higher ranks.
    below: float
    wait: float  # The seconds after which they would be spared.


def promise_to(
    prompt: PromptView, flow: Flow, arrived_at: float, usual: Objective, outputs: Lengths, demand: Demand
) -> Promise:
    service_class = prompt.request.service_class
    if service_class.background or not prompt.request.generates:
        return Promise(flow, -math.inf, math.inf, 0.0, outputs)
    objective, tokens = service_class.objective or usual, prompt.tokens + outputs.mean
    value = 1 + _BY_SIZE * (tokens / (demand.usual_tokens or tokens) - 1)
    first_token_by = arrived_at + objective.first_token_seconds(prompt.tokens)
    return Promise(flow, first_token_by, max(objective.token_seconds, sys.float_info.epsilon), value, outputs)


def scarcity(demand: Demand, rank: Rank, now: float, only_above: bool = False) -> float:
    """The misses that a usual request's engine time causes among those yet to come, of its rank or above."""
    crowding = sum(
        [
            part
            for theirs, part in demand.crowding.items()
            if theirs < rank or (theirs == rank and not only_above)
        ]
    )
    return min(1.0, _CROWDING_MISSES * crowding) * demand.presence(now) if crowding else 0.0


def safe_step(promise: Promise) -> float:
    return _SAFE_SHARE * promise.token_seconds


def chance(promise: Promise, credit: float, generated: float, step: float) -> float:
    """Of missing the objective for later tokens, with steps of this many seconds from now on."""
    gain, least = promise.token_seconds - (1 + _MARGIN) * step, _MARGIN * promise.token_seconds
    if gain < least:
        credit, gain = credit - (least - gain) * promise.outputs.mean, least
    if credit >= 0:
        return 0.0
    lengths, repaid_at = promise.outputs.ordered, generated - credit / gain
    ended = bisect_right(lengths, generated)
    # One more reply stands for those that outlast all that were seen.
    unseen = 1 - (generated + lengths[-1]) / (repaid_at + lengths[-1])
    # Before its first token, it may yet turn out to have no others.
    possible = len(lengths) - ended if generated > 1 else len(lengths)
    return (bisect_right(lengths, repaid_at, ended) - ended + unseen) / (possible + 1)


def harm(load: Load, rank: Rank, start: float, stall: float, step: float) -> Harm:
    """What a prefill at `start` does, which takes `stall` seconds and leaves steps of `step` seconds."""
    steps, before, safe_above = load.steps_at(start), load.step, step / _SAFE_SHARE
    at_risk = [
        (entry.promise, credit, later_tokens + 1)
        for entry in load.hopeful
        for later_tokens, allowed in [(steps - entry.first_step, entry.promise.token_seconds)]
        if (credit := later_tokens * allowed - start + entry.paced_from) < stall or allowed < safe_above
    ]
    sample = at_risk[:: -1 - len(at_risk) // _MOST_EXAMINED]
    misses = above = below = wait = 0.0
    for theirs, credit, generated in sample:
        added = chance(theirs, credit - stall, generated, step)
        if added and (added := added - chance(theirs, credit, generated, before)) > 0:
            added *= theirs.value * len(at_risk) / len(sample)
            if theirs.flow.rank < rank:
                added *= _RANK_WEIGHT
                above += added
            elif theirs.flow.rank > rank:
                added /= _RANK_WEIGHT
                below += added
            misses += added
            # It is spared once it has earned the credit, or has ended.
            if credit < stall:
                to_earn = (stall - credit) / max(
                    theirs.token_seconds - before, _MARGIN * theirs.token_seconds
                )
                wait += added * min(to_earn, theirs.outputs.typical_rest(generated))
    return Harm(misses, above, below, before * wait / misses if misses else 0.0)
