"""The router with many pods, many streams, full ledgers and hostile bodies: `make bench-scale`."""

import asyncio
import json
import resource
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import numpy as np
from yarl import URL

from bench.full_line import full_line
from bench.replays.markdown import table, verdict
from bench.rig.load import CHAT, Load, body, core_share, session, slowest_health, status_of, text, turns
from bench.rig.pods import CACHE_TOKENS, EVENT, instant_pods
from bench.rig.process import cpu_seconds, memory_mib
from bench.rig.report import run_sections
from bench.rig.routers import pinned_router
from router.cli.launch import read_metrics
from router.config import MIB, Config
from router.gateway.tls import self_signed
from scorer.cache.ledger import REMEMBERED_CAPACITIES, TOKENS_PER_COPY
from tests.harness import http_request

CHART_MIB = 2368
"""What the chart reserves by default, less the ledgers' share."""


def row(what, value, unit, most=None):
    figure = f"{value:,.{2 if value < 10 else 0}f} {unit}"
    return [what, figure, "" if most is None else f"under {most:g} {unit}, {verdict(value < most)}"]


async def decision():
    """Conversations of 41 messages behind one system prompt, timed by the router's request log."""
    system, rows = [{"role": "system", "content": text(40_000)}], []
    for count in (8, 256):
        async with (
            instant_pods(count) as pods,
            pinned_router(pods, "--log-requests") as router,
            Load(router.url + CHAT, lambda: body(messages=system + turns(360_000, 41)), 8, uses=2) as load,
        ):
            while load.count < 1500 + 12 * count:
                await load.run_for(0.5)
            lines = [json.loads(line) for line in router.log if '"outcome":"ok"' in line][-1500:]
        whole, reading = np.array([(line["decision_seconds"], line["reading_seconds"]) for line in lines]).T
        for what, times in [
            ("Choosing among", whole - reading),
            ("Parsing, hashing and choosing among", whole),
        ]:
            median, p99 = np.quantile(times, [0.5, 0.99]) * 1000
            name = f"{what} {count} pods for 100,000 tokens, p99 (median {median:.2f} ms)"
            rows.append(row(name, p99, "ms", 1 if count == 256 else None))
    return rows


async def idle():
    async with instant_pods(256) as pods, pinned_router(pods) as router:
        await asyncio.sleep(5)
        share, _ = await core_share(router.process.pid, asyncio.sleep(10))
        began = cpu_seconds(router.process.pid)
        assert (await read_metrics(router.admin_url)).total("ready_pods") == 256
        scrape = cpu_seconds(router.process.pid) - began
    return [
        row("Idle with 256 pods", share, "cores", 0.2),
        row("CPU time for one scrape of its own metrics, 256 pods", scrape * 1000, "ms"),
    ]


