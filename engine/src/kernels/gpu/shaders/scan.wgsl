// Mamba's selective scan. A thread takes one channel of one sequence through its tokens.

const INPUT = 0u;
const STEPS = 1u;
const B = 2u;
const C = 3u;
const GATE = 4u;
const OUTPUT = 5u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    if channel >= WIDTH {
        return;
    }
    let sequence = sequence_at(id.y);
    let stored = sequence.state * SIZE * WIDTH + channel;
    var state: array<f32, SIZE>;
    for (var index = 0u; index < SIZE; index++) {
        state[index] = recall(stored + index * WIDTH);
    }
    for (var token = 0u; token < sequence.tokens; token++) {
        let row = row_of(sequence, token);
        let at = row * WIDTH + channel;
        let value = arena[region(INPUT) + at];
        let step = softplus(arena[region(STEPS) + at]);
        let b = region(B) + row * SIZE;
        let c = region(C) + row * SIZE;
        var sum = 0.0;
        for (var index = 0u; index < SIZE; index++) {
            let decay = exponential(step * parameter(RATES + channel * SIZE + index));
            state[index] = fma(decay, state[index], step * value * arena[b + index]);
            sum = fma(state[index], arena[c + index], sum);
        }
        sum = fma(parameter(SKIP + channel), value, sum);
        arena[region(OUTPUT) + at] = sum * activate(SILU, arena[region(GATE) + at]);
    }
    for (var index = 0u; index < SIZE; index++) {
        remember(stored + index * WIDTH, state[index]);
    }
}
