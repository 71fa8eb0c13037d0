//! Panics on demand, so that the C tests can show that none reaches a caller. A release build has
//! no way to plant one.

use std::cell::Cell;

thread_local! {
    static COUNTDOWN: Cell<u32> = const { Cell::new(0) };
}

/// Makes this thread panic at the `count`th of the next places that call [`panic_if_planted`].
#[cfg(debug_assertions)]
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_plant_panic(count: u32) {
    COUNTDOWN.set(count);
}

pub fn panic_if_planted() {
    if cfg!(debug_assertions) && COUNTDOWN.replace(COUNTDOWN.get().saturating_sub(1)) == 1 {
        panic!("a planted panic");
    }
}
