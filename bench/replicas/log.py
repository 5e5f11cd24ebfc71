"""How large the log in Redis gets, and how long a new replica takes to replay it."""

from time import monotonic

from bench.replays.markdown import table
from bench.replicas.feeder import feeder
from bench.replicas.fleet import replicas
from router.config import MIB
from sim.pod.launch import launch_pods
from tests.valkey import Valkey

PODS = 64
THOUSANDS = 48


async def log() -> None:
    largest, starts = 0, []
    async with (
        Valkey() as valkey,
        launch_pods(PODS) as pods,
        feeder(pods, valkey.url, 40_000, 8000, 200_000) as source,
    ):
        [key] = await valkey.call("KEYS", "*")
        for _ in range(THOUSANDS):
            await source.feed(1000)
            largest = max(largest, await valkey.call("MEMORY", "USAGE", key, "SAMPLES", 0))
        for options in ((), (f"--redis={valkey.url}",)):
            began = monotonic()
            async with replicas(1, pods, *options):
                starts.append(monotonic() - began)
    columns = ["Requests", "Largest log (MiB)", "Start without Redis (s)", "Start and catch up (s)"]
    row = [THOUSANDS * 1000, f"{largest / MIB:.1f}", *(f"{seconds:.1f}" for seconds in starts)]
    table("The log", columns, [row], f"{PODS} simulated pods; prompts grow from 48 to 200 KB.")
