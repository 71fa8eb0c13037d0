//! tokscope's C library. cbindgen makes `include/tokscope.h` from these modules, comments included.
//!
//! A pointer that may be null is an `Option` of a reference or a box, which has the same layout.
//! The unsafe functions rely on the rules at the top of the header.

#![expect(unsafe_code, reason = "the whole crate is a foreign interface")]

// Each module uses only those above it.
mod planted;

mod status;

mod arguments;
mod owned;

mod hooks;
mod model;
mod output;

mod request;
mod text;

mod generate;

/// The library's version, such as "0.1.0". Do not free it.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
