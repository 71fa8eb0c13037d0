"""A KV cache that is flat, paged or a ring. Its memory is reused between requests, not cleared."""

from collections.abc import Callable

import numpy as np

from scripts.porters.ops import Array, Ids

SLOTS = 128
PAGE = 8
# Where a request's first token lies in the ring, so that it wraps after 20 tokens.
RING_START = SLOTS - 20


class Cache:
    def __init__(self, kind: str, depth: int, width: int, bug: Callable[[str], bool]) -> None:
        self.kind, self.bug = kind, bug
        self.keys = np.zeros((depth, SLOTS, width), np.float32)
        self.values = np.zeros_like(self.keys)
        self.allocator = np.random.default_rng(0)
        self.pages = np.arange(SLOTS // PAGE)

    def begin_request(self) -> None:
        self.pages = self.allocator.permutation(SLOTS // PAGE)

    def slots(self, positions: Ids, pages: Ids) -> Ids:
        if self.kind == "paged":
            return pages[positions // PAGE] * PAGE + positions % PAGE
        if self.kind == "ring":
            return (RING_START + positions % (24 if self.bug("ring_small") else SLOTS)) % SLOTS
        return positions

    def table(self) -> Ids:
        pages = self.pages.copy()
        if self.bug("page_shared"):
            pages[3] = pages[1]
        return pages

    def plane(self, layer: int) -> int:
        return layer - self.bug("layer_shared")

    def write(self, layer: int, positions: Ids, k: Array, v: Array, decoding: bool) -> None:
        slots = self.slots(positions, self.table())
        self.keys[self.plane(layer), slots] = k
        if self.bug("v_slot_late") and decoding:
            slots = self.slots(positions + 1, self.table())
        if not (self.bug("v_not_written") and decoding):
            self.values[self.plane(layer), slots] = v

    def read(self, layer: int, count: int) -> tuple[Array, Array]:
        positions, pages = np.arange(count), self.table()
        if self.bug("page_foreign"):
            pages[1] = pages[-1]
        slots = self.slots(positions, pages)
        if self.bug("page_table_ignored"):
            slots = positions
        if self.bug("ring_no_wrap"):
            slots = np.minimum(RING_START + positions, SLOTS - 1)
        value_slots = slots
        if self.bug("v_pages_swapped") and count > 2 * PAGE:
            pages[[0, 1]] = pages[[1, 0]]
            value_slots = self.slots(positions, pages)
        k, v = self.keys[self.plane(layer), slots], self.values[self.plane(layer), value_slots]
        return (v, k) if self.bug("cache_kv_swapped") else (k, v)
