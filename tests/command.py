"""The command line, run in the test's own process."""

import contextlib
import io
import json
from typing import NamedTuple
from unittest.mock import patch

import pytest

from router.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["prefix-router", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return Result(stopped.value.code or 0, out.getvalue(), err.getvalue())
