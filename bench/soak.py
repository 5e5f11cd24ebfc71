"""The router under load while pods and clients misbehave: `make bench-soak`.

Pods are killed, frozen, restarted and replaced by servers that answer rubbish. Clients hang up, send
slowly or never read. The router's timeouts are shortened, so that they all fire within the run.
"""

import argparse
import asyncio
import itertools
import json
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from random import Random
from subprocess import PIPE
from time import monotonic

import aiohttp
import uvloop

from bench.replays.markdown import table, verdict
from bench.rig.load import CHAT, body, session, text
from bench.rig.process import free_ports, memory_mib, open_files, running
from router.launch import launch_router, read_metrics
from tests.harness import ZERO_WHEN_IDLE, http_request

PODS = 4
RUBBISH = (
    b"\x00\xff not HTTP\r\n\r\n",
    b"",
    b"HTTP/1.1 500 Oops\r\nConnection: close\r\nContent-Length: 12\r\n\r\n" + b'{"error":{}}',
    b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n{",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\ndata: \r\nzz",
)
SOUND = (
    "whole answer",
    "error reply",
    "stream cut, visibly",
    "client hung up",
    "client never read",
    "client too slow",
)


class Victim:
    """One address, and whatever serves it."""

    def __init__(self, port, random):
        self.port, self.url, self._random = port, f"http://127.0.0.1:{port}", random
        self.stack = AsyncExitStack()

    async def start(self):
        options = ["--port", str(self.port), "--time-scale", "0.2", "--blocks", "4000"]
        command = running(sys.executable, "-m", "router", "engine", *options, stdout=PIPE)
        self._process = await self.stack.enter_async_context(command)
        assert await self._process.stdout.readline(), "a pod did not start"

    async def killed(self, seconds):
        await self.stack.aclose()
        await asyncio.sleep(seconds)
        await self.start()

    async def restarted(self, _):
        await self.killed(0)

    async def frozen(self, seconds):
        self._process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self._process.send_signal(signal.SIGCONT)

    async def rubbish(self, seconds):
        await self.stack.aclose()
        async with await asyncio.start_server(self._babble, "127.0.0.1", self.port):
            await asyncio.sleep(seconds)
        await self.start()

    async def _babble(self, reader, writer):
        with suppress(OSError):
            if (await reader.read(1 << 20)).startswith(b"GET"):
                page = b"vllm:num_requests_running NaN\n" + self._random.randbytes(100)
                writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + page)
            else:
                writer.write(self._random.choice(RUBBISH))
        writer.close()


@dataclass
class Report:
    endings: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    samples: list = field(default_factory=list)
    """Seconds, memory and open files."""
    left_over: dict = field(default_factory=dict)
    errors_logged: list = field(default_factory=list)

    @property
    def unsound(self):
        return {ending: count for ending, count in self.endings.items() if ending not in SOUND}


