//! Brings memory into the caches before it is needed.
#![allow(unsafe_code)]

use super::tile::Tile;

pub(crate) const LINE_BYTES: usize = 64;
/// How far decoding prefetches ahead: about what memory delivers while one request is under way.
pub(crate) const AHEAD_BYTES: usize = 4096;
/// Some CPUs get more from memory if a thread reads from so many places in turn, each prefetched
/// only this far ahead.
#[cfg(target_arch = "x86_64")]
pub(crate) const STREAMS: usize = 4;
#[cfg(target_arch = "x86_64")]
pub(crate) const STREAM_AHEAD_BYTES: usize = 768;

/// Asks for the cache line at `address`, which need not exist.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit ARM CPU has the instruction, which never faults.
    unsafe {
        let address = address.addr();
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

#[inline(always)]
pub(crate) fn prefetch_all<T>(values: &[T]) {
    for value in values.iter().step_by(LINE_BYTES / size_of::<T>()) {
        prefetch(std::ptr::from_ref(value).cast());
    }
}

/// Stores that miss the level-1 cache wait in turn, whereas prefetches this many rows ahead overlap.
pub(crate) const STORE_AHEAD_ROWS: usize = 4;

/// The row need not exist.
#[inline(always)]
pub(crate) fn prefetch_row(tile: &mut Tile<'_>, row: usize) {
    if row < tile.rows() {
        prefetch_all(tile.row(row));
    }
}
