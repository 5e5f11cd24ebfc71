"""One HTML file with no scripts, that loads nothing."""

from base64 import b64encode
from collections.abc import Iterable
from html import escape
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from sim.report.blocks import Block, Plot, Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
img { width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; white-space: pre; vertical-align: bottom }
th { border-bottom: 2px solid #c8ced8 } tr > :first-child { text-align: left }
tbody tr:nth-child(even) { background: #f3f5f8 }
"""
_PLOT_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e8ee",
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.hashsalt": "same ids every time",
}


def html_page(title: str, blocks: Iterable[Block]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n" + "\n".join(map(_html, blocks)) + "\n</html>\n"
    )


def _html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    return f"<h2>{escape(block.title)}</h2>" + (_table(block) if isinstance(block, Table) else _image(block))


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in table.columns)
    rows = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in table.rows
    )
    return f"<div><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>"


def _image(plot: Plot) -> str:
    with matplotlib.rc_context(_PLOT_STYLE):
        figure, svg = Figure(figsize=(10, plot.height), layout="constrained"), BytesIO()
        axes = figure.add_subplot()
        plot.draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right upper")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(plot.title)}" src="{source}">'
