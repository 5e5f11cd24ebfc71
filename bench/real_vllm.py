"""The router in front of real vLLM servers, driven by the official OpenAI and Anthropic SDKs.

    python -m bench.real_vllm URL URL... [--rounds 3]
    python -m bench.real_vllm URL URL... --priorities [--seconds 60]

The servers should be otherwise idle. Conversations are sized from their caches: those under way at any
time fit in the pool if each stays on one server, and all of them together overflow it.
With --priorities, the load is instead urgent requests beside a batch job, for servers with --max-num-seqs 4.
"""

import argparse
import asyncio
import os
import sys
from dataclasses import dataclass
from pydoc_data.topics import topics
from random import Random
from time import monotonic

import aiohttp
import anthropic
import numpy as np
import openai

from bench.priorities import compare
from bench.replays.markdown import table
from router.cli.launch import launch_router, read_metrics
from router.engines.vllm.metrics import read_page

PROSE = " ".join(word for topic in topics.values() for word in topic.split() if word.strip(".,").isalpha())
BYTES_PER_TOKEN = 5
TURNS = 5
REPLY_TOKENS = 8
CACHE_SHARE = 0.8
"""How much of the pool's cache the open conversations would fill at their last turn."""
KEY = os.environ.get("VLLM_API_KEY", "none")


@dataclass
class Turn:
    began: float
    first_token: float = 0.0
    reply: str = ""
    predicted: int = 0
    cached: int | None = None

    def opened(self, stream):
        self.predicted = int(stream.response.headers["X-Prefix-Router-Predicted-Tokens"])

    def add(self, text):
        self.first_token = self.first_token or monotonic() - self.began
        self.reply += text or ""


class Clients:
    def __init__(self, url, model):
        self.model = model
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, auth_token=KEY, max_retries=0)

    async def chat(self, messages, turn, **options):
        stream = await self.openai.chat.completions.create(
            model=self.model, messages=messages, max_tokens=REPLY_TOKENS, stream=True, **options
        )
        turn.opened(stream)
        async for chunk in stream:
            turn.add(chunk.choices[0].delta.content if chunk.choices else "")
            if chunk.usage and chunk.usage.prompt_tokens_details:
                turn.cached = chunk.usage.prompt_tokens_details.cached_tokens

    async def chat_with_usage(self, messages, turn):
        await self.chat(messages, turn, stream_options={"include_usage": True})

    async def responses(self, messages, turn):
        stream = await self.openai.responses.create(
            model=self.model, input=messages, max_output_tokens=REPLY_TOKENS, stream=True
        )
        turn.opened(stream)
        async for event in stream:
            if event.type == "response.output_text.delta":
                turn.add(event.delta)
            elif event.type in ("response.completed", "response.incomplete"):
                turn.add("")
                turn.cached = event.response.usage.input_tokens_details.cached_tokens

    async def messages(self, messages, turn):
        system, *rest = messages
        stream = await self.anthropic.messages.create(
            model=self.model, system=system["content"], messages=rest, max_tokens=REPLY_TOKENS, stream=True
        )
        turn.opened(stream)
        async for event in stream:
            turn.add(getattr(event.delta, "text", "") if event.type == "content_block_delta" else "")
            if event.type == "message_delta":
                turn.cached = event.usage.cache_read_input_tokens


async def scrape(urls):
    engines = []
    for url in urls:
        async with aiohttp.request("GET", f"{url}/metrics") as response:
            engines += read_page(await response.read(), 0).engines.values()
    return engines


