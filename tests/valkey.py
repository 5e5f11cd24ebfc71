"""A real Valkey or Redis server on loopback."""

import asyncio
import contextlib
import os
import shutil
import socket
from pathlib import Path

import redis.asyncio as redis

_PATH = os.pathsep.join([str(Path(__file__).parents[1] / ".cache/valkey/bin"), os.environ.get("PATH", "")])
PROGRAM = shutil.which("valkey-server", path=_PATH) or shutil.which("redis-server", path=_PATH)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def listening(port, process):
    async with asyncio.timeout(60):
        while True:
            assert process.returncode is None, "the server stopped before it listened"
            with contextlib.suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return
            await asyncio.sleep(0.02)


class Valkey:
    """It keeps nothing on disk, so `kill` and `start` give an empty server at the same address."""

    def __init__(self, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._options = options

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self):
        options = ("--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._options)
        self.process = await asyncio.create_subprocess_exec(
            PROGRAM, *options, stdout=asyncio.subprocess.DEVNULL
        )
        await listening(self.port, self.process)

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def call(self, *command):
        async with redis.from_url(self.url, protocol=2) as client:
            return await client.execute_command(*command)
