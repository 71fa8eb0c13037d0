// Four panels times 64 tokens, a group of columns at a time. A thread has one row of each panel, for
// four tokens.

// [four columns][row or token]. Together they are the 16 KiB that every device has.
var<workgroup> weight_tile: array<vec4<f32>, 512>;
var<workgroup> input_tile: array<vec4<f32>, 512>;

fn add_products(sums: vec4<f32>, w: mat4x4<f32>, x: vec4<f32>) -> vec4<f32> {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// The choices that use a matrix are those that `route.wgsl` listed, or else evenly spaced.
fn choice_of(matrix: u32, index: u32) -> u32 {
    if IS_ROUTED {
        return u32(arena[region(LISTS) + MATRICES + matrix * row_count() * USED + index]);
    }
    return index * MATRICES + matrix;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let matrix = constant(FIRST_MATRIX) + id.z;
    let first = 64u * id.y;
    var count = row_count();
    if IS_ROUTED {
        // Barriers may follow only a test that is known to be the same in all threads.
        if thread == 0u {
            input_tile[0] = vec4(arena[region(LISTS) + matrix]);
        }
        count = u32(workgroupUniformLoad(&input_tile[0]).x);
    }
    if first >= count {
        return;
    }

    // What this thread puts into the tiles: eight columns of one row, and eight of one token.
    // Neighbours read neighbouring rows, but neighbouring columns of a token.
    let line = thread % 64u;
    let eight = thread / 64u;
    let panels = constant(PANEL_COUNT);
    let start = row_start(id.z, min(4u * id.x + line / 16u, panels - 1u), line % 16u);
    let input = input_start(choice_of(matrix, min(first + thread / 4u, count - 1u)));
    let input_place = 128u * (thread % 4u) + thread / 4u;

    let row = thread % 16u;
    let tokens = thread / 16u * 4u;
    var totals: array<vec4<f32>, 4>;
    for (var lane = 0u; lane < LANES; lane++) {
        var sums = array<vec4<f32>, 4>();
        for (var group = lane; group < GROUPS; group += LANES) {
            let column = 32u * group + 8u * eight;
            let w = eight_weights(start, column / 8u, scales_at(start, column));
            weight_tile[128u * eight + line] = w[0];
            weight_tile[128u * eight + 64u + line] = w[1];
            let input_column = 32u * group + 8u * (thread % 4u);
            input_tile[input_place] = four_inputs(input, input_column);
            input_tile[input_place + 64u] = four_inputs(input, input_column + 4u);
            workgroupBarrier();
            if first + tokens < count {
                for (var at = 0u; at < 512u; at += 64u) {
                    let rows = transpose(mat4x4(
                        weight_tile[at + row],
                        weight_tile[at + 16u + row],
                        weight_tile[at + 32u + row],
                        weight_tile[at + 48u + row],
                    ));
                    for (var token = 0u; token < 4u; token++) {
                        sums[token] = add_products(sums[token], rows, input_tile[at + tokens + token]);
                    }
                }
            }
            workgroupBarrier();
        }
        for (var token = 0u; token < 4u; token++) {
            totals[token] += sums[token];
        }
    }

    for (var token = 0u; token < 4u; token++) {
        for (var panel = 0u; panel < 4u; panel++) {
            if first + tokens + token < count && 4u * id.x + panel < panels {
                let choice = choice_of(matrix, first + tokens + token);
                write_result(choice, 4u * id.x + panel, row, totals[token][panel]);
            }
        }
    }
}
