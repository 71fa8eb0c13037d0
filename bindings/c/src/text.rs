//! Text to token ids, and back.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::arguments::{array, required, utf8};
use crate::model::Model;
use crate::owned::Owned;
use crate::status::{Status, guard_drop, guard_into};

/// Token ids.
#[repr(C)]
pub struct Tokens {
    /// The ids.
    pub ids: *const u32,
    /// How many there are.
    pub count: usize,
}

/// A text.
#[repr(C)]
pub struct Text {
    /// Its bytes, and then a NUL.
    pub text: *const c_char,
    /// The bytes before that NUL.
    pub length: usize,
}

/// Encodes `length` bytes, which need no NUL after them. `text` may be NULL if there are none.
/// `add_special_tokens` adds any beginning token, as for a prompt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_tokenize(
    model: Option<&Model>,
    text: *const c_char,
    length: usize,
    add_special_tokens: bool,
    result: Option<&mut MaybeUninit<*mut Tokens>>,
) -> Status {
    guard_into(result, || {
        // SAFETY: the header asks for `length` bytes.
        let text = utf8("text", unsafe { array("text", text.cast(), length) }?)?;
        let ids = required("model", model)?.0.tokenize(text, add_special_tokens)?;
        Ok(Owned::new(|storage| Tokens { count: ids.len(), ids: storage.array(ids) }).into_raw())
    })
}

/// Frees the result of tokscope_tokenize.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_tokens_free(tokens: *mut Tokens) {
    // SAFETY: the header asks for a result of this type, which is freed once.
    guard_drop(unsafe { Owned::from_raw(tokens) });
}

/// Decodes `count` ids. `ids` may be NULL if there are none. Special tokens give no text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_detokenize(
    model: Option<&Model>,
    ids: *const u32,
    count: usize,
    result: Option<&mut MaybeUninit<*mut Text>>,
) -> Status {
    guard_into(result, || {
        // SAFETY: the header asks for `count` ids.
        let ids = unsafe { array("ids", ids, count) }?;
        let text = required("model", model)?.0.detokenize(ids)?;
        Ok(Owned::new(|storage| Text { text: storage.text(&text), length: text.len() }).into_raw())
    })
}

/// Frees the result of tokscope_detokenize.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_text_free(text: *mut Text) {
    // SAFETY: the header asks for a result of this type, which is freed once.
    guard_drop(unsafe { Owned::from_raw(text) });
}
