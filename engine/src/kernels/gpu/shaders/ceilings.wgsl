// Work that shows a device's limits. Each thread writes a result, so that nothing is optimised away.

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    var bits = 0u;
    for (var turn = 0u; turn < READS; turn++) {
        bits ^= weights[turn * groups.x * 256u + id.x];
    }
    // Sixteen sums, so that none waits for its last result.
    let factor = vec4(1.0 - f32(id.x) * 1e-9);
    var sums = mat4x4(factor, 2.0 * factor, 3.0 * factor, 4.0 * factor) * f32((bits & 1u) | 2u);
    for (var lane = 0; lane < 4; lane++) {
        sums[lane] += vec4(0.0, 0.25, 0.5, 0.75);
    }
    for (var turn = 0u; turn < TURNS; turn++) {
        for (var lane = 0; lane < 4; lane++) {
            sums[lane] = fma(sums[lane], factor, factor);
        }
    }
    arena[id.x] = dot(sums[0] + sums[1] + sums[2] + sums[3], factor) + f32(bits);
}
