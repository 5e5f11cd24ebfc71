"""What one router believes an engine holds, in a form that another can merge into its own belief.

A snapshot is the cache retold as finished requests, so merging it goes through the ledger's usual
operations. Running requests are not in it. Ages stand in for times, since routers share no clock.
"""

from array import array
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from scorer.cache.nodes import Node
from scorer.engine import Engine
from scorer.prompt.chain import WITH_MEDIA, Chain
from scorer.scheduler import Scheduler
from scorer.units import Bytes

_NO_PARENT: Final = -1
_END_OF_PREFIX: Final = bytes(8)
"""Stands for the last hash of a prompt, where what is held is only the start of other prompts."""


class Held(Struct, frozen=True, array_like=True, gc=False):
    node: int
    size: Bytes
    tokens: float
    measured: bool
    kept: float  # The tokens that are cached: fewer than the prompt's after an eviction, more with its reply.
    age: float


class Snapshot(Struct, frozen=True, array_like=True):
    nodes: list[tuple[int, bytes]]  # Each is the index of its parent, which comes before it, and its hashes.
    held: list[Held]
    capacity: float
    prefill_slowness: float
    decode_slowness: float
    like_the_pool: bool  # Whether that slowness is the whole pool's.


def take(engine: Engine, now: float) -> Snapshot:
    nodes: list[tuple[int, bytes]] = []
    numbers: dict[Node, int] = {}
    held = []
    below = None
    for copy in engine.ledger.cached():
        node = copy.node
        if node is None:
            continue
        # A release queues a prompt's ancestors right behind it, so they need no entry of their own.
        implied, below = below is not None and below.parent is node, node
        if implied:
            continue
        number = _NO_PARENT
        for step in reversed(node.path()):
            if step not in numbers:
                numbers[step] = len(nodes)
                nodes.append((number, step.hashes.tobytes()))
            number = numbers[step]
        if node.children is not None:
            nodes.append((number, _END_OF_PREFIX))
            number = len(nodes) - 1
        kept = min(node.end, copy.reach) - copy.evicted
        if node.reply and node.reply.newer is copy and not copy.evicted:
            kept = max(kept, node.reply.reach - node.reply.evicted)
        held.append(Held(number, node.end_byte, node.end, node.measured, kept, now - copy.released_at))
    speed = engine.load.timing.speed
    return Snapshot(
        nodes, held, engine.ledger.capacity, speed.prefill, speed.decode, speed is not engine.load.timing.own
    )


def merge(scheduler: Scheduler, engine: Engine, snapshot: Snapshot, now: float) -> None:
    """Rebuild the ledger from both beliefs, oldest entry first."""
    entries = sorted([*_entries(take(engine, now)), *_entries(snapshot)], key=lambda entry: -entry[1].age)
    youngest = dict(entries)
    tree, ledger = scheduler.tree, engine.ledger
    ledger.forget()
    for hashes, held in entries:
        if youngest[hashes] is not held:
            continue
        leaf = tree.enter(Chain(array("Q", hashes), held.size, WITH_MEDIA), held.tokens / max(1, held.size))
        if held.measured:
            leaf.measure(held.tokens)
        path = leaf.path()
        leaf.mark_computed()
        ledger.pin(path, 0.0)
        ledger.release(path, 0.0, held.kept + leaf.end - held.tokens, now - held.age)
        tree.leave(leaf)


def calibrate(engine: Engine, snapshot: Snapshot) -> None:
    """Start from the size and speed that the snapshot's author had learned."""
    engine.load.timing.assume(snapshot.prefill_slowness, snapshot.decode_slowness, snapshot.like_the_pool)
    if snapshot.capacity != engine.ledger.capacity:
        engine.audit.start_from(snapshot.capacity)
        engine.audit.resize()


def _entries(snapshot: Snapshot) -> Iterator[tuple[bytes, Held]]:
    for held in snapshot.held:
        parts, number = [], held.node
        while number != _NO_PARENT:
            parent, hashes = snapshot.nodes[number]
            if parent >= number:
                raise ValueError("a node comes before its parent")
            parts.append(hashes)
            number = parent
        yield b"".join(reversed(parts)), held
