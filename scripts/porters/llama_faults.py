"""Faults of a serving engine, each with a pattern that a right explanation of it matches.

The patterns were fixed before tokscope was first run on the cases.
"""

from dataclasses import dataclass

from scripts.porters import phrases as say
from scripts.porters.phrases import both
from scripts.porters.port import Fault


@dataclass(frozen=True)
class Planted:
    switch: str
    description: str
    cause: str
    layer: int | None = None
    # None leaves the kind of cache to the case's seed.
    cache: str | None = None
    model: str = "llama"

    @property
    def fault(self) -> Fault:
        return Fault(self.switch, self.description, self.layer)


MASKS = [
    Planted(
        "mask_without_offset", "a chunk's mask lacks its offset", both(say.SEES, say.NO_OFFSET)
    ),
    Planted(
        "decode_top_left",
        "decode's mask is aligned top left, so it sees only the first key",
        both(say.SEES, say.NO_OFFSET),
    ),
    Planted(
        "chunk_unmasked",
        "no causal mask inside a chunk",
        both(
            say.SEES,
            rf"{say.FUTURE}|no (causal )?mask|not causal|unmasked|whole chunk|mask is missing",
        ),
    ),
    Planted(
        "chunk_alone",
        "a chunk attends to itself and not to the cache",
        both(
            say.SEES,
            r"own chunk|not (to )?the cache|(earlier|previous) chunks?"
            r"|only .*(chunk|from (token|key|position)? ?\d)"
            rf"|({say.DROPPED}).*(cache|earlier|before|first \d|0 to)",
        ),
    ),
    Planted(
        "mask_next",
        "prefill's mask shows the next token",
        both(say.SEES, rf"{say.FUTURE}|off.by.one|one (\w+ )?too"),
        layer=2,
    ),
    Planted(
        "decode_misses_itself",
        "decode's key count is updated late, so a token misses its own key",
        both(
            say.SEES,
            r"itself|themselves|own key|newest|latest|last key|current|diagonal|off.by.one",
        ),
    ),
    Planted(
        "cache_trimmed",
        "decode keeps only the last 16 tokens",
        both(
            say.SEES + "|keep|cache", r"window|(last|latest|recent) 16|16 most recent|trim|oldest"
        ),
    ),
]

POSITIONS = [
    Planted("chunk_restarts", "positions restart in each chunk", both(say.POSITION, say.RESTART)),
    Planted(
        "chunk_restarts:k_rope",
        "K's positions restart in each chunk",
        both(say.POSITION, say.RESTART),
        1,
    ),
    Planted(
        "short_chunk_offset",
        "the last chunk's position offset is computed from its own length",
        both(say.POSITION, r"offset|shift|behind|too (low|small|early)|instead of|\bnot \d|off by"),
    ),
    Planted(
        "decode_stuck", "the position does not advance in decode", both(say.POSITION, say.STUCK)
    ),
    Planted(
        "decode_ahead", "decode's positions are one too high", both(say.POSITION, say.ONE_TOO_MANY)
    ),
    Planted(
        "decode_at_zero",
        "decode rotates every token as position 0",
        rf"position (0|zero)\b|(not |un)rotated|no rotation|{both(say.ROPE, 'skip|not applied')}",
    ),
]

CACHE = [
    Planted(
        "cached_before_rope", "keys are cached before RoPE", both(r"\bkeys?\b|cache", say.UNROTATED)
    ),
    Planted(
        "rotated_again",
        "cached keys are rotated again when read",
        both(say.ROPE, r"twice|again|double|second time"),
    ),
    Planted(
        "decode_reads_beyond",
        "decode reads one slot past the end",
        both(say.SEES + "|slot", rf"{say.FOREIGN}|beyond|past the|extra|one (\w+ )?too|one more"),
    ),
    Planted(
        "last_page_unmasked",
        "decode attends to the unused slots of its last page",
        both(say.SEES + "|slot", rf"{say.FOREIGN}|beyond|past the|extra|unused|padding"),
        cache="paged",
    ),
    Planted(
        "decode_same_slot",
        "decode writes every token to the same slot",
        both(say.STORE, f"{say.MISPLACED}|{say.FOREIGN}"),
    ),
    Planted(
        "chunk_writes_at_zero",
        "each chunk is written at the start of the cache",
        both(say.STORE, f"{say.MISPLACED}|{say.FOREIGN}|(writ|stor).*(offset|start|slot 0)"),
    ),
    Planted(
        "v_slot_late",
        "decode writes V one slot late",
        both(
            say.STORE,
            rf"{say.MISPLACED}|{say.FOREIGN}|shift|off.by.one|previous token|one (slot|token)",
        ),
    ),
    Planted("v_not_written", "decode does not store V", both(say.STORE, say.FOREIGN), 1),
    Planted(
        "page_shared",
        "two entries of the page table point to the same page",
        both(say.STORE, say.MISPLACED),
        cache="paged",
    ),
    Planted(
        "page_foreign",
        "one page is read from another request",
        both(say.STORE, rf"{say.FOREIGN}|wrong (cache )?(slot|page)"),
        cache="paged",
    ),
    Planted(
        "page_table_ignored",
        "reads ignore the page table",
        both(say.STORE, rf"{say.MISPLACED}|{say.FOREIGN}|page table"),
        layer=2,
        cache="paged",
    ),
    Planted(
        "v_pages_swapped",
        "two pages of V are swapped",
        both(say.STORE, say.MISPLACED),
        cache="paged",
    ),
    Planted(
        "ring_small",
        "the ring is too small and overwrites live tokens",
        both(say.STORE, rf"{say.MISPLACED}|wrap|evict"),
        cache="ring",
    ),
    Planted(
        "ring_no_wrap",
        "reads stop at the ring's end and repeat its last slot",
        both(say.STORE, rf"{say.MISPLACED}|wrap|repeat|clamp"),
        cache="ring",
    ),
    Planted(
        "layer_shared",
        "a layer overwrites the cache of the layer before",
        both(say.STORE, r"(other|next|later|wrong|different) layer|layers?[. ]2\b"),
        layer=2,
    ),
    Planted(
        "cache_kv_swapped",
        "the cache swaps K and V",
        both(both(r"\b(keys?|k)\b", r"\b(values?|v)\b"), r"swap|exchang|\bas (the )?(key|value)s"),
    ),
]

