import tarfile

import pytest

from bench.replays import lab as lab_module
from bench.replays.contest import Contest
from bench.replays.lab import CLAUDE_CODE, CONVERSATION, SYNTHETIC, TRACE_FILES, Case, Lab
from sim.engine import Profile
from sim.replay.setup import Setup
from tests.sim.replay.made import blocks, mooncake_line, write


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr(lab_module, "_RESULTS", tmp_path / "results")
    for name in TRACE_FILES.values():
        (tmp_path / name).parent.mkdir(exist_ok=True)
    lines = [mooncake_line(200 * n, blocks(100 * (n % 7), 60)) for n in range(300)]
    for workload in (CONVERSATION, SYNTHETIC):
        write(tmp_path / TRACE_FILES[workload], *lines)
    tarfile.open(tmp_path / TRACE_FILES[CLAUDE_CODE], "w:xz").close()
    return Lab(tmp_path, processes=1, quick=True, live_loads=())


def test_c_is_the_edge_of_the_best_baseline_whichever_comes_first(lab):
    profile = Profile(cache_tokens=130_000)
    case = Case(CONVERSATION, setup=Setup(pods=2, profile=profile))
    contest = Contest(lab, case, ["round-robin", "vllm-router"])
    at, above = lab.figures(case.by("vllm-router").at(load) for load in (contest.c, contest.c + 0.005))
    assert contest.c_holder == "vllm-router"
    assert at.slo_attainment >= 0.9 > above.slo_attainment


def test_a_result_is_kept_until_its_trace_changes(lab, monkeypatch):
    case = Case(SYNTHETIC, "llm-d")
    first = lab.figures([case])
    monkeypatch.setattr(lab_module, "replay", lambda *_: pytest.fail("replayed"))
    assert Lab(lab.traces, 1, True, ()).figures([case]) == first
    write(lab.traces / TRACE_FILES[SYNTHETIC], mooncake_line(0, [1]))
    with pytest.raises(pytest.fail.Exception):
        Lab(lab.traces, 1, True, ()).figures([case])
