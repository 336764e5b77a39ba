"""Who holds which block of the KV cache, and which finished blocks can be reused as a prefix."""

from collections import OrderedDict


class BlockPool:
    """A block is free, in use, or cached: held by nobody, yet kept until its room is needed.

    The pool starts at `size` and grows toward `ceiling` only when running requests need it to, never for the cache.
    """

    def __init__(self, size: int, ceiling: int) -> None:
        self.size, self.ceiling = size, ceiling
        self._free = list(reversed(range(size)))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def counts(self) -> dict[str, int]:
        return {"free": len(self._free), "cached": len(self._cached), "used": len(self._holders)}

    def find(self, digests: list[bytes]) -> list[int]:
        """The blocks that hold the longest known prefix."""
        blocks = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            blocks.append(self._by_digest[digest])
        return blocks

    def take(self, shared: list[int], fresh: int, spare: int = 0) -> list[int] | None:
        """Holds `shared` and `fresh` more blocks. None, with nothing changed, unless `spare` would still be left."""
        newly_held = fresh + sum(block in self._cached for block in shared)
        if len(self._holders) + newly_held + spare > self.ceiling:
            return None
        if (needed := len(self._holders) + newly_held) > self.size:
            grown = min(self.ceiling, max(needed, self.size * 3 // 2))
            self._free[:0] = reversed(range(self.size, grown))
            self.size = grown
        for block in shared:
            self._cached.pop(block, None)
        blocks = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its start, without which it is useless
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digest_of:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest], self._digest_of[block] = block, digest

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._by_digest[self._digest_of.pop(block)]
        return block
