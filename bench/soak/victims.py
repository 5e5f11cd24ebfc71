"""The soak's pods, and what is done to them."""

import asyncio
import multiprocessing
import os
import signal
from contextlib import AsyncExitStack, suppress

from bench.soak import pod

# A new interpreter would spend over a second of CPU on imports at each restart.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([pod.__name__])
RUBBISH = (
    b"\x00\xff not HTTP\r\n\r\n",
    b"",
    b"HTTP/1.1 500 Oops\r\nConnection: close\r\nContent-Length: 12\r\n\r\n" + b'{"error":{}}',
    b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n{",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\ndata: \r\nzz",
)


class Victim:
    """One address, and whatever serves it."""

    def __init__(self, port, random):
        self.port, self.url, self._random = port, f"http://127.0.0.1:{port}", random
        self.stack, self.lock = AsyncExitStack(), asyncio.Lock()

    @property
    def dead(self):
        return not self._process.is_alive()

    async def suffers(self, fault, seconds):
        """One of bench.soak.pod's faults. A pod whose port has closed can only be replaced."""
        self._order(fault)
        await asyncio.sleep(seconds)
        self._order("none")
        if fault == "silent on SIGTERM":
            await self.killed(0)

    async def start(self):
        self._orders, theirs = FORKS.Pipe()
        self._process = FORKS.Process(target=pod.run, args=(self.port, theirs))
        self._process.start()
        theirs.close()
        self.stack.enter_context(self._orders)
        self.stack.push_async_callback(asyncio.to_thread, self._process.join)
        self.stack.callback(self._process.kill)
        await asyncio.to_thread(self._orders.recv)

    async def killed(self, seconds):
        await self.stack.aclose()
        await asyncio.sleep(seconds)
        await self.start()

    async def restarted(self, _):
        await self.killed(0)

    async def frozen(self, seconds):
        os.kill(self._process.pid, signal.SIGSTOP)
        await asyncio.sleep(seconds)
        os.kill(self._process.pid, signal.SIGCONT)

    async def rubbish(self, seconds):
        await self.stack.aclose()
        async with await asyncio.start_server(self._babble, "127.0.0.1", self.port):
            await asyncio.sleep(seconds)
        await self.start()

    def _order(self, fault):
        with suppress(BrokenPipeError):
            self._orders.send(fault)

    async def _babble(self, reader, writer):
        with suppress(OSError):
            if (await reader.read(1 << 20)).startswith(b"GET"):
                page = b"vllm:num_requests_running NaN\n" + self._random.randbytes(100)
                writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + page)
            else:
                writer.write(self._random.choice(RUBBISH))
        writer.close()
