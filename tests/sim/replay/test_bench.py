from collections import Counter
from dataclasses import replace

import pytest

from bench.replays import grid, loads, neighbours, pools
from bench.replays import lab as lab_module
from bench.replays.contest import Contest
from bench.replays.lab import CONVERSATION, SYNTHETIC, TRACE_FILES, Case, Lab
from scorer.errors import UserError
from scorer.objectives import Objective
from sim.baselines.catalogue import rule_of
from sim.engine import Profile
from sim.engine.profile import PRESETS
from sim.scenario.setup import Setup
from sim.traces.mixing import TrafficClass
from tests.sim.replay.made import blocks, mooncake_line, write

SMALL = Setup(pods=2, profile=Profile(cache_tokens=130_000), slo=Objective(2, 0.05), patience=60)


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "mooncake").mkdir()
    lines = [mooncake_line(3000 * (n // 10), blocks(100 * (n % 11), 60), output=9) for n in range(120)]
    for workload in (CONVERSATION, SYNTHETIC):
        write(tmp_path / TRACE_FILES[workload], *lines)
    return Lab(tmp_path, quick=True, kept=tmp_path / "kept")


def test_each_baseline_has_its_own_edge_and_no_other_threshold_gets_past_it(lab):
    contest = Contest(lab, Case(CONVERSATION, setup=SMALL), ["round-robin", "shedding", "dynamo-queue"])
    for load, policy, scale in contest.capacities.values():
        above = next(each for each in contest.loads.values if each > load)
        cases = [contest.at(load).under(threshold_scale=scale)]
        cases += [contest.at(above).under(threshold_scale=each) for each in rule_of(policy).THRESHOLD_SCALES]
        at, *past = (
            min(run.slo_attainment, run.token_attainment) for run in lab.figures(c.by(policy) for c in cases)
        )
        assert at >= 0.9 > max(past)
    assert contest.best.load > contest.capacities["round-robin"].load


def test_a_cell_is_rerun_for_our_policy_alone(lab, monkeypatch, capsys):
    lab = replace(lab, cells=["conversation", "6x"])
    grid.grid(lab)
    first = capsys.readouterr().out
    assert first.count("| `conversation") == 1 and "| `llm-d` |" in first
    for file in lab.kept.glob("default/*/*"):
        file.unlink()
    probed, real = set(), lab_module.probe
    monkeypatch.setattr(lab_module, "probe", lambda *given: probed.add(given[1]) or real(*given))
    grid.grid(lab)
    assert probed == {"default"} and capsys.readouterr().out == first


def test_a_result_is_kept_until_what_it_depends_on_changes(lab, monkeypatch):
    case = Case((TrafficClass("a", (SYNTHETIC,)), TrafficClass("b", (SYNTHETIC,), speed=2)), "llm-d")
    first = lab.figures([case])
    monkeypatch.setattr(lab_module, "replay", lambda *_: pytest.fail("replayed"))
    assert lab.figures([case, case.under(profile=Profile(name="renamed"))]) == first * 2
    with pytest.raises(pytest.fail.Exception):
        lab.figures([case.under(profile=Profile(context_seconds=1e-9))])
    write(lab.traces / TRACE_FILES[SYNTHETIC], mooncake_line(0, [1]))
    lab_module._trace.cache_clear()
    with pytest.raises(pytest.fail.Exception):
        lab.figures([case])


@pytest.mark.parametrize("column", grid.COLUMNS, ids=str)
def test_an_idle_pod_meets_each_objective_of_the_grid_for_the_longest_prompt(column):
    profile, tokens = PRESETS[column.preset], 131_000
    first, step = profile.idle_prefill_seconds(tokens), profile.batch_seconds(1, tokens, 1)
    assert column.objective.met(tokens, 2, first, first + step)


def test_a_section_holds_a_policy_to_its_target_in_the_cells_that_are_named(lab, capsys, monkeypatch):
    small = [trial._replace(case=Case(CONVERSATION, setup=SMALL)) for trial in pools.ENGINE_TRIALS]
    monkeypatch.setattr(pools, "ENGINE_TRIALS", small)
    pools.engines(replace(lab, cells=["4-seats"], ours="round-robin"))
    [row] = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| `"))
    _, name, _, ours, theirs, _, ratio, target, _ = map(str.strip, row.split("|"))
    assert name == "`synthetic 4-seats`" and target == "≥ 1: **missed**"
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), abs=0.01)
    with pytest.raises(UserError, match="no cell has the words '5-seats'"):
        pools.engines(replace(lab, cells=["5-seats"]))


def test_refusing_work_misses_the_targets_for_patient_clients(lab):
    trial = loads.PatientTrial("", lambda *_: Case(SYNTHETIC, setup=SMALL).at(8))
    refused, *_ = trial.checks(replace(lab, ours="shedding+exact"))
    assert refused.ours > 0 and not refused.met
    refused, throughput, follow_up, new = trial.checks(replace(lab, ours="least-requests"))
    assert refused.met and not throughput.met
    assert follow_up.value > 1 and follow_up.ours > new.ours > 0


def test_a_flood_is_ten_times_the_other_tenants_and_shares_nothing_with_them(lab):
    flood = neighbours.Flood(SYNTHETIC, copies=10)
    trace, alone = lab.trace(flood), lab.trace(neighbours.WithoutFlooder(flood))
    sent = Counter(request.tenant for request in trace.requests)
    assert len(sent) == 5 and sent[neighbours.FLOODER] == 10 * len(alone.requests) == 1200
    assert trace.requests[-1].at == pytest.approx(alone.requests[-1].at)
    flooded = {each.path[0] for each in trace.requests if each.tenant == neighbours.FLOODER}
    assert flooded.isdisjoint(each.path[0] for each in alone.requests)


def test_a_router_that_ignores_tenants_lets_a_flood_harm_the_others(lab, monkeypatch):
    monkeypatch.setattr(neighbours, "BASELINES", ["llm-d+exact"])
    monkeypatch.setattr(neighbours, "STRONGEST", ["llm-d+exact"])
    trial = neighbours.FloodTrial(
        "", Case(neighbours.Flood(SYNTHETIC, 10), setup=SMALL).under(spread=3), SYNTHETIC
    )
    others, _, requests, _, tokens, _ = trial.checks(replace(lab, ours="llm-d+exact"))
    assert not others.met and requests.value == tokens.value == 1


def test_copies_side_by_side_keep_their_conversations_apart(lab):
    trace = lab.trace(pools.SideBySide("agent", 2))
    assert len({request.conversation for request in trace.requests}) == 2 * 160
    turns = [(trace.requests[each.after], each) for each in trace.requests if each.after is not None]
    assert turns and all(last.conversation == each.conversation for last, each in turns)
    assert len({request.path[0] for request in trace.requests}) == 2