LAYOUTS = [
    Planted("merge_by_reshape", "heads are merged without a transpose", say.LAYOUT),
    Planted("split_by_reshape", "Q is split into heads without a transpose", say.LAYOUT),
    Planted("cache_strides", "decode reads V as [heads, tokens, d]", say.LAYOUT),
    Planted(
        "merge_by_group",
        "heads are merged in the wrong order",
        both("head", r"order|permut|swap|shuffl|exchang|interleav"),
    ),
    Planted(
        "kv_tiled",
        "KV heads are tiled, not repeated",
        both("head", r"\btil(e|ing)|modulo|wrong (kv|key)|group|mapp|repeat"),
    ),
    Planted(
        "rope_pairing",
        "RoPE pairs neighbours for halves, or the reverse",
        both(say.ROPE + "|pair", r"neighbo|adjacent|interleav|halves|\bhalf\b|pairing"),
    ),
    Planted("gate_up_swapped", "gate and up are swapped", both("gate", r"swap|exchang|revers")),
    Planted("transposed:attn_out", "the output projection is not transposed", "transpos", 1),
]

TAILS = [
    Planted(
        "row_tail:attn_out",
        "a chunk's rows beyond a multiple of 4 are not computed",
        both(say.ZERO, "row|token"),
    ),
    Planted(
        "stale_rows:ffn_norm",
        "a chunk's rows beyond a multiple of 4 keep the buffer's old values",
        rf"{say.STALE}|(previous|earlier|another) (layer|chunk|step|token)|cop(y|ies) of|old value",
        layer=2,
    ),
    Planted(
        "channel_tail:up",
        "output channels beyond a multiple of 32 are not computed",
        both(say.ZERO, "channel|column"),
    ),
    Planted(
        "inner_tail:ffn_out",
        "the dot product stops at a multiple of 32",
        both(say.SUM, rf"{say.DROPPED}|tail|stops|only the"),
    ),
    Planted(
        "key_tail", "decode skips the keys beyond a multiple of 8", both(say.SEES, say.TAIL_DROPPED)
    ),
    Planted(
        "head_tail", "heads beyond a multiple of 4 are not computed", both(say.ZERO, "head|channel")
    ),
]

ACCUMULATORS = [
    Planted(
        "not_cleared:ffn_out",
        "the down projection adds to a buffer that is not cleared",
        both(say.ADDED, say.EARLIER),
        layer=2,
    ),
    Planted(
        "not_cleared:attn",
        "attention adds to a buffer that is not cleared",
        both(say.ADDED, say.EARLIER),
        layer=1,
    ),
    Planted(
        "no_rescale",
        "online softmax does not rescale when the maximum grows",
        r"rescal|online softmax|running max|(tile|block).*max|max.*(tile|block)",
    ),
    Planted(
        "bf16_sum:ffn_out",
        "the down projection accumulates in bf16",
        both(r"bf16|bfloat", r"accumul|\bsum"),
    ),
    Planted(
        "split_overwritten:attn_out",
        "decode splits a dot product in two and keeps only the second half",
        both(say.SUM, rf"{say.DROPPED}|half|partial|only the"),
    ),
    Planted(
        "added_twice",
        "decode adds attention's output to the residual twice",
        r"twice|double|two times|\b2(\.0+)? ?(x|×|times)",
    ),
]

OVERFLOWS = [
    Planted(
        "f16_squares", "a norm's sum of squares overflows f16", say.OVERFLOW, model="llama-massive"
    ),
    Planted("f16_scores", "attention scores overflow f16", say.OVERFLOW, model="llama-sharp"),
    Planted(
        "no_max_subtracted",
        "softmax does not subtract the maximum",
        rf"{say.OVERFLOW}|subtract.*max|max.*subtract",
        model="llama-sharp",
    ),
    Planted(
        "f16_output:ffn_out",
        "the down projection's output overflows f16",
        say.OVERFLOW,
        model="llama-huge",
    ),
]

PLANTED = [*MASKS, *POSITIONS, *CACHE, *LAYOUTS, *TAILS, *ACCUMULATORS, *OVERFLOWS]
