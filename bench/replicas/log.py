"""How large the log in Redis gets, and how long a new replica takes to replay it."""

import asyncio
from random import Random
from time import monotonic

from bench.replays.markdown import table
from bench.replicas.fleet import replicas
from router.config import MIB, Config
from router.service import Service
from scorer.chain import cut
from scorer.events import Outcome, Ticket, Usage
from sim.pod.launch import launch_pods
from tests.valkey import Valkey

PODS = 64
REQUESTS = 48_000
CONVERSATIONS = 8 * PODS
FIRST_BYTES, TURN_BYTES, LAST_BYTES = 40_000, 8_000, 200_000


async def log() -> None:
    """Requests go straight to one replica's scheduler, since only their events matter."""
    random = Random(0)
    filler, texts = random.randbytes(LAST_BYTES), {}
    async with Valkey() as valkey, launch_pods(PODS) as pods:
        config = Config(endpoints=tuple(pods), port=0, admin_port=0, probe_interval=600, redis=valkey.url)
        async with Service(config).running() as service:
            dispatcher, engines = service.core.dispatcher, service.core.scheduler.engines
            largest = 0
            for number in range(REQUESTS):
                talk = random.randrange(CONVERSATIONS)
                text = texts.pop(talk, None) or filler[:FIRST_BYTES] + random.randbytes(8)
                reply = (len(text) - 100, len(text))
                text += filler[:TURN_BYTES]
                ticket = Ticket(cut(text, "m", reply=reply), "m")
                dispatcher.adopt(ticket, engines[talk % PODS])
                dispatcher.first_token(ticket)
                dispatcher.finish(ticket, Outcome.DONE, Usage(len(text) // 4, None, 25))
                if len(text) < LAST_BYTES:
                    texts[talk] = text + filler[:100]
                await asyncio.sleep(0)
                if number % 1000 == 0:
                    [key] = await valkey.call("KEYS", "*")
                    largest = max(largest, await valkey.call("MEMORY", "USAGE", key, "SAMPLES", 0))
            starts = []
            for options in ((), (f"--redis={valkey.url}",)):
                began = monotonic()
                async with replicas(1, pods, *options):
                    starts.append(monotonic() - began)
    columns = ["Requests", "Largest log (MiB)", "Start without Redis (s)", "Start and catch up (s)"]
    row = [REQUESTS, f"{largest / MIB:.1f}", *(f"{seconds:.1f}" for seconds in starts)]
    table("The log", columns, [row], f"{PODS} simulated pods; prompts grow from 48 to 200 KB.")
