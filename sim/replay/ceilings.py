"""The hit rates that no routing would be needed for: one pooled cache, and an unlimited one."""

import math
from collections.abc import Iterable

from sim.engine.pool import BlockPool
from sim.traces.trace import Request, Trace


def cached_in_one_cache(
    trace: Trace, requests: Iterable[Request], block_tokens: int, cache_tokens: float = math.inf
) -> list[int]:
    """The tokens that each prompt finds if all go, in order, through one cache with nothing pinned."""
    pool = BlockPool(int(min(cache_tokens, 2**62)) // block_tokens)
    found = []
    for request in requests:
        ids = trace.reusable_ids(request, block_tokens)
        found.append(pool.match(ids, (request.prompt_tokens - 1) // block_tokens)[1] * block_tokens)
        pool.store(ids, len(ids))
    return found
