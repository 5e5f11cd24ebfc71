"""Three replicas under load, while one is killed, Redis is killed, and all are replaced in turn."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from time import monotonic

import aiohttp

from bench.replays.markdown import table
from bench.replicas.fleet import Replica, client, replicas
from sim.pod.launch import launch_pods
from tests.conversations import Conversation
from tests.valkey import Valkey

CONVERSATIONS = 60
TURNS = 8
PHASE_SECONDS = 3.0


@dataclass
class _Tally:
    requests: int = 0
    later_turns: int = 0
    returned: int = 0
    cut_off: int = 0
    """Failed, and were open on the replica that was killed."""
    failed: int = 0


class _Load:
    def __init__(self, http: aiohttp.ClientSession, fleet: list[Replica]) -> None:
        self.serving = list(fleet)
        self.killed: Replica | None = None
        self.tally = _Tally()
        self.rows: list[list[object]] = []
        self._http, self._random, self._seeds = http, Random(0), itertools.count()

    async def talk(self) -> None:
        while True:
            conversation = Conversation(next(self._seeds), turn_tokens=1500)
            for _ in range(self._random.randint(TURNS // 2, TURNS)):
                await asyncio.sleep(self._random.uniform(0.2, 1.8))
                replica, tally = self._random.choice(self.serving), self.tally
                tally.requests += 1
                try:
                    await conversation.turn(self._http, replica.url, stream=True, max_tokens=20)
                except (aiohttp.ClientError, AssertionError):
                    self.tally.cut_off += replica is self.killed
                    self.tally.failed += replica is not self.killed
                    break
                if len(conversation.pods) > 1:
                    tally.later_turns += 1
                    tally.returned += conversation.pods[-1] == conversation.pods[-2]

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.tally = tally = _Tally()
        yield
        returned = f"{tally.returned / tally.later_turns:.1%}"
        self.rows.append([name, tally.requests, returned, tally.cut_off, tally.failed])


async def faults() -> None:
    async with (
        Valkey() as valkey,
        launch_pods(8) as pods,
        replicas(3, pods, f"--redis={valkey.url}", "--drain-delay=0") as fleet,
        client() as http,
    ):
        load = _Load(http, fleet)
        talkers = [asyncio.create_task(load.talk()) for _ in range(CONVERSATIONS)]
        with load.phase("Steady"):
            await asyncio.sleep(2 * PHASE_SECONDS)
        with load.phase("A replica is killed"):
            load.killed = load.serving.pop()
            load.killed.process.kill()
            await asyncio.sleep(PHASE_SECONDS)
        began = monotonic()
        await fleet[-1].start()
        start_seconds = monotonic() - began
        with load.phase("It restarts, and takes every request"):
            load.killed, load.serving = None, fleet[-1:]
            await asyncio.sleep(1.5)
        load.serving = list(fleet)
        with load.phase("Redis is killed"):
            await valkey.kill()
            await asyncio.sleep(PHASE_SECONDS)
        with load.phase("Redis returns, empty"):
            await valkey.start()
            await asyncio.sleep(PHASE_SECONDS)
        with load.phase("Each replica is replaced in turn"):
            for replica in fleet:
                load.serving.remove(replica)
                await asyncio.sleep(0.2)
                replica.process.terminate()
                await replica.process.wait()
                await replica.start()
                load.serving.append(replica)
            await asyncio.sleep(1.0)
        for talker in talkers:
            talker.cancel()
        await asyncio.wait(talkers)
    columns = [
        "Phase",
        "Requests",
        "Later turns on their pod",
        "Failed on the killed replica",
        "Other failures",
    ]
    note = f"{CONVERSATIONS} conversations on 8 simulated pods. The restart took {start_seconds:.1f} s."
    table("Faults under load", columns, load.rows, note)
