// Ends each submission, and counts those that have run. Metal reports none that it aborts.

@compute @workgroup_size(1)
fn main() {
    arena[0] = f32((u32(arena[0]) + 1u) % RECEIPT_PERIOD);
}