class Clients:
    def __init__(self, url, http, random, patience):
        self._url, self._http, self._random, self._patience = url, http, random, patience
        self._conversations = [[] for _ in range(32)]

    async def one(self, name):
        random = self._random
        messages = random.choice(self._conversations)
        if len(messages) > 8:
            messages.clear()
        messages.append({"role": "user", "content": text(random.randint(100, 6000))})
        kinds = (self._reads, self._hangs_up, self._sends_slowly, self._never_reads)
        client = random.choices(kinds, (80, 12, 6, 2))[0]
        tokens = 1500 if client == self._never_reads else random.randint(1, 60)
        data = body(messages=messages, max_tokens=tokens, stream=random.random() < 0.7)
        try:
            async with asyncio.timeout(20 * self._patience + 60):
                return await client(name, data, tokens)
        except TimeoutError:
            return "never ended"

    async def _reads(self, name, data, tokens):
        try:
            response = await self._http.post(self._url + CHAT, data=data, headers={"X-Request-Id": name})
        except aiohttp.ClientError:
            return "no reply"
        try:
            return _judge(name, tokens, response.status, await response.read())
        except aiohttp.ClientPayloadError:
            return "stream cut, visibly"
        finally:
            response.close()

    async def _hangs_up(self, name, data, tokens):
        request = http_request(CHAT, data)
        _, writer = await self._connect()
        writer.write(request[: self._random.choice([20, len(request) // 2, None, None])])
        await asyncio.sleep(self._random.uniform(0, 0.1))
        writer.transport.abort()
        return "client hung up"

    async def _sends_slowly(self, name, data, tokens):
        """Half of them take longer than the router allows, and it must be the one to end that."""
        if self._random.random() < 0.5:
            return await self._reads(name, _dripped(data, self._patience / 20), tokens)
        reader, writer = await self._connect()
        with suppress(OSError):
            writer.write(http_request(CHAT, data)[: self._random.choice([20, -10])])
            await reader.read(1)
        writer.transport.abort()
        return "client too slow"

    async def _never_reads(self, name, data, tokens):
        _, writer = await self._connect()
        writer.transport.pause_reading()
        writer.write(http_request(CHAT, data))
        await asyncio.sleep(self._patience)
        writer.transport.abort()
        return "client never read"

    async def _connect(self):
        return await asyncio.open_connection("127.0.0.1", int(self._url.rpartition(":")[2]))


async def _dripped(data, pause):
    for start in range(0, len(data), step := len(data) // 4 + 1):
        yield data[start : start + step]
        await asyncio.sleep(pause)


def _judge(name, tokens, status, reply):
    """A pod puts the request's id in every part of its reply, and generates a word for each token."""
    streamed = reply.endswith(b"data: [DONE]\n\n")
    try:
        parts = [
            json.loads(p.removeprefix(b"data: "))
            for p in (reply.split(b"\n\n")[:-2] if streamed else [reply])
        ]
        if status != 200:
            return "error reply" if "error" in parts[0] else "unclear error"
        if any(part["id"] != f"chatcmpl-{name}" for part in parts):
            return "someone else's answer"
        said = "".join(part["choices"][0]["delta" if streamed else "message"]["content"] for part in parts)
    except (ValueError, LookupError):
        return "garbled"
    return "whole answer" if len(said.split()) == tokens else "short answer"


async def soak(seconds, rate=20, patience=10.0, saboteurs=2):
    """`patience` is the router's timeouts, and sets how long a fault lasts."""
    report, random = Report(), Random(0)
    victims = [Victim(port, random) for port in free_ports(PODS)]
    faults = itertools.cycle([Victim.frozen, Victim.killed, Victim.rubbish, Victim.restarted])

    async def sabotage(own):
        while monotonic() < ends_at:
            await asyncio.sleep(random.uniform(0, patience / 2))
            fault = next(faults)
            report.faults[fault.__name__] += 1
            await fault(random.choice(own), random.uniform(0.2, 2) * patience)

    async def send(name):
        ending = await clients.one(name)
        report.endings[ending] += 1

    async with AsyncExitStack() as stack:
        for victim in victims:
            stack.push_async_callback(victim.stack.aclose)
        await asyncio.gather(*(victim.start() for victim in victims))
        options = [f"--{kind}-timeout={patience}" for kind in ("idle", "client")]
        options += [f"--reply-timeout={3 * patience}", f"--probe-interval={patience / 10}"]
        router = await stack.enter_async_context(launch_router([victim.url for victim in victims], *options))
        pid, began = router.process.pid, monotonic()
        ends_at, files_at_start = began + seconds, open_files(pid)
        async with session(keepalive=patience / 4) as http, asyncio.TaskGroup() as group:
            clients = Clients(router.url, http, random, patience)
            for number in range(saboteurs):
                group.create_task(sabotage(victims[number::saboteurs]))
            for number in itertools.takewhile(lambda _: monotonic() < ends_at, itertools.count()):
                group.create_task(send(f"soak-{number}"))
                await asyncio.sleep(random.expovariate(rate))
                if number % rate == 0:
                    report.samples.append((monotonic() - began, memory_mib(pid), open_files(pid)))
        for _ in range(150):
            await asyncio.sleep(0.2)
            metrics = await read_metrics(router.admin_url)
            counts = {name: metrics.total(name) for name in ZERO_WHEN_IDLE}
            counts["pods not back"] = PODS - metrics.total("ready_pods")
            # Each pod may have a connection for each of its three probes.
            counts["files"] = max(0, open_files(pid) - files_at_start - 3 * PODS)
            report.left_over = {name: count for name, count in counts.items() if count}
            if not report.left_over:
                break
        report.errors_logged = [line for line in router.log if '"level":"error"' in line or line[:1] != "{"]
    return report


def show(report, seconds):
    faults = ", ".join(f"{name} {count} times" for name, count in report.faults.items())
    rows = [[ending.capitalize(), f"{count:,}"] for ending, count in report.endings.most_common()]
    clean = not (report.unsound or report.left_over or report.errors_logged)
    note = (
        f"Pods were {faults}. Unsound endings: {sum(report.unsound.values())}. Counts not back at zero: "
        f"{report.left_over or 'none'}. Errors logged: {len(report.errors_logged)}. Target {verdict(clean)}."
    )
    table(f"How requests ended in {seconds / 60:g} minutes", ["Ending", "Requests"], rows, note)
    rows = []
    for fifth, samples in itertools.groupby(
        report.samples, lambda sample: min(4, int(sample[0] * 5 / seconds))
    ):
        _, memory, files = zip(*samples, strict=True)
        rows.append([f"{(fifth + 1) * seconds / 300:g}", f"{max(memory):.1f}", min(files), max(files)])
    table("The router meanwhile", ["Up to minute", "Most memory (MiB)", "Fewest open files", "Most"], rows)
    print(*report.errors_logged[:5], sep="\n", file=sys.stderr)
    return clean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--rate", type=int, default=20, help="requests a second")
    given = parser.parse_args()
    sys.exit(not show(uvloop.run(soak(given.minutes * 60, given.rate)), given.minutes * 60))
