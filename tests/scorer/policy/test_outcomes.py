"""What the policy achieves on the engine model, beside baselines."""

import json
import math
from random import Random
from statistics import median

import pytest

from scorer.objectives import Objective
from sim.engine.profile import PRESETS, Profile
from sim.replay.run import replay
from sim.scenario.setup import Setup
from sim.traces.load import load_trace
from sim.traces.trace import Limits


def run(workload, setup, policy="default"):
    return replay(load_trace([workload], Limits()), policy, setup)


def like_requests(folder, per_second, blocks, output):
    file, random, at = folder / "trace.jsonl", Random(0), 0.0
    with file.open("w") as lines:
        for number in range(600):
            at += random.expovariate(per_second)
            ids = list(range(number * blocks, (number + 1) * blocks))
            row = {"timestamp": at * 1000, "input_length": 512 * blocks, "output_length": output}
            print(json.dumps(row | {"hash_ids": ids}), file=lines)
    return file


@pytest.mark.parametrize("unstreamed", [0, 1])
def test_each_pods_speed_is_learned(unstreamed):
    setup = Setup(pods=2, pod_speeds=(1, 0.25), speed=0.2, unstreamed_share=unstreamed)
    quick, slow = run("rag", setup).router.scheduler.engines
    prefill, step = setup.profile.idle_prefill_seconds(6000), setup.profile.batch_seconds(2, 12_000, 2)
    for engine, slowness in ((quick, 1), (slow, 4)):
        speed = engine.load.timing.own
        assert speed.prefill_seconds(0, 6000) == pytest.approx(slowness * prefill, rel=0.3)
        assert speed.step_seconds(2, 12_000) == pytest.approx(slowness * step, rel=0.3)
    assert quick.requests > 3 * slow.requests


@pytest.mark.parametrize(("seats", "learned"), [(4, 4), (1024, math.inf)])
def test_the_number_of_seats_is_learned(tmp_path, seats, learned):
    setup = Setup(pods=2, profile=Profile(max_running=seats))
    result = run(like_requests(tmp_path, 12, 12, 100), setup)
    assert [engine.load.seats for engine in result.router.scheduler.engines] == [learned] * 2
    assert (
        result.figures.throughput > 0.95 * run(tmp_path / "trace.jsonl", setup, "lmetric").figures.throughput
    )


def test_a_tight_token_objective_is_met_where_balancing_misses_it():
    setup = Setup(pods=2, speed=0.36, slo=Objective(2, 0.08, 0.0195), patience=60)
    ours, theirs = run("no-sharing", setup).figures, run("no-sharing", setup, "lmetric").figures
    assert ours.token_attainment > theirs.token_attainment + 0.1


def test_past_capacity_most_requests_stay_on_time_and_none_starves(tmp_path):
    trace, setup = like_requests(tmp_path, 11, 16, 200), Setup(pods=2)
    ours, theirs = run(trace, setup).figures, run(trace, setup, "lmetric").figures
    assert ours.slo_attainment > theirs.slo_attainment + 0.2
    assert ours.refused == 0
    assert ours.longest_wait < 2 * theirs.longest_wait
    assert ours.throughput > 0.95 * theirs.throughput


@pytest.mark.parametrize("token_seconds", [0.001, 0.0075])
def test_an_objective_out_of_reach_does_not_slow_the_pool(tmp_path, token_seconds):
    trace, setup = (
        like_requests(tmp_path, 8, 4, 200),
        Setup(pods=2, slo=Objective(token_seconds=token_seconds)),
    )
    ours, theirs = run(trace, setup).figures, run(trace, setup, "least-requests").figures
    assert ours.throughput > 0.98 * theirs.throughput
    assert ours.e2e_mean < 1.5 * theirs.e2e_mean


def test_an_overloaded_slow_pool_keeps_its_queue_in_the_router_with_nothing_streamed(tmp_path):
    setup = Setup(pods=2, profile=PRESETS["32b-2xh100"], unstreamed_share=1, patience=60)
    jobs = run(like_requests(tmp_path, 5, 16, 50), setup).jobs
    assert median(job.first_token_at - job.placed_at for job in jobs if not job.failed) < 1.5


def test_a_tenants_flood_leaves_the_others_on_time():
    trace = load_trace(["noisy-neighbour"], Limits())
    trace.requests = [request for request in trace.requests if 60 < request.at < 100]
    tenants = replay(trace, "default", Setup(pods=3)).figures.by_tenant
    assert tenants.pop("noisy").slo_attainment < 0.6
    assert min(each.slo_attainment for each in tenants.values()) > 0.9
    assert max(each.longest_wait for each in tenants.values()) < 15


def test_overload_drains_on_all_pods_when_memory_is_the_limit(tmp_path):
    trace, setup = like_requests(tmp_path, 6, 1, 1500), Setup(pods=4, profile=Profile(cache_tokens=20_000))
    assert run(trace, setup).figures.throughput > 0.95 * run(trace, setup, "lmetric").figures.throughput


def test_no_room_is_kept_for_output_that_is_yet_to_come(tmp_path):
    trace, setup = like_requests(tmp_path, 2, 1, 2000), Setup(pods=1, profile=Profile(cache_tokens=125_000))
    assert run(trace, setup).figures.slo_attainment > 0.9


def test_large_batches_are_not_stalled_for_a_little_balance():
    setup = Setup(pods=4, speed=3)
    ours, theirs = run("chat", setup).figures, run("chat", setup, "llm-d+exact").figures
    assert ours.hit_rate > theirs.hit_rate
    assert ours.e2e_mean < theirs.e2e_mean


def test_a_cache_too_small_for_shared_documents_holds_nobody_back():
    setup = Setup(speed=0.5, profile=Profile(cache_tokens=100_000))
    assert run("shared-prefix", setup).figures.ttft_p99 < 1


def test_conversations_that_outgrow_the_cache_do_not_all_evict_each_other():
    setup = Setup(pods=2, concurrency=48)
    ours, theirs = run("agent", setup).figures, run("agent", setup, "llm-d+exact").figures
    assert ours.hit_rate > theirs.hit_rate + 0.1
    assert ours.throughput > 1.1 * theirs.throughput
