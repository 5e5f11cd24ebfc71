"""The capacity of every policy, on three public traces under five pairs of hardware and objective."""

import math
import sys
from statistics import geometric_mean
from typing import NamedTuple

from bench.replays.contest import Capacity, Contest
from bench.replays.lab import CLAUDE_CODE, CONVERSATION, SYNTHETIC, Case, Lab
from bench.replays.markdown import table
from bench.replays.targets import chosen
from scorer.objectives import Objective
from sim.baselines.catalogue import rule_of
from sim.engine.profile import PRESETS
from sim.replay.probe import PATIENCE
from sim.scenario.setup import Setup
from sim.traces.trace import CONTEXT_LIMIT

_TRACES = {"conversation": CONVERSATION, "synthetic": SYNTHETIC, "claude-code": CLAUDE_CODE}
_SMALL = "8b-h100"


class Column(NamedTuple):
    preset: str
    idle_steps: int  # the token objective
    ttft: float = 2.0

    @property
    def objective(self) -> Objective:
        """The allowance for length is what an idle pod needs for the longest prompt, rounded up."""
        profile = PRESETS[self.preset]
        per_1k = profile.idle_prefill_seconds(CONTEXT_LIMIT) / CONTEXT_LIMIT * 1000
        token_seconds = round(self.idle_steps * profile.idle_step_seconds, 4)
        return Objective(self.ttft, math.ceil(100 * per_1k) / 100, token_seconds)

    @property
    def setup(self) -> Setup:
        return Setup(profile=PRESETS[self.preset], slo=self.objective, patience=PATIENCE)

    def __str__(self) -> str:
        return f"{self.preset} {self.idle_steps}x"


COLUMNS = (
    Column(_SMALL, 3),
    Column(_SMALL, 6),
    Column(_SMALL, 15, ttft=5.0),
    *(Column(preset, 4) for preset in PRESETS if preset != _SMALL),
)


class Cell(NamedTuple):
    trace: str
    column: Column

    @property
    def case(self) -> Case:
        return Case(_TRACES[self.trace], setup=self.column.setup)

    def __str__(self) -> str:
        return f"{self.trace} {self.column}"


CELLS = [Cell(trace, column) for trace in _TRACES for column in COLUMNS]
MIDDLE = COLUMNS[1].setup
"""The pool, objective and clients of every benchmark that does not say otherwise."""


def times_capacity(lab: Lab, trace: str, multiple: float) -> Case:
    """A trace of the grid on the `MIDDLE` setup, at a multiple of the best baseline's capacity."""
    contest = Contest(lab, Cell(trace, COLUMNS[1]).case)
    return contest.at(multiple * contest.best.load)


def _capacities(lab: Lab, cell: Cell) -> dict[str, Capacity]:
    contest = Contest(lab, cell.case)
    found = {"default": contest.ours, **contest.capacities}
    print(f"{cell}: {contest.ours.load:g}, against {contest.best.load:g}", file=sys.stderr, flush=True)
    return found


def grid(lab: Lab) -> None:
    cells = chosen(lab, {str(cell): cell for cell in CELLS})
    found = dict(zip(cells, lab.map(_capacities, cells), strict=True))
    rows = [
        [f"`{column}`", f"{slo.ttft:g} s + {slo.ttft_per_1k:g} s", f"{1000 * slo.token_seconds:g} ms"]
        for column in dict.fromkeys(cell.column for cell in cells)
        for slo in [column.objective]
    ]
    table(
        "Objectives",
        ["Profile and idle steps", "First token + each 1,000 prompt tokens", "Later tokens"],
        rows,
    )

    rows, ratios = [], []
    for cell, (ours, *theirs) in ((cell, each.values()) for cell, each in found.items()):
        best = max(theirs, key=lambda each: each.load)
        ratios.append(ours.load / best.load if best.load else math.nan)
        rows.append(
            [f"`{cell}`", f"{ours.load:g}", f"{best.load:g}", f"`{best.policy}`", f"{ratios[-1]:.2f}"]
        )
    mean = geometric_mean(ratios) if all(ratios) else 0
    rows.append(["Geometric mean", "", "", "", f"**{mean:.2f}**"])
    table("Ours against the best baseline", ["Cell", "Ours", "Best", "Held by", "Ratio"], rows)

    for trace in dict.fromkeys(cell.trace for cell in cells):
        own = {cell.column: each for cell, each in found.items() if cell.trace == trace}
        names = next(iter(own.values()))
        rows = [
            [f"`{name}`", *(_both_views(each, name) for each in own.values())]
            for name in dict.fromkeys(name.removesuffix("+exact") for name in names)
        ]
        table(f"Every policy: {_TRACES[trace]}", ["Policy", *(f"`{column}`" for column in own)], rows)


def _both_views(found: dict[str, Capacity], name: str) -> str:
    """With its own ledger, and with a perfect view. A threshold's scale is in brackets."""
    texts = []
    for policy in (name, f"{name}+exact"):
        if each := found.get(policy):
            tuned = policy != "default" and len(rule_of(policy).THRESHOLD_SCALES) > 1
            texts.append(f"{each.load:g}" + f" ({each.threshold_scale:g})" * tuned)
    return " / ".join(texts)
