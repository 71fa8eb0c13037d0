//! Errors and panics become a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use tokscope_bindings::{Error, Kind, Result};

use crate::planted::panic_if_planted;

/// How a call ended. Only success is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// An argument, a setting or a prompt is wrong.
    Argument = 1,
    /// The model is missing or damaged, or uses something that is not implemented.
    Model = 2,
    /// The prompt does not fit in the context.
    ContextFull = 3,
    /// A schema, regular expression or grammar cannot be enforced.
    Constraint = 4,
    /// A hook's callback failed.
    Hook = 5,
    /// The model cannot take this call now, as from inside one of its own hooks.
    Busy = 6,
    /// A bug in tokscope. The model may have to be loaded again.
    Internal = 7,
    /// A GPU is missing, has too little memory, or has failed.
    Device = 8,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, or "" if none has. It is valid until another call
/// fails on this thread. Do not free it.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_last_error() -> *const c_char {
    // An exit handler may run after the thread's storage is gone.
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The body of every function that can fail.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let outcome = Error::catch(|| {
        panic_if_planted();
        work()
    });
    let Err(error) = outcome else { return Status::Ok };
    let message = CString::new(error.message.replace('\0', "\\0")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    match error.kind {
        Kind::Argument => Status::Argument,
        Kind::Model => Status::Model,
        Kind::ContextFull => Status::ContextFull,
        Kind::Constraint => Status::Constraint,
        Kind::Hook => Status::Hook,
        Kind::Busy => Status::Busy,
        Kind::Device => Status::Device,
        Kind::Internal => Status::Internal,
    }
}

/// The body of every function that has a result.
pub fn guard_into<T>(
    result: Option<&mut MaybeUninit<*mut T>>,
    work: impl FnOnce() -> Result<*mut T>,
) -> Status {
    let result = result.map(|result| result.write(null_mut()));
    guard(|| {
        let problem = "`result` is NULL; expected the address of a pointer";
        let result = result.ok_or_else(|| Error::argument(problem))?;
        *result = work()?;
        Ok(())
    })
}

/// The body of every function that frees.
pub fn guard_drop<T>(object: T) {
    guard(|| {
        drop(object);
        Ok(())
    });
}
