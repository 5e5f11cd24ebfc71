"""A target is a bound on one of our figures, or on its ratio to another. A trial measures some of them."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from bench.replays.lab import Case, Lab
from bench.replays.markdown import table, verdict
from scorer.errors import UserError

T = TypeVar("T")


class Check(NamedTuple):
    measure: str
    ours: float
    theirs: float | None = None
    """If None, the bounds are on `ours` itself. With no bounds, the check only informs."""
    against: str = ""
    least: float = -math.inf
    most: float = math.inf

    @property
    def value(self) -> float:
        if self.theirs is None:
            return self.ours
        if not self.theirs:
            return math.inf if self.ours else math.nan
        return self.ours / self.theirs

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most

    def row(self) -> list[str]:
        bounds = [
            f"{sign} {bound:g}: {verdict(self.met)}"
            for sign, bound in (("≥", self.least), ("≤", self.most))
            if math.isfinite(bound)
        ]
        compared = ["", ""] if self.theirs is None else [_number(self.theirs), f"{self.value:.2f}"]
        return [self.measure, _number(self.ours), compared[0], self.against, compared[1], "".join(bounds)]


class Trial(Protocol):
    name: str

    def checks(self, lab: Lab) -> list[Check]: ...


def label(case: Case) -> str:
    scale = case.setup.threshold_scale
    return f"`{case.policy}`" + f" ({scale:g})" * (scale != 1)


def chosen(lab: Lab, named: dict[str, T]) -> list[T]:
    """Those whose names have all the words of `--cells`."""
    found = [each for name, each in named.items() if set(lab.cells) <= set(name.split())]
    if not found:
        raise UserError(f"no cell has the words {' '.join(lab.cells)!r}; one is named {next(iter(named))!r}")
    return found


def report(lab: Lab, title: str, trials: Iterable[Trial], note: str = "") -> None:
    trials = chosen(lab, {trial.name: trial for trial in trials})
    rows = [
        [f"`{trial.name}`", *check.row()]
        for trial, checks in zip(trials, lab.map(_checks, trials), strict=True)
        for check in checks
    ]
    table(title, ["Cell", "Measure", "Ours", "Theirs", "Against", "Ratio", "Target"], rows, note)


def listed(baselines: Sequence[str]) -> str:
    return f"The baselines are {', '.join(f'`{name}`' for name in baselines)}, each at its best threshold."


def _checks(lab: Lab, trial: Trial) -> list[Check]:
    checks = trial.checks(lab)
    print(f"{trial.name}: {', '.join(f'{check.value:.2f}' for check in checks)}", file=sys.stderr, flush=True)
    return checks


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
