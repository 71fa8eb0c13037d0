//! Has glibc give memory back. Left alone, it lets each thread keep what its largest request took,
//! which a small board cannot spare.

use std::time::Duration;

use tokscope_server::LogEntry;

/// Parsed, a body takes ten times its size or more.
const LARGE_BODY: usize = 64 << 10;
/// A refusal that takes this long has compiled or tokenized something large.
const SLOW_REFUSAL: Duration = Duration::from_millis(10);

/// Only the first arena can be trimmed wholly.
#[allow(unsafe_code)]
pub fn use_one_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes two integers, and only changes where the allocator finds its memory.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

#[allow(unsafe_code)]
pub fn trim_after(request: &LogEntry) {
    if request.body_bytes > LARGE_BODY
        || (request.status == Some(400) && request.duration > SLOW_REFUSAL)
    {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it returns only free pages to the system, under the allocator's own lock.
        unsafe {
            libc::malloc_trim(0);
        }
    }
}
