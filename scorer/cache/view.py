"""All that the policy may ask about caches. Nodes and copies stay behind these two classes."""

from collections.abc import Container
from typing import Final, Protocol

from scorer.cache.ledger import Ledger
from scorer.cache.nodes import Node
from scorer.cache.tree import Tree
from scorer.events import Request
from scorer.prompt.ratios import TokenRatio
from scorer.units import Bytes, Tokens

# A body without a chain may be mostly media or a batch, so its size is only a hint.
_BYTES_PER_TOKEN, _MOST_UNREAD_TOKENS = 4, 8192
# A node on this many engines is a common prefix, and is in use all the time.
_COMMON_COPIES: Final = 4


class CacheView(Protocol):
    """One engine's cache. It is also the key to what `PromptView` says of that engine."""

    capacity: float
    pinned: float

    def evictions(self, tokens: float) -> list[tuple[float, float]]:
        """What caching `tokens` more would evict, first to last, as (tokens, when they were last used)."""


class PromptView:
    """One prompt's place in the tree, which it keeps until `close`. Without a chain it matches nothing."""

    __slots__ = ("_leaf", "_path", "_path_at", "_tree", "ratio", "request", "seen_tokens", "size", "tokens")

    def __init__(self, tree: Tree, request: Request, ratio: TokenRatio | None) -> None:
        self.request, self.ratio = request, ratio
        if request.chain and ratio:
            self._leaf = tree.enter(request.chain, ratio.per_byte)
            self.size, self.tokens = request.chain.size, Tokens(self._leaf.end)  # Tokens are an estimate.
        else:
            self._leaf, self.size = tree.root, Bytes(request.body_bytes)
            self.tokens = Tokens(min(self.size / _BYTES_PER_TOKEN, _MOST_UNREAD_TOKENS))
        self._tree, self._path, self._path_at = tree, self._leaf.path(), tree.requests
        self.seen_tokens = 0.0  # The most of it that any ledger held or remembered, when it was placed.

    # What the engines hold of it.

    def matches(self) -> tuple[dict[object, float], dict[object, float]]:
        """How many of its tokens each cache holds, and how many of those are pinned."""
        held: dict[object, float] = {}
        pinned: dict[object, float] = {}
        # A cached node implies cached ancestors, so a ledger's deepest live copy is its match.
        for node in self.path():
            end, error = node.end, node.error
            for ledger, copy in node.copies.items():
                if copy.pins and ledger not in pinned:
                    if copy.pinned_after < ledger.lost_before:
                        continue
                    pinned[ledger] = end
                if ledger in held:
                    continue
                if copy.evicted:
                    if copy.evicted < copy.size:
                        # A measurement may have shortened the node since the copy was sized.
                        held[ledger] = max(node.parent.end, min(end, copy.reach) - copy.evicted)
                elif copy.pins or copy.reach >= end:
                    # Where prompts part is known only roughly: the nearest block within the error counts.
                    half_block = ledger.block_tokens / 2
                    held[ledger] = end + (error if error < half_block else half_block)
                elif copy.reach > node.parent.end:
                    held[ledger] = copy.reach
        return held, pinned

    def homes(self) -> Container[object]:
        """The caches that hold or remember the most of it."""
        return self._leaf.copies or next((node.copies for node in self.path() if node.copies), ())

    # How it relates to other prompts.

    def begins_conversation(self) -> bool:
        """Whether it has nothing cached, or only what several others have."""
        leaf, fork = self._leaf, self._leaf.parent
        return not leaf.copies and (not fork.hashes or fork.branches > 2 or _running(fork) > 2)

    def own_hash(self, common_branches: int = -1) -> int | None:
        """The first hash after the last prefix with more branches than this. Later turns have it too."""
        own = next((node for node in self.path() if node.parent.branches > common_branches), None)
        return (own or self._path[-1]).hashes[0] if self._path else None

    def fork(self) -> tuple[float, int]:
        """Its last branch point: the tokens before that, and how many prompts have branched there."""
        fork = self._leaf.parent
        return (fork.end, fork.branches) if fork.hashes else (0.0, 0)

    def group(self) -> int:
        """A number that prompts share if most of their text is the same. Older texts have lower ones."""
        return next(
            (node.born for node in self.path() if 2 * node.parent.end < self.tokens), self._tree.requests
        )

    def branches_on(self) -> dict[object, int]:
        """How many of those prompts each cache was given."""
        return {ledger: copy.branches for ledger, copy in self._leaf.parent.copies.items()}

    def common_tokens(self, engines: int, branches_per_copy: int) -> float:
        """The length of its longest computed prefix that has more conversations and traffic than copies."""
        for node in self.path():
            copies = len(node.copies)
            earned = branches_per_copy * min(copies, engines - 1)
            if node.computed and node.uses > earned and (node.branches > earned or _running(node) > earned):
                share_of_traffic = node.uses / (self._tree.requests - node.born + 1)
                if share_of_traffic > min(copies / engines, 0.5):
                    return node.end + node.error
        return 0.0

    def reuses(self, now: float, most: float) -> list[tuple[float, float, bool]]:
        """Its parts seen before, up to a position, as (idle seconds, tokens, whether it is a next turn)."""
        parts: list[tuple[float, float, bool]] = []
        for node in self.path():
            if len(node.copies) >= _COMMON_COPIES:
                return [*parts, (0.0, min(node.end, most), False)]
            if node.copies:
                used_at, reach = max(
                    (now, node.end) if copy.pins else (copy.released_at, copy.reach)
                    for copy in node.copies.values()
                )
                # A turn extends the last one. Questions on a document branch from it, or repeat.
                extends = node.branches <= 2 and not (node is self._leaf and node.measured)
                turn = parts[0][2] if parts else extends
                parts.append((now - used_at, max(0.0, min(node.end, reach, most) - node.parent.end), turn))
        return parts

    @property
    def known_tokens(self) -> float:
        """Its length as the tree has it now, which a reply to the same prompt may have corrected."""
        return self._leaf.end

    # For the scheduler and the engines, not the policy.

    def path(self) -> list[Node]:
        """Its nodes, deepest first. Only another prompt's arrival can change them."""
        if self._path_at != self._tree.requests:
            self._path, self._path_at = self._leaf.path(), self._tree.requests
        return self._path

    def pin(self, ledger: Ledger, reserve: float) -> None:
        self.seen_tokens = _seen(self.path())
        if not self._leaf.copies:
            ledger.count_branch(self._leaf.parent)
        ledger.pin(self._path, reserve)

    def prefilled(self) -> None:
        self._leaf.mark_computed()

    def measure(self, tokens: int) -> None:
        if self.ratio:
            self._leaf.measure(tokens)
            self.ratio.learn(self.size, tokens)

    def close(self) -> None:
        if self._path:
            self._tree.leave(self._leaf)
            self._leaf, self._path = self._tree.root, []


def _running(node: Node) -> int:
    return sum([copy.pins for copy in node.copies.values()])


def _seen(path: list[Node]) -> float:
    for node in path:
        most = 0.0
        for copy in node.copies.values():
            if copy.pins or copy.reach >= node.end:
                return node.end
            most = max(most, copy.reach)
        if node.copies:
            return max(most, node.parent.end)
    return 0.0
