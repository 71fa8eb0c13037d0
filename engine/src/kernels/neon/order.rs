//! Keeps instructions in the order in which they are written.
//!
//! An in-order core stalls on a result that is not ready, so the kernels do each operation on all
//! their vectors before the next one. Left alone, the compiler puts a use right after its value,
//! or unpacks more than the registers hold. It does not reorder `asm!` blocks that are not `pure`.

use std::arch::aarch64::uint8x16_t;
use std::arch::asm;

use bytemuck::{Pod, Zeroable, cast};

/// Has `vector` computed before this place and used after it. That costs no instruction.
#[inline(always)]
pub fn pin<V: Pod>(vector: V) -> V {
    let mut bytes: uint8x16_t = cast(vector);
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {:v} */", inout(vreg) bytes, options(nomem, nostack, preserves_flags)) };
    cast(bytes)
}

/// `array::from_fn`, with each vector pinned in turn.
#[inline(always)]
pub fn in_order<V: Pod, const N: usize>(vector_at: impl Fn(usize) -> V) -> [V; N] {
    let mut vectors = <[V; N]>::zeroed();
    for (at, vector) in vectors.iter_mut().enumerate() {
        *vector = pin(vector_at(at));
    }
    vectors
}
