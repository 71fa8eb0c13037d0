// Mamba-3's scan. A workgroup takes one head of one sequence through its tokens.

const X = 0u;
const GATE = 1u;
const B = 2u;
const C = 3u;
const STEPS = 4u;
const A = 5u;
const TRAPEZOID = 6u;
const SPEEDS = 7u;
const OUTPUT = 8u;

const THREADS = 64u;
const PI = 3.14159265;

// A head's state: its matrix, the last token's keys and values, and the angles so far.
const LAST_KEYS = KEY_DIM * VALUE_DIM;
const LAST_VALUES = LAST_KEYS + RANK * KEY_DIM;
const TURNED = LAST_VALUES + RANK * VALUE_DIM;
const STATE = TURNED + ANGLES;

// A query and a key in each.
var<workgroup> probes: array<vec2<f32>, RANK * KEY_DIM>;
var<workgroup> answers: array<f32, RANK * VALUE_DIM>;

fn load_probes(row: u32, head: u32, thread: u32) {
    for (var index = thread; index < RANK * KEY_DIM; index += THREADS) {
        let part = (row * RANK + index / KEY_DIM) * GROUPS + head / (HEADS / GROUPS);
        let at = part * KEY_DIM + index % KEY_DIM;
        let own = head * RANK * KEY_DIM + index;
        let biases = vec2(parameter(C_BIAS + own), parameter(B_BIAS + own));
        probes[index] = biases + vec2(arena[region(C) + at], arena[region(B) + at]);
    }
}

// Turning keys and queries forward by all angles so far equals turning the matrix back.
fn turn_probes(row: u32, state: u32, step: f32, thread: u32) {
    for (var pair = thread; pair < ANGLES; pair += THREADS) {
        let speed = hyperbolic_tangent(arena[region(SPEEDS) + row * ANGLES + pair]);
        var angle = fma(step * PI, speed, recall(state + TURNED + pair));
        angle -= 2.0 * PI * round(angle / (2.0 * PI));
        remember(state + TURNED + pair, angle);
        let turn = cosine_and_sine(angle);
        for (var rank = 0u; rank < RANK; rank++) {
            let first = rank * KEY_DIM + select(2u * pair, pair, IS_MIMO);
            let second = first + select(1u, KEY_DIM / 2u, IS_MIMO);
            let x = probes[first];
            let y = probes[second];
            probes[first] = x * turn.x - y * turn.y;
            probes[second] = y * turn.x + x * turn.y;
        }
    }
}

fn update_column(own: u32, head: u32, state: u32, step: f32, channel: u32) {
    let a = arena[region(A) + own];
    let decay = exponential(-step * max(select(1.0 / (1.0 - a), 1.0 + a, a >= 0.0), DECAY_FLOOR));
    let trapezoid = arena[region(TRAPEZOID) + own];
    var values: array<f32, RANK>;
    var carried: array<f32, RANK>;
    var sums = array<f32, RANK>();
    for (var rank = 0u; rank < RANK; rank++) {
        let last = state + LAST_VALUES + rank * VALUE_DIM + channel;
        let widening = parameter(MIMO_X + (head * RANK + rank) * VALUE_DIM + channel);
        values[rank] = arena[region(X) + own * VALUE_DIM + channel] * widening;
        carried[rank] = recall(last) * step * sigmoid(-trapezoid);
        remember(last, values[rank]);
    }
    let weight = step * sigmoid(trapezoid);
    for (var index = 0u; index < KEY_DIM; index++) {
        var held = recall(state + index * VALUE_DIM + channel);
        var written = 0.0;
        for (var rank = 0u; rank < RANK; rank++) {
            held = fma(recall(state + LAST_KEYS + rank * KEY_DIM + index), carried[rank], held);
            written = fma(probes[rank * KEY_DIM + index].y, values[rank], written);
        }
        held = fma(held, decay, weight * written);
        remember(state + index * VALUE_DIM + channel, held);
        for (var rank = 0u; rank < RANK; rank++) {
            sums[rank] = fma(held, probes[rank * KEY_DIM + index].x, sums[rank]);
        }
    }
    for (var rank = 0u; rank < RANK; rank++) {
        answers[rank * VALUE_DIM + channel] = fma(parameter(SKIP + head), values[rank], sums[rank]);
    }
}

fn finish(own: u32, head: u32, channel: u32) {
    let gate = arena[region(GATE) + own * VALUE_DIM + channel];
    var sum = 0.0;
    for (var rank = 0u; rank < RANK; rank++) {
        var answer = answers[rank * VALUE_DIM + channel];
        if HAS_NORM {
            var squares = 0.0;
            for (var other = rank * VALUE_DIM; other < (rank + 1u) * VALUE_DIM; other++) {
                squares = fma(answers[other], answers[other], squares);
            }
            answer *= inverseSqrt(squares / f32(VALUE_DIM) + NORM_EPSILON) * parameter(NORM + head * VALUE_DIM + channel);
        }
        let place = (head * RANK + rank) * VALUE_DIM + channel;
        sum = fma(activate(SILU, gate * parameter(MIMO_Z + place)) * answer, parameter(MIMO_O + place), sum);
    }
    arena[region(OUTPUT) + own * VALUE_DIM + channel] = sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = id.z;
    let sequence = sequence_at(id.y);
    let state = (sequence.state * HEADS + head) * STATE;
    for (var token = 0u; token < sequence.tokens; token++) {
        let row = row_of(sequence, token);
        let own = row * HEADS + head;
        let step = softplus(arena[region(STEPS) + own] + parameter(STEP_BIAS + head));
        load_probes(row, head, thread);
        workgroupBarrier();
        turn_probes(row, state, step, thread);
        workgroupBarrier();
        for (var channel = thread; channel < VALUE_DIM; channel += THREADS) {
            update_column(own, head, state, step, channel);
        }
        workgroupBarrier();
        storageBarrier();
        for (var index = thread; index < RANK * KEY_DIM; index += THREADS) {
            remember(state + LAST_KEYS + index, probes[index].y);
        }
        for (var channel = thread; channel < VALUE_DIM; channel += THREADS) {
            finish(own, head, channel);
        }
        storageBarrier();
    }
}
