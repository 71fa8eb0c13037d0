// A causal convolution. A thread takes one channel of one sequence through its tokens.

const INPUT = 0u;
const OUTPUT = 1u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    if channel >= WIDTH {
        return;
    }
    let sequence = sequence_at(id.y);
    let state = sequence.state * (TAPS - 1u) * WIDTH + channel;
    // The last is the token's own input.
    var window: array<f32, TAPS>;
    for (var tap = 1u; tap < TAPS; tap++) {
        window[tap] = recall(state + (tap - 1u) * WIDTH);
    }
    for (var token = 0u; token < sequence.tokens; token++) {
        let at = row_of(sequence, token) * WIDTH + channel;
        for (var tap = 1u; tap < TAPS; tap++) {
            window[tap - 1u] = window[tap];
        }
        window[TAPS - 1u] = arena[region(INPUT) + at];
        var sum = parameter(BIAS + channel);
        for (var tap = 0u; tap < TAPS; tap++) {
            sum = fma(window[tap], parameter(FILTERS + channel * TAPS + tap), sum);
        }
        arena[region(OUTPUT) + at] = activate(ACTIVATION, sum);
    }
    for (var tap = 1u; tap < TAPS; tap++) {
        remember(state + (tap - 1u) * WIDTH, window[tap]);
    }
}
