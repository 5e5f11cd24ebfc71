"""Who waits, for how long and in what order, on a clock that the test moves."""

import math
from random import Random

import pytest

from scorer.classes import ServiceClass, Tenant
from scorer.events import Dropped, LineFull, Outcome, Scrape, Usage
from scorer.objectives import Objective
from tests.scheduling import drain, pool, submitted, ticket

BATCH = ServiceClass("batch", background=True)


def busy(**settings):
    """One engine, and the request that it is prefilling."""
    scheduler = pool(**settings)
    return scheduler, [submitted(scheduler, 20_000, "running")]


def test_the_most_tokens_for_the_least_work_leave_first():
    scheduler, running = busy()
    cold = submitted(scheduler, 21_000, "cold")
    cached = submitted(scheduler, 1000, "more", prefix=Random("running").randbytes(80_000))
    assert drain(scheduler, running=running) == [cached, cold]


def test_a_class_of_higher_priority_leaves_first_and_the_background_last():
    scheduler, running = busy()
    classes = (BATCH, ServiceClass(), ServiceClass("urgent", priority=3))
    tickets = [submitted(scheduler, 9000, each.name, service_class=each) for each in classes]
    assert drain(scheduler, running=running) == tickets[::-1]


def test_urgency_orders_a_tenants_own_requests_and_gains_nothing_on_another():
    scheduler, running = busy()
    plain = submitted(scheduler, 9000, "plain", tenant=Tenant("a"))
    other = submitted(scheduler, 9000, "other", tenant=Tenant("b"))
    urgent = submitted(scheduler, 9000, "urgent", tenant=Tenant("a"), urgency=1000)
    assert drain(scheduler, running=running) == [other, urgent, plain]


def test_background_requests_that_share_a_document_leave_together():
    scheduler, running = busy()
    documents = [Random(number).randbytes(30_000) for number in range(4)]
    asked = {
        submitted(
            scheduler, 50, f"question {number}", prefix=documents[number % 4], service_class=BATCH
        ): number % 4
        for number in range(12)
    }
    assert [asked[each] for each in drain(scheduler, running=running)] == sorted(asked.values())


@pytest.mark.parametrize("weight", [1, 3])
def test_tenants_with_a_backlog_share_engine_time_by_weight(weight):
    scheduler, running = busy()
    for number in range(1500):
        submitted(scheduler, 8000, number, tenant=Tenant("large", weight))
        submitted(scheduler, 4000, f"small {number}", tenant=Tenant("small"))
    (engine,), seconds = scheduler.engines, {"large": 0, "small": 0}
    for second in range(1, 120):
        left = drain(scheduler, second - 1, second, running)
        running = [each for each in running + left if not each.finished]
        scheduler.scraped(engine, Scrape(taken_at=second), second)
        for each in left:
            seconds[each.request.tenant.id] += engine.load.engine_seconds(each.prompt.tokens, 0, 1)
    assert seconds["large"] / seconds["small"] == pytest.approx(weight, rel=0.4)


@pytest.mark.parametrize(("token_seconds", "waits"), [(0.012, True), (1.0, False)])
def test_a_prefill_waits_until_a_new_stream_can_afford_the_stall(token_seconds, waits):
    scheduler = pool(objective=Objective(token_seconds=token_seconds))
    stream = submitted(scheduler, 10_000, "stream")
    scheduler.first_token(stream, 0.35)
    long = submitted(scheduler, 10_000, "long", 0.36)
    while not long.engine:
        scheduler.due(scheduler.wake_at)
    assert (long.placed_at > 0.36) == waits
    assert long.placed_at < 2


def test_what_does_not_generate_never_waits_and_goes_where_the_fewest_are():
    scheduler = pool(2)
    for seed in range(20):
        submitted(scheduler, 20_000, seed)
    embeddings = [submitted(scheduler, 10_000, f"other {seed}", generates=False) for seed in range(100)]
    assert all(each.engine for each in embeddings)
    assert [engine.load.in_flight for engine in scheduler.engines] == [51, 51]
    assert all(len(engine.load.prefilling) == 1 for engine in scheduler.engines)


def test_the_engine_is_chosen_on_leaving():
    scheduler = pool(2)
    submitted(scheduler, 30_000, "short")
    long = submitted(scheduler, 40_000, "long")
    waiting = submitted(scheduler, 5000, "waiting")
    assert waiting.engine is None
    scheduler.finish(long, 0.1, Outcome.ABORTED)
    assert scheduler.due(0.1) == [waiting]
    assert waiting.engine is long.engine


def test_another_models_line_does_not_hold_a_request_back():
    scheduler = pool(2)
    for engine, model in zip(scheduler.engines, "ab", strict=True):
        engine.set_status(models={model})
    for seed in range(50):
        submitted(scheduler, 5000, seed, model="a")
    running = submitted(scheduler, 30_000, "running", model="b")
    waiting = submitted(scheduler, 20_000, "waiting", model="b")
    scheduler.finish(running, 0.01, Outcome.ABORTED)
    assert scheduler.due(0.01) == [waiting]


