import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from router.cli.asking import AsJson
from scorer.objectives import Objective


def check(
    file: Annotated[Path, Argument(help="A file for serve's --config.")], as_json: AsJson = False
) -> None:
    """Check a file of classes and tenants."""
    from router.tenants.schema import load_roster

    roster, _ = load_roster(file, Objective())
    classes, tenants = list(roster.classes), list(roster.tenants)
    if as_json:
        print(json.dumps({"classes": classes, "tenants": tenants, "require_keys": roster.require_keys}))
    else:
        keys = "required" if roster.require_keys else "not required"
        print(f"The file is valid. Classes: {len(classes)}. Tenants: {len(tenants)}. Keys are {keys}.")
