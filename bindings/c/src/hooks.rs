//! Hooks that call C.

use std::ffi::{CString, c_char, c_int, c_void};

use tokscope_bindings::{Hooks, Llm, Result, TapResult};

use crate::arguments::UserData;
use crate::planted::panic_if_planted;

/// The output of one operation in one step. It is valid until the callback returns.
#[repr(C)]
pub struct Tap {
    /// The hook's name, such as "layers.3.attn".
    pub name: *const c_char,
    /// `rows` times `width` values, row after row. The rest of the pass uses what is left here.
    pub values: *mut f32,
    /// One for each token of the step. At "final_norm" and "logits", only those that get logits.
    pub rows: usize,
    /// Values in a row.
    pub width: usize,
    /// Each row's position in its sequence, counted from 0.
    pub positions: *const u32,
    /// Each row's token id.
    pub tokens: *const u32,
}

/// Reads or overwrites a hook's values. Anything but 0 fails the request with TOKSCOPE_STATUS_HOOK.
/// It runs on any thread that is in tokscope_generate with this model, but never on two at once.
pub type OnHook = Option<unsafe extern "C" fn(tap: *const Tap, user_data: *mut c_void) -> c_int>;

/// A callback, and the hooks that it is for.
#[derive(Clone)]
pub struct Listener {
    pub pattern: String,
    pub callback: unsafe extern "C" fn(*const Tap, *mut c_void) -> c_int,
    pub user_data: UserData,
}

/// One callback that calls each listener for its own hooks, in the order given.
pub fn combine(llm: &Llm, listeners: Vec<Listener>) -> Result<Option<Hooks>> {
    if listeners.is_empty() {
        return Ok(None);
    }
    let names: Vec<_> = listeners.iter().map(|listener| listener.pattern.clone()).collect();
    let mut routes = Vec::new();
    for listener in listeners {
        let matching = llm.matching(std::slice::from_ref(&listener.pattern))?;
        routes.push((listener, matching.into_iter().map(String::from).collect::<Vec<_>>()));
    }
    let callback = Box::new(move |mut tap: tokscope_bindings::Tap<'_>| {
        for (listener, names) in &routes {
            if names.iter().any(|name| name == tap.name()) {
                listener.call(&mut tap)?;
            }
        }
        Ok(())
    });
    Ok(Some(Hooks { names, callback }))
}

impl Listener {
    fn call(&self, tap: &mut tokscope_bindings::Tap<'_>) -> TapResult {
        panic_if_planted();
        let name = CString::new(tap.name())?;
        let (positions, tokens): (Vec<_>, Vec<_>) =
            tap.rows().iter().map(|row| (row.position, row.token)).unzip();
        let view = Tap {
            name: name.as_ptr(),
            rows: positions.len(),
            width: tap.node().width,
            positions: positions.as_ptr(),
            tokens: tokens.as_ptr(),
            values: tap.values_mut().as_mut_ptr(),
        };
        // SAFETY: all that `view` points to outlives the call, which tokscope_generate outlives.
        match unsafe { (self.callback)(&view, self.user_data.get()) } {
            0 => Ok(()),
            code => Err(format!("its callback returned {code}").into()),
        }
    }
}
