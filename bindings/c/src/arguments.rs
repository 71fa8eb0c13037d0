//! Checks what C passes.

use std::ffi::{CStr, c_char, c_void};

use tokscope_bindings::{Error, Result};

/// A callback's `user_data`.
#[derive(Clone, Copy)]
pub struct UserData(*mut c_void);

// SAFETY: the pointer is only handed back to C, and the header says on which threads.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

impl UserData {
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub fn get(self) -> *mut c_void {
        self.0
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::argument(format!("`{name}` is NULL, but is required")))
}

/// # Safety
/// `pointer` is null, or points to bytes that end with a NUL and last for `'a`.
pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    required(name, (!pointer.is_null()).then_some(()))?;
    // SAFETY: it is not null, and the caller promises the rest.
    utf8(name, unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// # Safety
/// `pointer` is null, or points to `count` items that last for `'a`.
pub unsafe fn array<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required(name, (!pointer.is_null()).then_some(()))?;
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Error::argument(format!(
            "the length of `{name}` is {count}, which no array can have; was it negative?"
        )));
    }
    // SAFETY: it is not null, its size is possible, and the caller promises the rest.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

pub fn utf8<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|cause| {
        let offset = cause.valid_up_to();
        let byte = bytes[offset];
        Error::argument(format!("`{name}` has byte {byte:#04x} at offset {offset}; expected UTF-8"))
    })
}