async def streams(count=5000, chunks=15):
    async def whole(http, url):
        async with http.post(url, data=body(pace=[chunks, 1], stream=True, messages=turns(2000))) as response:
            return await response.read() == EVENT * chunks + b"data: [DONE]\n\n"

    async with instant_pods(8) as pods, pinned_router(pods) as router, session() as http:
        pid, before, readers = router.process.pid, memory_mib(router.process.pid), []
        for _ in range(count // 100):
            readers += [asyncio.create_task(whole(http, router.url + CHAT)) for _ in range(100)]
            await asyncio.sleep(0.05)
        most_open = 0
        while most_open < count and not readers[0].done():
            most_open = (await read_metrics(router.admin_url)).total("pod_requests_in_flight")
            await asyncio.sleep(0.2)
        share, _ = await core_share(pid, asyncio.sleep(3))
        each = (memory_mib(pid) - before) * 1024 / count
        ended = sum(await asyncio.gather(*readers))
    return [
        [
            "Streams open at once, and ended whole",
            f"{most_open:,.0f}, {ended:,}",
            f"{count:,}, {verdict(most_open == ended == count)}",
        ],
        row("CPU while each gets a chunk a second", share, "cores"),
        row("Memory for each", each, "KiB"),
    ]


async def tls():
    return [await _tls_stream(size) for size in (2000, 1_000_000)]


async def _tls_stream(size, count=500):
    with TemporaryDirectory() as folder:
        for name, pem in zip(("key", "crt"), self_signed(), strict=True):
            Path(folder, f"tls.{name}").write_bytes(pem)
        options = [
            f"--tls-cert-dir={folder}",
            f"--pod-ca-file={folder}/tls.crt",
            "--pod-server-name=prefix-router",
        ]
        data = body(pace=[1000, 20], stream=True, messages=turns(size))
        async with (
            instant_pods(2, folder) as pods,
            pinned_router(pods, *options) as router,
            session() as http,
        ):
            url, before = router.url.replace("http", "https") + CHAT, memory_mib(router.process.pid)
            replies = [await http.post(url, data=data, ssl=False) for _ in range(count)]
            counted = (await read_metrics(router.admin_url)).total("buffered_bytes") / MIB
            each = (memory_mib(router.process.pid) - before) * 1024 / len(replies)
    what = f"Memory for a stream with TLS on both sides and a {size // 1000:,} KB prompt"
    return row(f"{what} ({counted * 1024 / count:,.0f} KiB counted)", each, "KiB")


async def memory(pod_count=64):
    """New prompts only, until the ledgers hold as many evicted ones as they ever will."""
    rows = []
    for size in (48_000, 2_000):
        kept = min(REMEMBERED_CAPACITIES * CACHE_TOKENS * 4 / size, CACHE_TOKENS / TOKENS_PER_COPY)
        async with instant_pods(pod_count) as pods, pinned_router(pods) as router:
            pid = router.process.pid
            rows += [] if rows else [row(f"Memory with {pod_count} pods, at start", memory_mib(pid), "MiB")]
            async with Load(router.url + CHAT, lambda size=size: body(messages=turns(size)), uses=1) as load:
                while load.count < 1.1 * kept * pod_count:
                    await load.run_for(0.5)
            fill = (await read_metrics(router.admin_url)).total("pod_ledger_fill_ratio") / pod_count
            what = (
                f"At its peak after {load.count:,} new prompts of {size // 1000} KB, ledgers {fill:.0%} full"
            )
            rows.append(row(what, memory_mib(pid, "VmHWM"), "MiB", 250))
    return rows


async def health():
    async with (
        instant_pods(8) as pods,
        pinned_router(pods) as router,
        Load(router.url + CHAT, lambda: body(messages=turns(1_000_000))),
    ):
        # From a thread, so that the wait for this busy loop is not counted.
        slowest = await asyncio.to_thread(asyncio.run, slowest_health(router.admin_url, 5))
    return [
        row("Slowest health check while 1 MB prompts arrive on 24 connections", slowest * 1000, "ms", 100)
    ]


def hostile_bodies():
    def chat(messages):
        return b'{"model":"m","messages":%b}' % messages

    yield "1 GiB, without a declared length", 1024 * MIB
    yield "60 MiB of text", chat(b'[{"role":"user","content":"%b"}]' % (b"abc " * 15 * MIB))
    yield (
        "60 MiB of text and one emoji",
        chat(b'[{"role":"user","content":"%b\\ud83d\\ude00"}]' % (b"abc " * 15 * MIB)),
    )
    yield "60 MiB of `[`", chat(b"[" * 60 * MIB)
    yield "Nested 500,000 deep", chat(b'[{"content":' + b"[" * 500_000)
    yield "20 million empty messages", chat(b"[" + b"{}," * 20_000_000 + b"{}]")
    yield "900,000 empty messages", chat(b"[" + b"{}," * 900_000 + b"{}]")
    yield "99,000 empty messages", chat(b"[" + b"{}," * 99_000 + b"{}]")
    yield "900,000 empty parts", chat(b'[{"content":[' + b"{}," * 900_000 + b"{}]}]")
    yield "A number of 60 million digits", chat(b'[{"content":[' + b"9" * 60_000_000 + b"]}]")


async def hostile(cap_mib=2048):
    async def send(data):
        if isinstance(data, int):
            return await status_of(http, url, pieces(bytes(MIB) for _ in range(data // MIB)))
        parts = (data[at : at + MIB] for at in range(0, len(data), MIB))
        return await status_of(http, url, pieces(parts), {"Content-Length": str(len(data))})

    async def pieces(parts):
        for part in parts:
            yield part

    rows = []
    async with instant_pods(2) as pods, pinned_router(pods) as router, session() as http:
        pid, url = router.process.pid, router.url + CHAT
        cap = int(memory_mib(pid, "VmSize") + cap_mib) * MIB
        resource.prlimit(pid, resource.RLIMIT_AS, (cap, cap))

        async def measure(name, *bodies):
            with open(f"/proc/{pid}/clear_refs", "w") as control:
                control.write("5")  # resets the peak
            cpu, began = cpu_seconds(pid), monotonic()
            statuses = Counter(await asyncio.gather(*map(send, bodies)))
            answer = ", ".join(
                f"{s} ({n})" if len(bodies) > 1 else str(s) for s, n in sorted(statuses.items())
            )
            times = (f"{seconds * 1000:,.0f}" for seconds in (monotonic() - began, cpu_seconds(pid) - cpu))
            rows.append([name, answer, *times, f"{memory_mib(pid, 'VmHWM'):,.0f}"])

        for name, data in hostile_bodies():
            await measure(name, data)
        image = body(messages=[{"role": "user", "content": [{"image_url": "A" * 60_000_000}]}])
        await measure("64 images of 60 MB at once", *[image] * 64)
        await measure("An ordinary request afterwards", body(messages=turns(2000)))
    columns = ["Body", "Status", "Answered in (ms)", "Router's CPU (ms)", "Peak memory (MiB)"]
    note = (
        f"The router's address space was capped at {cap_mib:,} MiB above its start. The pods accept anything."
    )
    table("Hostile bodies", columns, rows, note)
    return []


async def worst_case():
    """Everything that clients can make the router hold, all at once, under the chart's memory limit."""
    config, rows = Config(), []
    huge_head = http_request(CHAT, b"", *(f"X-{number}: {'a' * 32_000}" for number in range(120)))
    upload = http_request(CHAT, bytes(config.max_body_bytes))
    unread = http_request(CHAT, body(pad_reply=MIB - 4096))
    stream = http_request(CHAT, body(pace=[1000, 20], stream=True, messages=turns(2000)))
    emoji = b'{"model":"m","messages":[{"content":"%b\\ud83d\\ude00"}]}' % (b"abc " * 15 * MIB)

    async def crowd(count, sent):
        for _ in range(count):
            _, writer = await asyncio.open_connection("127.0.0.1", URL(router.url).port)
            writer.transport.pause_reading()
            writers.append(writer)
            with suppress(OSError):
                for start in range(0, len(sent), MIB):
                    writer.write(sent[start : start + MIB])
                    await writer.drain()

    async def note(what):
        small = await status_of(http, router.url + CHAT, body(messages=turns(2000)))
        held = (await read_metrics(router.admin_url)).total("buffered_bytes") / MIB
        sizes = (held, memory_mib(pid), memory_mib(pid, "VmHWM"))
        rows.append([what, *(f"{size:,.0f}" for size in sizes), small])

    writers = []
    async with instant_pods(2) as pods, pinned_router(pods) as router, session() as http:
        pid = router.process.pid
        cap = int(memory_mib(pid, "VmSize") - memory_mib(pid) + CHART_MIB) * MIB
        resource.prlimit(pid, resource.RLIMIT_AS, (cap, cap))
        streams = min(config.max_connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2) - 1000
        for what, count, sent in [
            (f"{streams:,} open streams", streams, stream),
            ("And 200 unfinished heads of 120 x 32 KB", 200, huge_head[:-3]),
            ("And 700 unread replies of 1 MB", 700, unread),
            ("And 16 stalled uploads of 64 MiB", 16, upload[:-1]),
            ("And 60 MiB of text with one emoji, parsed", 1, http_request(CHAT, emoji)),
        ]:
            await crowd(count, sent)
            await asyncio.sleep(2)
            await note(what)
        for writer in writers:
            writer.transport.abort()
        await asyncio.sleep(5)
        await note("After they have all hung up")
        assert not [line for line in router.log if '"level":"error"' in line]
    columns = ["Load", "Counted (MiB)", "Memory (MiB)", "Peak (MiB)", "A small request gets"]
    table("The worst case", columns, rows, f"The router's memory was capped at {CHART_MIB:,} MiB.")
    return []


if __name__ == "__main__":
    sections = run_sections(
        __doc__, hostile, worst_case, decision, full_line, idle, streams, tls, memory, health
    )
    if figures := [line for lines in sections for line in lines]:
        table("Scale", ["What", "Measured", "Target"], figures)
