"""Lines up two prompts that differ in a few places, in time that grows only with their length."""

from dataclasses import dataclass
from typing import Final

LEAST_EQUAL_BYTES: Final = 128
"""Differences closer together than this are one gap."""
_PROBE_BYTES: Final = 32
_MOST_EDITS: Final = 48
_MOST_SEARCHES: Final = 160


@dataclass(slots=True)
class Gap:
    """Our bytes from `start` to `end` stand where theirs differ. From there to `equal_until` both agree."""

    start: int
    end: int
    their_start: int
    their_end: int
    equal_until: int
    edited: int
    """How many bytes within the gap differ, on whichever side has more."""

    @property
    def equal(self) -> int:
        return self.equal_until - self.end


def gaps_between(ours: bytes, theirs: bytes) -> list[Gap]:
    """Each gap that the two texts recover from."""
    gaps: list[Gap] = []
    here = there = agreement(ours, 0, theirs, 0)
    searches = _MOST_SEARCHES
    for _ in range(_MOST_EDITS):
        skip, found = 0, -1
        while found < 0 and searches and here + skip + _PROBE_BYTES <= len(ours):
            end = here + skip
            found = _find(ours, end, theirs, there, skip)
            skip += max(8, skip // 3)
            searches -= 1
        if found < 0:
            break
        reach = min(end - here, found - there)
        back = agreement(ours[end - reach : end][::-1], 0, theirs[found - reach : found][::-1], 0)
        equal = agreement(ours, end, theirs, found)
        gap = Gap(here, end - back, there, found - back, end + equal, max(end - here, found - there) - back)
        if gaps and gaps[-1].equal < LEAST_EQUAL_BYTES:
            last = gaps.pop()
            gap.start, gap.their_start, gap.edited = last.start, last.their_start, gap.edited + last.edited
        gaps.append(gap)
        here, there = end + equal, found + equal
    return gaps[:-1] if gaps and gaps[-1].equal < LEAST_EQUAL_BYTES else gaps


def _find(ours: bytes, at: int, theirs: bytes, start: int, skip: int) -> int:
    """Where their text has ours. A stock phrase can turn up anywhere, so a far match must be a long one."""
    short, long = ours[at : at + _PROBE_BYTES], ours[at : at + LEAST_EQUAL_BYTES]
    if theirs.startswith(long, start + skip):
        return start + skip
    near = theirs.find(short, start, start + min(skip, LEAST_EQUAL_BYTES) + LEAST_EQUAL_BYTES)
    if near >= 0 and skip <= LEAST_EQUAL_BYTES and theirs.startswith(long, near):
        return near
    far = theirs.find(long, start)
    return near if far < 0 and skip <= LEAST_EQUAL_BYTES else far


def agreement(ours: bytes, here: int, theirs: bytes, there: int) -> int:
    """How many bytes are equal from these places on."""
    most, equal, step = min(len(ours) - here, len(theirs) - there), 0, 256
    while equal < most:
        step = min(step, most - equal)
        one, other = ours[here + equal : here + equal + step], theirs[there + equal : there + equal + step]
        if one == other:
            equal, step = equal + step, 2 * step
        elif step > 256:
            step //= 4
        else:
            return equal + step - ((int.from_bytes(one) ^ int.from_bytes(other)).bit_length() + 7) // 8
    return equal
