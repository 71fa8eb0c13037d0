//! Builds a request's JSON, so that C does not have to.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokscope_bindings::{Error, Result};

use crate::arguments::{UserData, required, text};
use crate::hooks::{Listener, OnHook};
use crate::status::{Status, guard, guard_drop, guard_into};

/// A prompt or a conversation, with its settings and hooks. It can be run many times, on any model.
/// A change does not affect a run that has begun.
#[derive(Default)]
pub struct Request {
    fields: Mutex<Map<String, Value>>,
    pub listeners: Mutex<Vec<Listener>>,
    pub is_cancelled: AtomicBool,
}

impl Request {
    pub fn parsed(&self) -> Result<tokscope_bindings::Request> {
        let json = json!(*self.fields.lock()).to_string();
        tokscope_bindings::Request::from_json(&json)
    }

    /// Keeps none of the fields if one is unknown or has the wrong type.
    fn update(&self, fields: Map<String, Value>) -> Result<()> {
        check(&json!(fields))?;
        self.fields.lock().extend(fields);
        Ok(())
    }
}

fn check(fields: &Value) -> Result<()> {
    tokscope_bindings::Request::from_json(&fields.to_string()).map(drop)
}

/// A setter's pointer is not const, but other threads may still be using the request.
///
/// # Safety
/// `request` is null, or a request that lasts for `'a`.
unsafe fn shared<'a>(request: *mut Request) -> Result<&'a Request> {
    // SAFETY: the caller promises it.
    required("request", unsafe { request.as_ref() })
}

/// # Safety
/// `request` is null or a request, and `field` is null or a C string.
unsafe fn set(
    request: *mut Request,
    field: *const c_char,
    value: impl FnOnce() -> Result<Value>,
) -> Status {
    guard(|| {
        // SAFETY: the caller promises both.
        let (request, field) = unsafe { (shared(request)?, text("field", field)?) };
        request.update(Map::from_iter([(field.into(), value()?)]))
    })
}

/// Makes a request with no prompt and the default settings.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_request_new(result: Option<&mut MaybeUninit<*mut Request>>) -> Status {
    guard_into(result, || Ok(Box::into_raw(Box::default())))
}

/// Frees a request.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_request_free(request: Option<Box<Request>>) {
    guard_drop(request);
}

/// Sets a field such as "prompt", "stop" or "regex". docs/bindings.md lists the fields.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_set_text(
    request: *mut Request,
    field: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the header asks for a request and C strings.
    unsafe { set(request, field, || Ok(text("value", value)?.into())) }
}

/// Sets a field such as "max_tokens", "top_k" or "seed".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_set_int(
    request: *mut Request,
    field: *const c_char,
    value: i64,
) -> Status {
    // SAFETY: the header asks for a request and a C string.
    unsafe { set(request, field, || Ok(value.into())) }
}

/// Sets a field such as "temperature" or "top_p".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_set_float(
    request: *mut Request,
    field: *const c_char,
    value: f64,
) -> Status {
    // JSON would have null instead, which means the default.
    let finite = || match value.is_finite() {
        true => Ok(value.into()),
        false => Err(Error::argument(format!("`value` is {value}, expected a finite number"))),
    };
    // SAFETY: the header asks for a request and a C string.
    unsafe { set(request, field, finite) }
}

/// Sets any fields from a JSON object, and keeps the others. A null puts a field back to its default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_set_json(
    request: *mut Request,
    json: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: the header asks for a request and a C string.
        let (request, json) = unsafe { (shared(request)?, text("json", json)?) };
        let fields = serde_json::from_str(json)
            .map_err(|cause| Error::argument(format!("expected a JSON object: {cause}")))?;
        request.update(fields)
    })
}

/// Adds to "messages". `role` is "system", "user", "assistant" or "tool".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_add_message(
    request: *mut Request,
    role: *const c_char,
    content: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: the header asks for a request and C strings.
        let (request, role, content) =
            unsafe { (shared(request)?, text("role", role)?, text("content", content)?) };
        let message = json!({"role": role, "content": content});
        check(&json!({"messages": [message]}))?;
        match request.fields.lock().entry("messages").or_insert(Value::Null) {
            Value::Array(messages) => messages.push(message),
            unset => *unset = json!([message]),
        }
        Ok(())
    })
}

/// Calls `on_hook` after each operation that matches a name or a glob, such as "layers.*.{q,k}", for
/// the prompt and each token that is fed back. `user_data` may be NULL. Callbacks for one hook run in
/// the order in which they were added, and none runs after tokscope_generate has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_request_add_hook(
    request: *mut Request,
    pattern: *const c_char,
    on_hook: OnHook,
    user_data: *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the header asks for a request and a C string.
        let (request, pattern) = unsafe { (shared(request)?, text("pattern", pattern)?) };
        let listener = Listener {
            pattern: pattern.into(),
            callback: required("on_hook", on_hook)?,
            user_data: UserData::new(user_data),
        };
        request.listeners.lock().push(listener);
        Ok(())
    })
}

/// Ends this request's runs after the step under way, and later ones at once, until
/// tokscope_request_uncancel. It only sets a flag, so any thread or signal handler may call it.
/// It ignores NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_request_cancel(request: Option<&Request>) {
    request.inspect(|request| request.is_cancelled.store(true, Relaxed));
}

/// Lets a cancelled request run again. It ignores NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_request_uncancel(request: Option<&Request>) {
    request.inspect(|request| request.is_cancelled.store(false, Relaxed));
}
