// One layer's pages, for `attention.wgsl` and the row operations before and after it.
//
// For each head, a page has the keys as [word][token] and then the values as [token][word], so that
// neighbouring threads read neighbouring words. A word is one f32 or two f16s.

// A latent key starts with its value, which is stored only once.
const LATENT_DIM = KEY_DIM - OWN_KEY_DIM;
const KEY_WORDS = (OWN_KEY_DIM + PER_WORD - 1u) / PER_WORD;
const VALUE_WORDS = (VALUE_DIM + PER_WORD - 1u) / PER_WORD;
// What one split finds for one head: the weighted values, the greatest score, and the total weight.
const PARTIAL = VALUE_DIM + 2u;

fn keys_at(row: u32, page: u32, head: u32) -> u32 {
    return (page_of(row, PAGE_TABLE, page) * KV_HEADS + head) * PAGE * (KEY_WORDS + VALUE_WORDS);
}

fn first_seen(slot: u32) -> u32 {
    return slot - min(slot, WINDOW - 1u);
}

// The pages that a token sees go to the splits in turn.
fn splits_of(slot: u32) -> u32 {
    return min(slot / PAGE - first_seen(slot) / PAGE + 1u, SPLITS);
}
