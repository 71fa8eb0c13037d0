// Groups choices by expert, for `matmul.wgsl`: each expert's count, and then a list for each.
// The order within a list varies, but no result depends on it.

const CHOSEN = 0u;
const LISTS = 1u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    let choices = row_count() * USED;
    for (var choice = thread; choice < choices; choice += 256u) {
        let expert = expert_of(arena[region(CHOSEN) + choice], EXPERTS);
        let place = atomicAdd(&counts[expert], 1u);
        arena[region(LISTS) + EXPERTS + expert * choices + place] = f32(choice);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 256u) {
        arena[region(LISTS) + expert] = f32(atomicLoad(&counts[expert]));
    }
}