def test_requests_leave_at_once_when_their_last_engine_goes():
    scheduler = pool(2)
    for engine, model in zip(scheduler.engines, "ab", strict=True):
        engine.set_status(models={model})
    tickets = [submitted(scheduler, 20_000, seed, model="ab"[seed % 2]) for seed in range(40)]
    scheduler.remove_engine(scheduler.engines[1])
    left = scheduler.due(0)
    assert set(left) == set(tickets[3::2])
    assert not any(each.engine or each.dropped for each in left)


def test_a_lower_class_is_not_starved_by_a_higher_one_that_fills_the_pool():
    scheduler, running = busy()
    low = submitted(scheduler, 5000, "low", service_class=BATCH)
    for second in range(300):
        for number in range(3):
            running += [
                each for each in [submitted(scheduler, 12_000, f"{second} {number}", second)] if each.engine
            ]
        running += drain(scheduler, second, second + 1, running)
        running = [each for each in running if not each.finished]
    assert scheduler.waiting
    assert 60 < low.placed_at < 300


def test_the_longest_wait_sends_and_a_classs_limit_refuses():
    scheduler, brief = pool(max_wait=20), ServiceClass("brief", -1, refuse_after=5)
    tickets = [submitted(scheduler, 20_000, seed) for seed in range(200)]
    refused = submitted(scheduler, 20_000, "refused", service_class=brief)
    assert refused in drain(scheduler, until=5, running=tickets[:1])
    assert (refused.dropped, refused.engine) == (Dropped.EXPIRED, None)
    drain(scheduler, 5)
    assert max(each.placed_at for each in tickets) == 20


def test_nothing_waits_if_waiting_is_off():
    scheduler = pool(max_wait=0)
    assert all(scheduler.submit(ticket(20_000, seed), 0) for seed in range(30))


@pytest.mark.parametrize("limit", [{"max_waiting": 3}, {"max_waiting_bytes": 3 * 40_000}])
def test_a_full_line_refuses_and_keeps_nothing(limit):
    scheduler = pool(**limit)
    tickets = [submitted(scheduler, 10_000, seed) for seed in range(4)]
    with pytest.raises(LineFull):
        submitted(scheduler, 10_000, "too many")
    for each in tickets:
        scheduler.finish(each, 0, Outcome.REFUSED)
    assert not scheduler.tree.root.children
    assert scheduler.wake_at == math.inf


def test_a_full_line_drops_the_heaviest_tenants_last_request():
    scheduler, _ = busy(max_waiting=6)
    flood = [submitted(scheduler, 10_000, seed, tenant=Tenant("flood")) for seed in range(6)]
    polite = [submitted(scheduler, 100, f"other {seed}", tenant=Tenant("polite")) for seed in range(3)]
    assert scheduler.due(0) == flood[:2:-1]
    assert {each.dropped for each in flood[3:]} == {Dropped.DISPLACED}
    assert all(each in scheduler.waiting for each in polite)
    with pytest.raises(LineFull):
        submitted(scheduler, 10_000, "more", tenant=Tenant("flood"))
    assert scheduler.displace(Tenant("flood"), 0) is None
    assert scheduler.displace(Tenant("new"), 200 << 20) is None
    assert scheduler.displace(Tenant("new"), 0) is flood[2]


def test_a_full_line_drops_a_tenants_background_work_for_its_other_work():
    scheduler, _ = busy(max_waiting=3)
    batch = [submitted(scheduler, 10_000, seed, service_class=BATCH) for seed in range(3)]
    assert submitted(scheduler, 10_000, "chat") in scheduler.waiting
    assert scheduler.due(0) == batch[2:]


def test_replies_that_are_not_streamed_do_not_stall_the_line():
    scheduler = pool()
    tickets = [submitted(scheduler, 5000, seed, stream=False) for seed in range(5)]
    drain(scheduler)
    assert max(each.placed_at for each in tickets) < 1.5


def test_pods_that_answer_after_a_fixed_delay_do_not_stall_the_line():
    scheduler, delay, now = pool(), 2.0, 0.0
    for wave in range(4):
        began, tickets = now, [submitted(scheduler, 1000, (wave * 100 + i), now) for i in range(40)]
        while unfinished := [each for each in tickets if not each.finished]:
            now = min(scheduler.wake_at, min(each.placed_at for each in unfinished) + delay)
            for each in unfinished:
                if each.placed_at + delay <= now:
                    scheduler.first_token(each, now)
                    scheduler.finish(each, now, Outcome.DONE, Usage(1000, 0, 1))
            scheduler.due(now)
        assert now - began < delay + 2
