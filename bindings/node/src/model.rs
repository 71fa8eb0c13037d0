//! The classes that JavaScript sees. `js/addon.ts` declares their types.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use napi::Env;
use napi::bindgen_prelude::{Object, Uint32Array};
use napi_derive::napi;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokscope_bindings::{Error, Event, HubOptions, Llm, LoadOptions, Result};

use crate::reply::{Reply, closed, encode};
use crate::requests::{Command, serve};

/// As large as a main thread's, whatever `RUST_MIN_STACK` says.
const STACK_BYTES: usize = 8 << 20;

/// A model and its thread.
#[napi]
pub struct Model {
    shared: Arc<Shared>,
    commands: Sender<Command>,
    started: u64,
}

#[derive(Default)]
struct Shared {
    /// Only between loading and closing.
    llm: Mutex<Option<Arc<Llm>>>,
    warnings: Mutex<Vec<String>>,
}

/// A request. It is cancelled when it is collected.
#[napi]
pub struct Run {
    id: u64,
    commands: Sender<Command>,
}

#[napi]
impl Model {
    /// A model that acts as closed until it is loaded.
    #[napi(constructor)]
    pub fn unloaded() -> Self {
        Self { shared: Arc::default(), commands: channel().0, started: 0 }
    }

    /// Starts the thread, and promises the model's info.
    #[napi]
    pub fn load<'env>(
        &mut self,
        env: &'env Env,
        name: String,
        options: String,
    ) -> napi::Result<Object<'env>> {
        let (reply, promise) = Reply::new(env)?;
        let (sender, commands) = channel();
        self.commands = sender;
        let shared = self.shared.clone();
        let thread = std::thread::Builder::new().name("tokscope".into()).stack_size(STACK_BYTES);
        thread.spawn(move || match Error::catch(|| shared.open(&name, &options)) {
            Ok(llm) => shared.run(llm.into(), reply, commands),
            Err(error) => reply.send(Err(error)),
        })?;
        Ok(promise)
    }

    /// Adds a request to the batch. The first `next` tells of any error in it.
    #[napi]
    pub fn start(&mut self, request: String, wants_chunks: bool) -> Run {
        self.started += 1;
        let id = self.started;
        let _ = self.commands.send(Command::Start { id, request, wants_chunks });
        Run { id, commands: self.commands.clone() }
    }

    /// A text's ids.
    #[napi]
    pub fn tokenize(&self, text: String, add_special_tokens: bool) -> String {
        self.answer(|llm| Ok(llm.tokenize(&text, add_special_tokens)?.into()))
    }

    /// The text of some ids.
    #[napi]
    pub fn detokenize(&self, tokens: Uint32Array) -> String {
        self.answer(|llm| Ok(llm.detokenize(&tokens)?.into()))
    }

    /// The warnings since the last call.
    #[napi]
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.warnings.lock())
    }

    /// Fails every request, and promises that the model's memory is free.
    #[napi]
    pub fn close<'env>(&self, env: &'env Env) -> napi::Result<Object<'env>> {
        let (reply, promise) = Reply::new(env)?;
        self.shared.llm.lock().take();
        let _ = self.commands.send(Command::Close(reply));
        Ok(promise)
    }

    /// For work that waits for no step.
    fn answer(&self, work: impl FnOnce(&Llm) -> Result<Value>) -> String {
        let llm = self.shared.llm.lock().clone();
        encode(Error::catch(|| work(&*llm.ok_or_else(closed)?)))
    }
}

impl Shared {
    fn open(self: &Arc<Self>, name: &str, options: &str) -> Result<Llm> {
        let shared = Arc::downgrade(self);
        let mut hub = HubOptions::default();
        hub.on_event = Some(Arc::new(move |event| {
            if let (Event::Warning(text), Some(shared)) = (event, shared.upgrade()) {
                shared.warnings.lock().push(text.into());
            }
        }));
        Llm::open(name, &LoadOptions::from_json(options)?, hub)
    }

    fn run(&self, llm: Arc<Llm>, loaded: Reply, commands: Receiver<Command>) {
        *self.llm.lock() = Some(llm.clone());
        loaded.send(Ok(json!(llm.info())));
        let closing = serve(&llm, &commands);
        self.llm.lock().take();
        drop((llm, commands));
        if let Some(reply) = closing {
            reply.send(Ok(Value::Null));
        }
    }
}

#[napi]
impl Run {
    /// Promises `{"chunk": ...}` or `{"completion": ...}`. Only one may be pending.
    #[napi]
    pub fn next<'env>(&self, env: &'env Env) -> napi::Result<Object<'env>> {
        let (reply, promise) = Reply::new(env)?;
        // If the thread has ended, the reply is dropped, and says so.
        let _ = self.commands.send(Command::Next(self.id, reply));
        Ok(promise)
    }

    /// Frees the request after any step under way, without waiting for that.
    #[napi]
    pub fn cancel(&self) {
        let _ = self.commands.send(Command::Cancel(self.id));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.cancel();
    }
}
