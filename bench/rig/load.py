"""Request bodies, and a load that counts the CPU time which a process spends on it."""

import asyncio
import json
from dataclasses import dataclass
from pydoc_data.topics import topics
from random import Random
from time import monotonic

import aiohttp
import msgspec

from bench.rig.pods import EVENT
from bench.rig.process import cpu_seconds

CHAT = "/v1/chat/completions"
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer key"}
CONNECTIONS = 24
USES = 4
"""Each prompt is sent this many times in a row."""
# Prose and code, with the line breaks and quotes that JSON has to escape.
ENGLISH = "".join(topics.values()).encode("ascii", "ignore").decode() * 3
WORDS = " ".join(filter(str.isalpha, ENGLISH.split()))
_RANDOM = Random(0)


def text(size, source=ENGLISH):
    """About `size` characters that start like no others."""
    source *= size // len(source) + 1
    start = _RANDOM.randrange(len(source) - size)
    return f"{_RANDOM.getrandbits(64):x} {source[start : start + size]}"


def turns(size, count=1, source=ENGLISH):
    roles = ("assistant", "user") if count % 2 == 0 else ("user", "assistant")
    return [{"role": roles[n % 2], "content": text(size // count, source)} for n in range(count)]


def body(**fields):
    return msgspec.json.encode({"model": "m", "max_tokens": 16} | fields)


def escaped_body(**fields):
    """As Python's json module writes it, with \\u escapes."""
    return json.dumps({"model": "m", "max_tokens": 16} | fields).encode()


def session(keepalive=15):
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive),
        headers=HEADERS,
        timeout=aiohttp.ClientTimeout(total=None),
    )


@dataclass(frozen=True)
class Cost:
    microseconds: float
    per_second: float


class Load:
    """Keeps connections busy while it is entered, and counts what they finish."""

    def __init__(self, url, make_body, connections=CONNECTIONS, uses=USES, streams=False):
        self.count = 0
        self._url, self._make_body, self._uses, self._streams = url, make_body, uses, streams
        self._connections = connections

    async def __aenter__(self):
        self._http = session()
        self._tasks = [asyncio.create_task(self._send()) for _ in range(self._connections)]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._http.close()

    async def run_for(self, seconds):
        failed, _ = await asyncio.wait(self._tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in failed:
            task.result()

    async def cost(self, pid, seconds):
        """The process's CPU time for each request or chunk, after a warm-up."""
        await self.run_for(seconds / 4)
        count, cpu, began = self.count, cpu_seconds(pid), monotonic()
        while self.count == count or monotonic() < began + seconds:
            await self.run_for(seconds / 4)
        done = self.count - count
        return Cost((cpu_seconds(pid) - cpu) / done * 1e6, done / (monotonic() - began))

    async def _send(self):
        while True:
            data = self._make_body()
            for _ in range(self._uses):
                async with self._http.post(self._url, data=data) as response:
                    if response.status != 200:
                        raise RuntimeError(f"{response.status}: {await response.text()}")
                    async for chunk in response.content.iter_any():
                        self.count += len(chunk) / len(EVENT) if self._streams else 0
                    self.count += not self._streams


async def slowest_health(admin_url, seconds):
    """The longest that /healthz takes, asked 50 times a second."""
    slowest, until = 0.0, monotonic() + seconds
    async with session() as http:
        while (began := monotonic()) < until:
            async with http.get(f"{admin_url}/healthz") as response:
                await response.read()
            slowest = max(slowest, monotonic() - began)
            await asyncio.sleep(0.02)
    return slowest


async def core_share(pid, work):
    """The share of a core that a process uses while `work` is awaited, and what that gives."""
    cpu, began = cpu_seconds(pid), monotonic()
    result = await work
    return (cpu_seconds(pid) - cpu) / (monotonic() - began), result


async def status_of(http, url, data, headers=None):
    async with http.post(url, data=data, headers=headers) as response:
        await response.read()
        return response.status
