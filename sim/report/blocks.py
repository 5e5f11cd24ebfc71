"""What a report is made of. All text in these is plain; whoever shows it escapes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, slots=True)
class Table:
    """The first column names the row, and the others hold figures. A heading may break at a newline."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True, slots=True)
class Plot:
    """Drawn only for HTML, so that a terminal never waits for the plotting library."""

    title: str
    draw: Callable[["Axes"], None]
    height: float = 3.6  # inches


# A string is a paragraph.
Block = str | Table | Plot
