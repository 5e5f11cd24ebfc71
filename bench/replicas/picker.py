"""The router's CPU as an endpoint picker behind a real Envoy, beside its CPU as a proxy."""

from bench.replays.markdown import table
from bench.replicas.fleet import Chats, client, cpu_per_call, replicas
from sim.pod.launch import launch_pods
from tests.envoy import envoy
from tests.valkey import free_port

TOKENS = 200


async def front_costs(picker: bool) -> tuple[float, float]:
    """CPU seconds for a request with a one-token reply, and for each streamed token."""
    costs = []
    for tokens, time_scale in ((1, "0"), (TOKENS, "1")):
        port = free_port()
        async with (
            launch_pods(8, "--time-scale", time_scale) as pods,
            replicas(1, pods, f"--ext-proc-port={port}") as fleet,
            envoy(port) as gateway,
            client() as http,
        ):
            chats, url = Chats(http), gateway if picker else fleet[0].url
            cost, _ = await cpu_per_call(fleet, lambda n: chats.turn(n, url, tokens), clients=48, seconds=3)  # noqa: B023
            costs.append(cost)
    return costs[0], (costs[1] - costs[0]) / TOKENS


async def picker() -> None:
    rows = []
    for front in ("Proxy", "Picker, with TLS"):
        request, token = await front_costs(front != "Proxy")
        rate = 1 / (request + 300 * token)
        rows.append([front, f"{request * 1e6:.0f}", f"{token * 1e6:.0f}", f"{rate:.0f}"])
    columns = ["Front", "CPU per request (µs)", "CPU per streamed token (µs)", "300-token streams/s per core"]
    table("Picker and proxy", columns, rows, "Envoy's own CPU is not counted.")
