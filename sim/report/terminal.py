import textwrap
from collections.abc import Iterable

from rich import box, table
from rich.console import Console

from sim.report.blocks import Block, Table


def print_blocks(blocks: Iterable[Block]) -> None:
    # Wide enough that no figure is ever cut short.
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    for block in blocks:
        if isinstance(block, str):
            console.print(textwrap.fill(block, 100, break_on_hyphens=False), end="\n\n")
        elif isinstance(block, Table):
            shown = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for place, column in enumerate(block.columns):
                shown.add_column(column, justify="right" if place else "left")
            for row in block.rows:
                shown.add_row(*row)
            console.print(block.title, style="bold")
            console.print(shown)
            console.print()
