// Operations on one token's row. A workgroup runs several in turn: `operations` is generated, with a
// call for each.

const THREADS = 256u;

var<private> row: u32;
var<private> thread: u32;
// A thread's first channel, and the distance to its next. A lone operation on each channel alone has
// several workgroups for a row.
var<private> first: u32;
var<private> stride: u32;

var<workgroup> partial_sums: array<f32, THREADS + 16u>;

// Where the row starts in one of the kernel's values.
fn at(value: u32, width: u32) -> u32 {
    return region(value) + row * width;
}

fn runs(operation: u32) -> bool {
    return stage.only == 0u || stage.only == operation;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
) {
    row = id.y;
    thread = index;
    first = id.x * THREADS + index;
    stride = groups.x * THREADS;
    operations();
}

fn sum_of_sixteen(start: u32) -> f32 {
    var sum = 0.0;
    for (var index = 0u; index < 16u; index++) {
        sum += partial_sums[start + index];
    }
    return sum;
}

// The sum over 16 neighbouring threads, or over all.
fn reduce(value: f32, sharers: u32) -> f32 {
    workgroupBarrier();
    partial_sums[thread] = value;
    workgroupBarrier();
    if sharers == 16u {
        return sum_of_sixteen(thread / 16u * 16u);
    }
    if thread < 16u {
        partial_sums[THREADS + thread] = sum_of_sixteen(16u * thread);
    }
    workgroupBarrier();
    return sum_of_sixteen(THREADS);
}

// A span takes `sharers` threads. The weights repeat after `period` channels.
fn rms_norm(input: u32, output: u32, width: u32, span: u32, weight: u32, period: u32, epsilon: f32) {
    let sharers = select(THREADS, 16u, span < width && span <= 512u);
    for (var taken = 0u; taken < width; taken += THREADS / sharers * span) {
        let start = taken + thread / sharers * span;
        let end = min(start + span, width);
        var squares = 0.0;
        for (var channel = start + thread % sharers; channel < end; channel += sharers) {
            squares = fma(arena[input + channel], arena[input + channel], squares);
        }
        let factor = inverseSqrt(reduce(squares, sharers) / f32(span) + epsilon);
        for (var channel = start + thread % sharers; channel < end; channel += sharers) {
            arena[output + channel] = arena[input + channel] * factor * parameter(weight + channel % period);
        }
    }
}

fn layer_norm(input: u32, output: u32, width: u32, weight: u32, bias: u32, epsilon: f32) {
    var sum = 0.0;
    for (var channel = thread; channel < width; channel += THREADS) {
        sum += arena[input + channel];
    }
    let mean = reduce(sum, THREADS) / f32(width);
    var squares = 0.0;
    for (var channel = thread; channel < width; channel += THREADS) {
        let centred = arena[input + channel] - mean;
        squares = fma(centred, centred, squares);
    }
    let factor = inverseSqrt(reduce(squares, THREADS) / f32(width) + epsilon);
    for (var channel = thread; channel < width; channel += THREADS) {
        let normal = (arena[input + channel] - mean) * factor;
        arena[output + channel] = fma(normal, parameter(weight + channel), parameter(bias + channel));
    }
}

struct Rotation {
    head_dim: u32,
    // The first channel of a head that turns, and how many pairs do.
    offset: u32,
    pairs: u32,
    pairs_neighbours: bool,
    direction: f32,
    // Where the row's record has the cosines, which the sines follow.
    angles: u32,
}

fn rope(input: u32, output: u32, width: u32, rotation: Rotation) {
    let pairs = rotation.pairs;
    for (var channel = first; channel < width; channel += stride) {
        var value = arena[input + channel];
        let place = channel % rotation.head_dim - rotation.offset;
        if place < 2u * pairs {
            let pair = select(place % pairs, place / 2u, rotation.pairs_neighbours);
            let is_second = select(place >= pairs, place % 2u == 1u, rotation.pairs_neighbours);
            let apart = select(pairs, 1u, rotation.pairs_neighbours);
            let partner = arena[input + select(channel + apart, channel - apart, is_second)];
            let cosine = bitcast<f32>(row_word(row, rotation.angles + pair));
            let sine = bitcast<f32>(row_word(row, rotation.angles + pairs + pair)) * rotation.direction;
            value = fma(value, cosine, partner * select(-sine, sine, is_second));
        }
        arena[output + channel] = value;
    }
}

fn activation(input: u32, output: u32, width: u32, kind: u32) {
    for (var channel = first; channel < width; channel += stride) {
        arena[output + channel] = activate(kind, arena[input + channel]);
    }
}

// A limit of 0 is none.
fn gated_activation(gates: u32, ups: u32, output: u32, width: u32, kind: u32, limit: f32) {
    for (var channel = first; channel < width; channel += stride) {
        var gate = arena[gates + channel];
        var up = arena[ups + channel];
        if limit > 0.0 {
            gate = select(gate, limit, gate > limit);
            up = select(up, sign(up) * limit, abs(up) > limit);
        }
        arena[output + channel] = activate(kind, gate) * up;
    }
}

fn add(left: u32, right: u32, output: u32, width: u32) {
    for (var channel = first; channel < width; channel += stride) {
        arena[output + channel] = arena[left + channel] + arena[right + channel];
    }
}

// `factor` is a place in the row's record.
fn scale(input: u32, output: u32, width: u32, factor: u32) {
    for (var channel = first; channel < width; channel += stride) {
        arena[output + channel] = arena[input + channel] * bitcast<f32>(row_word(row, factor));
    }
}

// For each channel, `sources` has a value's number, its width, and the channel there.
fn gather(output: u32, width: u32, sources: u32) {
    for (var channel = first; channel < width; channel += stride) {
        let source = sources + 3u * channel;
        arena[output + channel] = arena[at(constant(source), constant(source + 1u)) + constant(source + 2u)];
    }
}

// The sum of `count` parts of the input, each times its factor.
fn weighted_sum(input: u32, factors: u32, output: u32, width: u32, count: u32) {
    for (var channel = first; channel < width; channel += stride) {
        var sum = 0.0;
        for (var part = 0u; part < count; part++) {
            sum = fma(arena[input + part * width + channel], arena[factors + part], sum);
        }
        arena[output + channel] = sum;
    }
}
