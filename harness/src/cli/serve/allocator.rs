//! Has glibc give memory back. Left alone, it lets each thread keep up to 64 MiB after one large
//! request, which a small board cannot spare.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn limit_what_it_keeps() {
    // Above a row of logits, which is allocated for a token and must not be mapped each time.
    const KEPT_BYTES: libc::c_int = 2 << 20;
    for (setting, value) in [
        (libc::M_MMAP_THRESHOLD, KEPT_BYTES),
        (libc::M_TRIM_THRESHOLD, KEPT_BYTES),
        (libc::M_ARENA_MAX, 1),
    ] {
        // SAFETY: it takes two integers, and only changes where the allocator finds its memory.
        unsafe { libc::mallopt(setting, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn limit_what_it_keeps() {}
