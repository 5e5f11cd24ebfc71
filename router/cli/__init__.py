"""The command line. Each subcommand imports what it needs when it runs, so `serve` never loads `sim`."""

import importlib
import sys
from typing import Annotated

import typer

from scorer.errors import UserError

# Each names a module of this package that holds a function of the same name.
COMMANDS = (
    *("serve", "check", "key", "demo", "engine", "replay"),
    *("tune", "calibrate", "analyze", "explain", "doctor"),
)


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_program)
    for name in [name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"router.cli.{name}"), name))
    try:
        sys.exit(app(prog_name="prefix-router", standalone_mode=False))
    except typer.TyperException as error:
        _refuse(error.format_message(), 2)
    except (UserError, OSError) as error:
        _refuse(str(error), 1)


def _program(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Sends each LLM request to the vLLM pod that has its prompt cached."""
    if version:
        from importlib import metadata

        print(f"prefix-router {metadata.version('prefix-router')}")
        raise typer.Exit


def _refuse(message: str, status: int) -> None:
    if message:
        print(f"prefix-router: {message}", file=sys.stderr)
    sys.exit(status)