async def converse(call, system, number, tokens):
    """Half of a conversation's text comes in its first turn."""
    random = Random(number)
    messages, turns = [{"role": "system", "content": system}], []
    for size in [tokens // 2] + [tokens // 2 // (TURNS - 1)] * (TURNS - 1):
        await asyncio.sleep(random.uniform(0, 3))
        text = PROSE * (size * BYTES_PER_TOKEN // len(PROSE) + 2)
        start = random.randrange(len(PROSE))
        question = f"Note {number}: {text[start : start + size * BYTES_PER_TOKEN]}\nSummarise this."
        messages.append({"role": "user", "content": question})
        turns.append(Turn(monotonic()))
        await call(messages, turns[-1])
        messages.append({"role": "assistant", "content": turns[-1].reply or "."})
    return turns


async def run(urls, policy, usage, rounds, model, slots, tokens):
    # A new opening keeps each run from finding the last one's blocks.
    system = f"Run {os.urandom(4).hex()}. You summarise notes. {PROSE[: tokens // 10 * BYTES_PER_TOKEN]}"
    before = await scrape(urls)
    async with launch_router(urls, "--policy", policy, "--debug-headers", "--probe-api-key", KEY) as router:
        clients = Clients(router.url, model)
        calls = [clients.chat_with_usage, clients.messages, clients.responses] if usage else [clients.chat]
        numbers, turns, began = iter(range(slots * rounds)), [], monotonic()

        async def slot():
            for number in numbers:
                turns.extend(await converse(calls[number % len(calls)], system, number, tokens * 9 // 10))

        async with clients.openai, clients.anthropic:
            await asyncio.gather(*(slot() for _ in range(slots)))
        seconds = monotonic() - began
        await asyncio.sleep(2.5)  # for the router's last scrape
        metrics = await read_metrics(router.admin_url)
    pairs = list(zip(before, await scrape(urls), strict=True))
    prompt, cached = (sum(getattr(b, n) - getattr(a, n) for a, b in pairs) for n in ("queries", "hits"))
    times = [turn.first_token for turn in turns]
    name = f"`{policy}`, " + ("three APIs with usage" if usage else "chat streams without usage")
    speed = [name, len(turns), f"{prompt:,.0f}", f"{cached / prompt:.1%}"]
    speed += [f"{value:.2f}" for value in (np.mean(times), *np.quantile(times, [0.5, 0.95]))] + [
        f"{seconds:.0f}"
    ]
    if all(turn.cached is not None for turn in turns):
        errors = np.array([turn.predicted - turn.cached for turn in turns]) / prompt
        wrong, source = (errors.clip(0).sum(), (-errors).clip(0).sum()), "each reply"
    else:
        checked = metrics.total("pod_checked_prompt_tokens_total")
        wrong = [metrics.total(f"pod_false_{kind}_tokens_total") / (checked or 1) for kind in ("hit", "miss")]
        source = f"the router's audit of counters, {checked / prompt:.0%} of tokens"
    predicted = sum(turn.predicted for turn in turns)
    return speed, [name, f"{predicted:,}", f"{cached:,.0f}", *(f"{share:.1%}" for share in wrong), source]


async def main(urls, rounds):
    async with openai.AsyncOpenAI(base_url=f"{urls[0]}/v1", api_key=KEY) as client:
        model = (await client.models.list()).data[0]
    caches = [engine.cache_tokens for engine in await scrape(urls)]
    tokens = int(min(min(caches) * CACHE_SHARE / 3, model.max_model_len * 0.7))
    slots = round(sum(caches) * CACHE_SHARE / tokens)
    results = []
    for policy, usage in [("default", True), ("round-robin", True), ("default", False)]:
        print(f"running {policy}...", file=sys.stderr)
        results.append(await run(urls, policy, usage, rounds, model.id, slots, tokens))
    table(
        "Cache hits and time to first token",
        ["Run", "Requests", "Prompt tokens", "Cached", "Mean (s)", "p50 (s)", "p95 (s)", "Run time (s)"],
        [speed for speed, _ in results],
        f"{len(caches)} engines with {sum(caches):,} tokens of cache in all. {slots * rounds} conversations "
        f"of {TURNS} turns and about {tokens:,} tokens, {slots} at a time. Tokens are by vLLM's counters.",
    )
    table(
        "Predicted against reported cached tokens",
        ["Run", "Predicted", "Reported", "False hits", "False misses", "Errors measured from"],
        [accuracy for _, accuracy in results],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs="+", metavar="URL", help="vLLM servers; VLLM_API_KEY gives their key")
    parser.add_argument("--rounds", type=int, default=3, help="conversations that each slot holds in turn")
    parser.add_argument("--priorities", action="store_true", help="urgent requests beside a batch job")
    parser.add_argument("--seconds", type=float, default=60, help="of each run with --priorities")
    given = parser.parse_args()
    urls = [url.rstrip("/").removesuffix("/v1") for url in given.urls]
    asyncio.run(compare(urls, KEY, given.seconds) if given.priorities else main(urls, given.rounds))
