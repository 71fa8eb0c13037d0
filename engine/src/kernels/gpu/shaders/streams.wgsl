// Row operations of hyper-connections.

// There are so few weights that one thread makes them all.
fn stream_weights(input: u32, output: u32, width: u32, streams: u32, base: u32, scales: u32, iterations: u32, epsilon: f32) {
    if thread != 0u {
        return;
    }
    for (var index = 0u; index < width; index++) {
        let part = min(index / streams, 2u);
        var value = fma(arena[input + index], parameter(scales + part), parameter(base + index));
        if part < 2u {
            value = select(2.0 * sigmoid(value), sigmoid(value) + epsilon, part == 0u);
        }
        arena[output + index] = value;
    }
    if width <= 2u * streams {
        return;
    }
    let matrix = output + 2u * streams;
    for (var line = matrix; line < output + width; line += streams) {
        var largest = LOWEST;
        for (var place = line; place < line + streams; place++) {
            largest = max(largest, arena[place]);
        }
        var sum = 0.0;
        for (var place = line; place < line + streams; place++) {
            sum += exponential(arena[place] - largest);
        }
        for (var place = line; place < line + streams; place++) {
            arena[place] = exponential(arena[place] - largest) / sum + epsilon;
        }
    }
    // Columns and rows take turns. The softmax was the rows' first.
    for (var turn = 1u; turn < 2u * iterations; turn++) {
        let along = select(1u, streams, turn % 2u == 1u);
        for (var line = 0u; line < streams; line++) {
            let start = matrix + line * (streams / along);
            var sum = 0.0;
            for (var index = 0u; index < streams; index++) {
                sum += arena[start + index * along];
            }
            for (var index = 0u; index < streams; index++) {
                arena[start + index * along] /= sum + epsilon;
            }
        }
    }
}

// Row i of the mixing matrix says where stream i goes. `width` is that of one stream.
fn write_streams(input: u32, factors: u32, block: u32, output: u32, width: u32, streams: u32) {
    for (var place = first; place < streams * width; place += stride) {
        let to = place / width;
        let channel = place % width;
        var sum = 0.0;
        for (var stream = 0u; stream < streams; stream++) {
            sum = fma(arena[input + stream * width + channel], arena[factors + (2u + stream) * streams + to], sum);
        }
        arena[output + place] = fma(arena[block + channel], arena[factors + streams + to], sum);
    }
}
