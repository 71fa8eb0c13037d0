//! Has glibc give memory back. Left alone, it lets each thread keep up to 64 MiB after one large
//! request, which a small board cannot spare.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn limit_what_it_keeps() {
    // Above a row of logits, which is allocated for a token and must not be mapped each time.
    const KEPT_BYTES: libc::c_int = 2 << 20;
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes two integers, and only changes when the allocator calls the system.
        unsafe { libc::mallopt(setting, KEPT_BYTES) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn limit_what_it_keeps() {}
