// The gated delta rule and Mamba-2's scan. A thread takes one column of one head's matrix through a
// sequence's tokens.

// Where one head of a token has its inputs.
struct Token {
    query: u32,
    key: u32,
    value: u32,
    step: u32,
}

fn token_at(row: u32, head: u32) -> Token {
    let key_head = head / (HEADS / KEY_HEADS);
    let own = row * HEADS + head;
    if IS_DELTA_RULE {
        let key = (row * KEY_HEADS + key_head) * KEY_DIM;
        return Token(region(0u) + key, region(1u) + key, region(2u) + own * VALUE_DIM, region(4u) + own);
    }
    // x, B and C lie side by side.
    let x = region(0u) + row * (HEADS * VALUE_DIM + 2u * KEY_HEADS * KEY_DIM);
    let b = x + HEADS * VALUE_DIM + key_head * KEY_DIM;
    return Token(b + KEY_HEADS * KEY_DIM, b, x + head * VALUE_DIM, region(1u) + own);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    let head = id.z;
    if channel >= VALUE_DIM {
        return;
    }
    let sequence = sequence_at(id.y);
    let stored = (sequence.state * HEADS + head) * KEY_DIM * VALUE_DIM + channel;
    var column: array<f32, KEY_DIM>;
    for (var index = 0u; index < KEY_DIM; index++) {
        column[index] = recall(stored + index * VALUE_DIM);
    }
    for (var place = 0u; place < sequence.tokens; place++) {
        let row = row_of(sequence, place);
        let token = token_at(row, head);
        let unlimited = softplus(arena[token.step] + parameter(STEP_BIAS + head));
        let step = select(select(unlimited, LEAST_STEP, unlimited < LEAST_STEP), MOST_STEP, unlimited > MOST_STEP);
        let decay = exponential(step * parameter(RATES + head));
        let value = arena[token.value + channel];
        var written = step * value;
        var query_factor = 1.0;
        if IS_DELTA_RULE {
            var squares = vec2(0.0);
            var held = 0.0;
            for (var index = 0u; index < KEY_DIM; index++) {
                let pair = vec2(arena[token.query + index], arena[token.key + index]);
                squares = fma(pair, pair, squares);
                held = fma(column[index], pair.y, held);
            }
            let factors = inverseSqrt((squares + LENGTH_EPSILON) * vec2(f32(KEY_DIM), 1.0));
            let beta = sigmoid(arena[region(3u) + row * HEADS + head]);
            written = beta * (value - held * factors.y * decay) * factors.y;
            query_factor = factors.x;
        }
        var answer = 0.0;
        for (var index = 0u; index < KEY_DIM; index++) {
            column[index] = fma(column[index], decay, arena[token.key + index] * written);
            answer = fma(column[index], arena[token.query + index], answer);
        }
        let at = region(OUTPUT) + (row * HEADS + head) * VALUE_DIM + channel;
        arena[at] = fma(parameter(SKIP + head), value, answer * query_factor);
    }
    for (var index = 0u; index < KEY_DIM; index++) {
        remember(stored + index * VALUE_DIM, column[index]);
    }
}
