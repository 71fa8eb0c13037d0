// What every kernel binds. Names in capitals that no file defines are constants, which the back end
// puts first.

// Rows that get logits come first, so that dropping the others moves nothing.
struct Batch {
    rows: u32,
    logit_rows: u32,
    // Where the regions that hold only such rows begin in the arena.
    logit_regions: u32,
    // The length of a row's record in `words`, and where the sequences' records begin.
    row_words: u32,
    sequences: u32,
    words: array<u32>,
}

struct Stage {
    // Of fused operations, the one to run, from 1. They all run if it is 0.
    only: u32,
    // Whether only the rows that get logits are computed.
    is_cut: u32,
}

// Every activation, each in a region with a row for each token.
@group(0) @binding(0) var<storage, read_write> arena: array<f32>;
@group(0) @binding(1) var<storage, read> batch: Batch;
@group(0) @binding(2) var<uniform> stage: Stage;
// The regions of this kernel's values, and then its small tensors and tables.
@group(1) @binding(0) var<storage, read> parameters: array<u32>;
@group(1) @binding(1) var<storage, read> weights: array<u32>;
// The pages of one layer, or the states of one operation, for all sequences.
@group(2) @binding(0) var<storage, read_write> cache: array<u32>;

fn row_count() -> u32 {
    return select(batch.rows, batch.logit_rows, stage.is_cut == 1u);
}

// Where the kernel's value of this number starts in the arena.
fn region(value: u32) -> u32 {
    let place = parameters[value];
    let quads = place >> 1u;
    let for_logits = batch.logit_regions / 4u + quads * batch.logit_rows;
    return 4u * select(quads * batch.rows, for_logits, (place & 1u) == 1u);
}

fn constant(index: u32) -> u32 {
    return parameters[MOST_VALUES + index];
}

fn parameter(index: u32) -> f32 {
    return bitcast<f32>(constant(index));
}

fn row_word(row: u32, index: u32) -> u32 {
    return batch.words[row * batch.row_words + index];
}

// The token's place in its sequence.
fn slot_of(row: u32) -> u32 {
    return row_word(row, 0u);
}

// Which of the layer's pages is this page of the row's sequence.
fn page_of(row: u32, table: u32, page: u32) -> u32 {
    return batch.words[row_word(row, 1u + table) + page];
}

struct Sequence {
    // Where the numbers of its rows are listed.
    rows: u32,
    tokens: u32,
    state: u32,
}

fn sequence_at(index: u32) -> Sequence {
    let at = batch.sequences + 3u * index;
    return Sequence(batch.words[at], batch.words[at + 1u], batch.words[at + 2u]);
}

fn row_of(sequence: Sequence, token: u32) -> u32 {
    return batch.words[sequence.rows + token];
}

fn recall(at: u32) -> f32 {
    return bitcast<f32>(cache[at]);
}

fn remember(at: u32, value: f32) {
    cache[at] = bitcast<u32>(value);
}

// A hook may have replaced an expert's number by any value.
fn expert_of(number: f32, count: u32) -> u32 {
    return select(0u, u32(min(number, f32(count - 1u))), number > 0.0);
}
