"""Keeps the roster in step with `--config`. A bad file leaves the last good one in force."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from prometheus_client.core import Metric

from router.config import Config
from router.events import Events
from router.http.headers import Headers
from router.logs import log, warn
from router.series import single
from router.tenants.limits import Limits
from router.tenants.roster import Caller, Roster
from router.tenants.schema import load_roster, read_file, read_roster
from scorer.errors import UserError

POLL_SECONDS: Final = 0.5


class Directory:
    def __init__(self, config: Config, events: Events) -> None:
        self.roster, self.limits = Roster(), Limits(events)
        self._objective = config.scheduler.objective
        self._tenant_header = config.tenant_header.lower().encode() if config.tenant_header else None
        self._valid, self._reloads = True, 0
        self._judged: bytes | str = b""
        """The file's bytes, or why it could not be read."""
        if config.config_file:
            roster, self._judged = load_roster(config.config_file, self._objective)
            self._take(roster)

    def identify(self, headers: Headers, via_gateway: bool) -> Caller:
        return self.roster.identify(headers, self._tenant_header, via_gateway)

    async def follow(self, path: Path) -> None:
        """The file is read by its path each time, which follows the links that Kubernetes swaps."""
        seen = self._judged
        while True:
            await asyncio.sleep(POLL_SECONDS)
            earlier, seen = seen, await asyncio.to_thread(_look, path)
            # Half of a file can be valid, so one is taken only once it has stopped changing.
            if seen == earlier != self._judged:
                self._judged = seen
                await self._reload(path, seen)

    def series(self) -> Iterator[Metric]:
        yield single(
            "config_valid", "0 while --config is refused, and an earlier file is in force.", self._valid
        )
        yield single("config_reloads_total", "Times that a changed --config was taken up.", self._reloads)

    async def _reload(self, path: Path, seen: bytes | str) -> None:
        try:
            if isinstance(seen, str):
                raise UserError(seen)
            roster = await asyncio.to_thread(read_roster, seen, self._objective)
        except UserError as error:
            self._valid = False
            return warn("kept the last good configuration", file=str(path), reason=str(error))
        self._take(roster)
        self._valid, self._reloads = True, self._reloads + 1
        return log("configuration reloaded", classes=len(roster.classes), tenants=len(roster.tenants))

    def _take(self, roster: Roster) -> None:
        self.roster = roster
        self.limits.follow(roster.tenants.values())


def _look(path: Path) -> bytes | str:
    try:
        return read_file(path)
    except UserError as error:
        return str(error)
