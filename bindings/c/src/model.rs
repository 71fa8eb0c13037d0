//! Loads a model, and describes it.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use serde_json::json;
use tokscope_bindings::{Event, HubOptions, Llm, LoadOptions};

use crate::arguments::{UserData, required, text};
use crate::owned::{Owned, Storage};
use crate::status::{Status, guard_drop, guard_into};

/// A model with its threads and its KV cache. Requests from several threads run in one batch.
pub struct Model(pub Llm);

/// The output of one operation.
#[repr(C)]
pub struct HookInfo {
    /// Such as "layers.3.attn".
    pub name: *const c_char,
    /// Values in one token's row.
    pub width: usize,
}

/// What was loaded, and how it runs.
#[repr(C)]
pub struct Info {
    /// The model's name, with its quantization.
    pub name: *const c_char,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// Ids are below this.
    pub vocab_size: usize,
    /// Every hook, in the order of execution.
    pub hooks: *const HookInfo,
    /// The length of `hooks`.
    pub hook_count: usize,
    /// All of this as JSON, with the threads, the kernel set and the KV type.
    pub json: *const c_char,
}

/// Is told when a model works but may not be what was meant, as when it has no chat template. It
/// runs on the thread that loads the model or starts a request. `text` is valid until it returns.
pub type OnWarning = Option<unsafe extern "C" fn(text: *const c_char, user_data: *mut c_void)>;

/// Opens a path or a hub id, with any ":QUANT". `options` is a JSON object, such as {"threads": 2}.
/// It, `on_warning` and `user_data` may be NULL. `user_data` must outlive the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_model_load(
    name: *const c_char,
    options: *const c_char,
    on_warning: OnWarning,
    user_data: *mut c_void,
    result: Option<&mut MaybeUninit<*mut Model>>,
) -> Status {
    guard_into(result, || {
        // SAFETY: the header asks for a C string.
        let name = unsafe { text("name", name) }?;
        let options = match options.is_null() {
            true => LoadOptions::default(),
            // SAFETY: as above.
            false => LoadOptions::from_json(unsafe { text("options", options) }?)?,
        };
        let user_data = UserData::new(user_data);
        let on_event = move |event: Event<'_>| {
            if let (Event::Warning(warning), Some(callback)) = (event, on_warning) {
                let mut storage = Storage::default();
                // SAFETY: the text outlives the call, and `user_data` the model.
                unsafe { callback(storage.text(warning), user_data.get()) };
            }
        };
        let mut hub = HubOptions::default();
        hub.on_event = Some(Arc::new(on_event));
        Ok(Box::into_raw(Box::new(Model(Llm::open(name, &options, hub)?))))
    })
}

/// Stops a model's threads and frees it. Its results stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_model_free(model: Option<Box<Model>>) {
    guard_drop(model);
}

/// Describes a model.
#[unsafe(no_mangle)]
pub extern "C" fn tokscope_model_info(
    model: Option<&Model>,
    result: Option<&mut MaybeUninit<*mut Info>>,
) -> Status {
    guard_into(result, || {
        let info = required("model", model)?.0.info();
        let owned = Owned::new(|storage| {
            let hooks = info.hooks.iter();
            let hooks = hooks.map(|it| HookInfo { name: storage.text(&it.name), width: it.width });
            let hooks = hooks.collect();
            Info {
                name: storage.text(&info.name),
                context: info.context,
                vocab_size: info.vocab_size,
                hooks: storage.array(hooks),
                hook_count: info.hooks.len(),
                json: storage.text(&json!(info).to_string()),
            }
        });
        Ok(owned.into_raw())
    })
}

/// Frees the result of tokscope_model_info.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tokscope_info_free(info: *mut Info) {
    // SAFETY: the header asks for a result of this type, which is freed once.
    guard_drop(unsafe { Owned::from_raw(info) });
}
