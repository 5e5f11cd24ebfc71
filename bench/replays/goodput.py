"""Goodput, capacity and latency against the best baseline for each figure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean

from bench.replays.ablations import ABLATIONS, HOME_GROUND
from bench.replays.contest import (
    LOADS,
    OVERLOADS,
    QUICK_BASELINES,
    Comparison,
    Contest,
    baselines_of,
    best_at,
    compare,
)
from bench.replays.lab import CLAUDE_CODE, CONVERSATION, SYNTHETIC, TRACE_FILES, Case, Lab
from bench.replays.markdown import table, verdict
from scorer.settings import Settings
from sim.engine.profile import PRESETS, Profile
from sim.replay.setup import Setup
from sim.traces.workloads import WORKLOADS

FIGURES = {
    "goodput": "goodput (req/s)",
    "throughput": "throughput (req/s)",
    "ttft_p50": "median TTFT (s)",
    "ttft_mean": "mean TTFT (s)",
    "ttft_p99": "p99 TTFT (s)",
    "e2e_mean": "mean end-to-end (s)",
}
POOLS = {
    "4 pods": Setup(pods=4),
    "32 pods": Setup(pods=32),
    "8 pods, half of them at half speed": Setup(pod_speeds=(1.0, 0.5)),
    "8 pods, another seed": Setup(seed=1),
}
_BOUNDLESS_TOKENS = 20_000_000
_COLUMNS = ("Where", "Figure", "Ours", "Best baseline", "Ratio", "Target", "Result")


def _contests(lab: Lab) -> list[Contest]:
    return [Contest(lab, Case(workload)) for workload in TRACE_FILES]


def baselines(lab: Lab) -> None:
    """Needs no run of our own policy."""
    for contest in _contests(lab):
        rows = []
        for load in LOADS:
            best = {figure: best_at(figure, contest.theirs(load)) for figure in FIGURES}
            rows.append([f"{load:g} C", *(f"{getattr(run, f):.3f} {run.policy}" for f, run in best.items())])
        goodput, holder = contest.best_overload_goodput()
        note = (
            f"C is {contest.c:g} ({contest.c_holder}). The best overload goodput is {goodput:.2f} ({holder})."
        )
        table(
            f"The best baseline for each figure: {contest.case.workload}",
            ["Load", *FIGURES.values()],
            rows,
            note,
        )


def targets(lab: Lab) -> None:
    rows = list(_target_rows(lab))
    met = sum(row[-1] == verdict(True) for row in rows)
    agents = Contest(lab, Case(CLAUDE_CODE))
    roomy = Case(CLAUDE_CODE, setup=Setup(profile=Profile(cache_tokens=_BOUNDLESS_TOKENS)))
    ceiling = (
        lab.figures([roomy.at(round(1.5 * agents.c))])[0].throughput
        / agents.compare("throughput", 1.5).theirs
    )
    note = f"With caches that never fill, the throughput ratio for Claude Code at 1.5 C is {ceiling:.2f}."
    table(
        "Targets, on 8 pods", _COLUMNS, rows, f"{met} of {sum(bool(row[-1]) for row in rows)} are met. {note}"
    )


def _target_rows(lab: Lab) -> Iterator[list[str]]:
    contests = _contests(lab)
    for contest in contests:
        yield _row(contest.case.workload, "overload goodput", contest.overload_goodput())
    mean = _overload_mean(contests)
    yield ["Geometric mean", "overload goodput", "", "", f"{mean:.2f}", "≥ 2", verdict(mean >= 2)]
    for contest in contests:
        yield _row(contest.case.workload, "capacity", contest.capacity(), least=1.1)
    for contest in contests:
        agents = contest.case.workload == CLAUDE_CODE
        bounds = [(load, figure, None, 1.05) for load in LOADS[:2] for figure in ("ttft_mean", "e2e_mean")]
        bounds += [] if agents else [(1.0, "ttft_p50", None, 0.6)]
        bounds += [(1.0, "ttft_p99", None, 1.1)]
        for load in OVERLOADS[1:]:
            bounds += [(load, "throughput", 1.4 if agents and load == 1.5 else 1, None)]
            bounds += [(load, "e2e_mean", None, 1), (load, "ttft_p99", None, 2)]
        for load, figure, least, most in bounds:
            where = f"{contest.case.workload}, {load:g} C"
            yield _row(where, FIGURES[figure], contest.compare(figure, load), least, most)
    for workload in WORKLOADS:
        ours, *theirs = lab.figures(Case(workload, policy) for policy in ("default", *baselines_of(lab)))
        for figure in ("ttft_mean", "e2e_mean"):
            yield _row(f"Built-in `{workload}`", FIGURES[figure], compare(figure, ours, theirs), most=1.05)


def _row(
    where: str, figure: str, found: Comparison, least: float | None = None, most: float | None = None
) -> list[str]:
    cells = [
        where,
        figure,
        f"{found.ours:.4g}",
        f"{found.theirs:.4g} `{found.baseline}`",
        f"{found.ratio:.3f}",
    ]
    if least:
        return [*cells, f"≥ {least}", verdict(found.ratio >= least)]
    return [*cells, f"≤ {most}", verdict(found.ratio <= most)] if most else [*cells, "", ""]


def _overload_mean(contests: Sequence[Contest]) -> float:
    return geometric_mean(contest.overload_goodput().ratio for contest in contests)


def curves(lab: Lab) -> None:
    for contest in _contests(lab):
        name, loads = contest.case.workload, [f"{load:g} C" for load in LOADS]
        runs = [[contest.ours(load), *contest.theirs(load)] for load in LOADS]
        rows = [
            [f"`{line[0].policy}`", *(f"{run.goodput:.2f}" for run in line)]
            for line in zip(*runs, strict=True)
        ]
        unit = "conversations at once" if name == CLAUDE_CODE else "times the recorded speed"
        table(f"Goodput (req/s) by load: {name}", ["Policy", *loads], rows, f"C is {contest.c:g} {unit}.")
        rows = [
            [
                title,
                *("{0.ours:.3g} / {0.theirs:.3g}".format(contest.compare(figure, load)) for load in LOADS),
            ]
            for figure, title in (
                FIGURES | {"hit_rate": "hit rate", "slo_attainment": "within the SLO"}
            ).items()
        ]
        table(f"Ours / the best baseline for each figure: {name}", ["Figure", *loads], rows)


def _shortlist(contest: Contest) -> list[str]:
    """The baselines that were best at some figure from C up, on the usual pool."""
    best = [best_at(figure, contest.theirs(load)).policy for load in OVERLOADS for figure in FIGURES]
    return list(dict.fromkeys([contest.c_holder, contest.best_overload_goodput()[1], *best]))


def _other_pools(lab: Lab) -> Iterator[tuple[str, list[Contest]]]:
    for pool, setup in POOLS.items():
        yield (
            pool,
            [Contest(lab, replace(usual.case, setup=setup), _shortlist(usual)) for usual in _contests(lab)],
        )


def robustness(lab: Lab) -> None:
    rows = []
    for pool, contests in _other_pools(lab):
        rows += [
            [pool, c.case.workload, f"{c.c:g}", f"{c.capacity().ratio:.2f}", *_ratios(c)] for c in contests
        ]
        rows.append([pool, "Geometric mean", "", "", f"**{_overload_mean(contests):.2f}**", "", "", "", ""])
    note = "Ratios to the best baseline, among those that were best at some figure from C up on 8 pods."
    table("Other pools", ["Pool", "Trace", "C", "Capacity", *_RATIOS], rows, note)


def workloads(lab: Lab) -> None:
    large = Setup(profile=PRESETS["32b-2xh100"])
    cases = {f"Built-in `{name}`": Case(name) for name in ("shared-prefix", "chat", "rag", "no-sharing")}
    cases |= {f"{name}, 32B model": Case(name, setup=large) for name in (CONVERSATION, SYNTHETIC)}
    contests = {name: Contest(lab, case, QUICK_BASELINES) for name, case in cases.items()}
    rows = [[name, f"{c.c:g}", f"{c.capacity().ratio:.2f}", *_ratios(c)] for name, c in contests.items()]
    note = f"Ratios to the best of {', '.join(f'`{name}`' for name in QUICK_BASELINES)}, on 8 pods."
    table("Other workloads", ["Workload", "C", "Capacity", *_RATIOS], rows, note)


def ablation(lab: Lab) -> None:
    rows = []
    for name, overrides in {"Everything": {}, **ABLATIONS}.items():
        contests = [Contest(lab, Case(workload, settings=Settings(**overrides))) for workload in TRACE_FILES]
        for contest in contests:
            light = contest.compare("ttft_mean", 0.8).ratio
            rows.append([name, contest.case.workload, f"{light:.2f}", *_ratios(contest)])
        rows.append([name, "Geometric mean", "", f"**{_overload_mean(contests):.2f}**", "", "", "", ""])
    columns = ["Policy", "Trace", "Mean TTFT at 0.8 C", *_RATIOS]
    table("What each mechanism buys", columns, rows, "Ratios to the best baseline for each figure.")

    rows = []
    for mechanism, (where, case, figure) in HOME_GROUND.items():
        without = replace(case, settings=Settings(without=frozenset({mechanism})))
        rows.append(
            [
                mechanism,
                where,
                figure,
                *(f"{getattr(run, figure):.3g}" for run in lab.figures([case, without])),
            ]
        )
    table("Mechanisms that matter elsewhere", ["Mechanism", "Where", "Figure", "With", "Without"], rows)


_RATIOS = (
    "Overload goodput",
    "Median TTFT at C",
    "p99 TTFT at C",
    "Throughput at 1.5 C",
    "p99 TTFT at 1.5 C",
)


def _ratios(contest: Contest) -> list[str]:
    points = (("ttft_p50", 1.0), ("ttft_p99", 1.0), ("throughput", 1.5), ("ttft_p99", 1.5))
    found = [contest.overload_goodput(), *(contest.compare(*point) for point in points)]
    return [f"{comparison.ratio:.2f}" for comparison in found]
