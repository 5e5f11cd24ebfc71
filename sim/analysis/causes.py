"""Why one prompt missed text that an earlier, otherwise equal prompt had."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from sim.analysis.fields import FRAME_BYTES, TURN, Field, Sent
from sim.analysis.gaps import Gap, agreement, gaps_between
from sim.analysis.texts import Recurrences
from sim.analysis.values import value_at

HISTORY: Final = "rewritten_history"
REORDERED_TOOLS: Final = "reordered_tools"
CHANGED_TOOLS: Final = "changed_tools"
CHANGING: Final = "changing_text"
RETRIEVED: Final = "retrieved_text"

_LONGEST_VALUE: Final = 256
_EXCERPT_BYTES: Final = 48
_ENDING_BYTES: Final = 256


@dataclass(slots=True)
class Cause:
    kind: str
    field: Field
    examples: tuple[str, str]
    lost: int = 0
    """Bytes after it that the earlier prompt had too, and that no cache could serve."""
    repeated: int = 0
    """The same bytes, as the index of recurring text counts them."""
    hidden: bool = False
    """Whether an earlier cause would still break the prefix if this one were moved."""
    ending: bytes = b""
    """The end of the equal text, if the prompts are alike by what may be chance."""
    opening: bytes = b""


class Causes:
    def __init__(self) -> None:
        self._values_seen: set[int] = set()

    def of(self, sent: Sent, matched: int, earlier: Iterable[Sent], windows: Recurrences) -> Iterator[Cause]:
        """The first `matched` bytes hit the cache. The most alike of the `earlier` prompts is compared."""
        ours = sent.text
        other, theirs, reordered_at, gaps = max(
            (_compared(sent, other) for other in earlier), key=lambda pair: _equal_bytes(pair[3])
        )
        if not gaps or gaps[-1].equal_until <= matched:
            return
        last = gaps[-1]
        continues = sent.has_reply and _continues(ours, theirs, gaps)
        if (
            continues
            and len(gaps) > 1
            and last.equal_until == len(ours)
            and TURN in ours[last.start : last.end]
        ):
            gaps.pop()  # The new turns, before a closing message that every request has.
        cause = None
        for gap in gaps:
            start, kind, field = _kind_of(sent, gap, continues, reordered_at)
            value = hash((field.path, ours[start : gap.end]))
            by_chance = kind == CHANGING and gap.edited > _LONGEST_VALUE and not continues
            if by_chance and cause:
                break
            # Once the first cause is gone, a value that has been seen before costs nothing.
            if not cause or (kind != cause.kind and value not in self._values_seen):
                if cause:
                    yield cause
                examples = _excerpt(ours, start), _excerpt(other.text, gap.their_start - gap.start + start)
                cause = Cause(kind, field, examples, hidden=cause is not None and cause.lost > 0)
            self._values_seen.add(value)
            if by_chance:
                # Only the last equal text can be fixed instructions; any before it may be a shared document.
                size = gap.end - gap.start
                cause.kind = RETRIEVED if 2 * windows.repeated_bytes(gap.start, gap.end) >= size else CHANGING
                cause.ending = ours[max(last.end, last.equal_until - _ENDING_BYTES) : last.equal_until]
                gap = last
            begin = max(gap.end, matched)
            cause.lost += max(0, gap.equal_until - begin)
            cause.repeated += windows.repeated_bytes(begin, gap.equal_until)
            if by_chance:
                break
        if cause:
            yield cause


def _compared(sent: Sent, other: Sent) -> tuple[Sent, bytes, int, list[Gap]]:
    """Where only the tools' order differs, theirs are put in our order, with a mark where it began to."""
    theirs, reordered_at = other.text, -1
    if sent.tools and other.tools and sent.tools != other.tools and sent.tool_set == other.tool_set:
        at = agreement(sent.tools, 0, other.tools, 0)
        theirs = theirs.replace(other.tools, sent.tools[:at] + b"\xff" + sent.tools[at + 1 :], 1)
        reordered_at = sent.text.find(sent.tools) + at
    return other, theirs, reordered_at, gaps_between(sent.text, theirs)


def _continues(ours: bytes, theirs: bytes, gaps: list[Gap]) -> bool:
    """Whether ours is a later turn of their conversation: it has their last turn, or the two before that."""
    turns = [len(theirs)]
    for _ in range(3):
        turns.append(theirs.rfind(TURN, 0, max(0, turns[-1])))
    end, last, _, third_last = turns
    return any(
        (
            gap.their_end <= last + FRAME_BYTES
            and gap.their_end + gap.equal == end
            and gap.equal_until < len(ours)
        )
        or gap.their_end <= third_last < last < gap.their_end + gap.equal
        for gap in gaps
    )


def _equal_bytes(gaps: list[Gap]) -> int:
    return gaps[0].start + sum(gap.equal for gap in gaps) if gaps else 0


def _kind_of(sent: Sent, gap: Gap, continues: bool, reordered_at: int) -> tuple[int, str, Field]:
    """The byte at which the changing thing starts, its kind and its field."""
    if gap.start == reordered_at:
        return gap.start, REORDERED_TOOLS, Field("tools", gap.start - sent.text.find(sent.tools), "tools")
    field = sent.field_at(gap.start)
    in_history = continues and field.role not in ("system", "tools")
    if gap.edited <= _LONGEST_VALUE and (value := value_at(sent.text, gap.start)):
        kind, start = value
        moved = len(sent.text[start : gap.start].decode(errors="ignore"))
        if field.role != "tools" or (kind != "user_name" and not field.path.endswith(".name")):
            return start, kind, field._replace(offset=max(0, field.offset - moved))
    if field.role == "tools":
        return gap.start, CHANGED_TOOLS, Field("tools", gap.start - sent.text.find(sent.tools), "tools")
    return gap.start, HISTORY if in_history else CHANGING, field


def _excerpt(text: bytes, start: int) -> str:
    excerpt = text[max(0, start) : max(0, start) + _EXCERPT_BYTES].decode(errors="ignore")
    return "".join(char if char.isprintable() else " " for char in excerpt)
