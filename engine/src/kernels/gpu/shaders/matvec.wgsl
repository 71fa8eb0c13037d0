// One panel times a few tokens. A thread is one lane of one row.

var<workgroup> lane_sums: array<f32, 16u * LANES * TOKENS>;

fn add_products(sum: f32, w: vec4<f32>, x: vec4<f32>) -> f32 {
    return fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
}

@compute @workgroup_size(16u * LANES)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = thread % 16u;
    let lane = thread / 16u;
    let first = id.y * TOKENS;
    let last = row_count() * USED - 1u;
    var matrix = first % MATRICES;
    if IS_ROUTED {
        matrix = expert_of(arena[region(CHOICES) + first], MATRICES);
    }
    matrix -= constant(FIRST_MATRIX);
    let is_bound = matrix < constant(MATRIX_COUNT);

    var sums: array<f32, TOKENS>;
    var inputs: array<u32, TOKENS>;
    for (var token = 0u; token < TOKENS; token++) {
        inputs[token] = input_start(min(first + token, last));
    }
    let start = row_start(matrix, id.x, row);
    for (var group = lane; is_bound && group < GROUPS; group += LANES) {
        var scales = scales_at(start, 32u * group);
        for (var eight = 0u; eight < 4u; eight++) {
            let column = 32u * group + 8u * eight;
            if SUB_BLOCK == 16u && eight == 2u {
                scales = scales_at(start, column);
            }
            let w = eight_weights(start, 4u * group + eight, scales);
            for (var token = 0u; token < TOKENS; token++) {
                sums[token] = add_products(sums[token], w[0], four_inputs(inputs[token], column));
                sums[token] = add_products(sums[token], w[1], four_inputs(inputs[token], column + 4u));
            }
        }
    }
    for (var token = 0u; token < TOKENS; token++) {
        lane_sums[(token * LANES + lane) * 16u + row] = sums[token];
    }
    workgroupBarrier();

    for (var token = lane; is_bound && token < TOKENS && first + token <= last; token += LANES) {
        var total = 0.0;
        for (var other = 0u; other < LANES; other++) {
            total += lane_sums[(token * LANES + other) * 16u + row];
        }
        write_result(first + token, id.x, row, total);
    }
}
