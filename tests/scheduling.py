"""A scheduler on a clock that the test moves."""

from random import Random

from scorer.events import Outcome, Request, Scrape, Usage
from scorer.prompt.chain import cut
from scorer.scheduler import Scheduler
from scorer.settings import Settings
from scorer.tickets import Ticket


def pool(engines=1, **settings):
    scheduler = Scheduler(Settings(**settings))
    for number in range(engines):
        engine = scheduler.add_engine(f"pod-{number}")
        scheduler.scraped(engine, Scrape(taken_at=0, cache_tokens=440_000, block_tokens=16), 0)
    return scheduler


def ticket(tokens, seed, prefix=b"", **fields):
    return Ticket(
        Request(
            cut(prefix + Random(seed).randbytes(4 * tokens), "m", kind=0), body_bytes=4 * tokens, **fields
        )
    )


def submitted(scheduler, tokens, seed, now=0.0, **fields):
    new = ticket(tokens, seed, **fields)
    scheduler.submit(new, now)
    return new


def drain(scheduler, now=0.0, until=float("inf"), running=()):
    """Each request is answered with one token as soon as it is prefilled. Gives the order of leaving."""
    order, running = [], list(running)
    while not scheduler.settled and now < until:
        ends = {each: each.placed_at + each.assignment.entry.prefill_seconds for each in running[:1]}
        now = max(now, min([scheduler.wake_at, *ends.values()]))
        for each in [each for each, at in ends.items() if at <= now]:
            running.remove(each)
            scheduler.finish(each, now, Outcome.DONE, Usage())
        order += (due := scheduler.due(now))
        running += [each for each in due if each.engine]
    return order
