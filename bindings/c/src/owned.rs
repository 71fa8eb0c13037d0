//! Results that C reads as plain structs.

use std::any::Any;
use std::ffi::c_char;

/// Keeps alive what a struct's pointers point to.
#[derive(Default)]
pub struct Storage(Vec<Box<dyn Any>>);

impl Storage {
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        // Moving a vector does not move its items.
        let pointer = items.as_ptr();
        self.0.push(Box::new(items));
        pointer
    }

    /// Ends with a NUL, and keeps any that the text has.
    pub fn text(&mut self, text: &str) -> *const c_char {
        self.array([text.as_bytes(), &[0]].concat()).cast()
    }
}

/// A struct with its storage behind it, so that one pointer is the address of both.
#[repr(C)]
pub struct Owned<T> {
    pub view: T,
    storage: Storage,
}

impl<T> Owned<T> {
    pub fn new(make: impl FnOnce(&mut Storage) -> T) -> Self {
        let mut storage = Storage::default();
        Self { view: make(&mut storage), storage }
    }

    pub fn into_raw(self) -> *mut T {
        Box::into_raw(Box::new(self)).cast()
    }

    /// # Safety
    /// `pointer` is null, or came from [`into_raw`](Self::into_raw) and is not used again.
    pub unsafe fn from_raw(pointer: *mut T) -> Option<Box<Self>> {
        // SAFETY: `view` is the first field, so this is the box's own address.
        (!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer.cast()) })
    }
}
