//! Answers to JavaScript: `{"value": ...}`, or `{"error": {"kind": ..., "message": ...}}`.

use napi::bindgen_prelude::Object;
use napi::{Env, JsDeferred};
use serde_json::{Value, json};
use tokscope_bindings::{Error, Kind, Result};

type Resolver = Box<dyn FnOnce(Env) -> napi::Result<String> + Send>;

/// A promise that any thread can fulfil.
pub struct Reply(Option<JsDeferred<String, Resolver>>);

impl Reply {
    pub fn new(env: &Env) -> napi::Result<(Self, Object<'_>)> {
        let (deferred, promise) = env.create_deferred()?;
        Ok((Self(Some(deferred)), promise))
    }

    pub fn send(mut self, outcome: Result<Value>) {
        self.settle(outcome);
    }

    fn settle(&mut self, outcome: Result<Value>) {
        if let Some(deferred) = self.0.take() {
            let text = encode(outcome);
            deferred.resolve(Box::new(|_| Ok(text)));
        }
    }
}

/// However the model's thread ends, no promise is left pending.
impl Drop for Reply {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.settle(Err(match std::thread::panicking() {
                true => Error::new(Kind::Internal, "a bug in tokscope has ended this model"),
                false => closed(),
            }));
        }
    }
}

pub fn closed() -> Error {
    Error::argument("the model has been closed; load it again")
}

pub fn encode(outcome: Result<Value>) -> String {
    match outcome {
        Ok(value) => json!({"value": value}),
        Err(Error { kind, message, .. }) => {
            json!({"error": {"kind": format!("{kind:?}"), "message": message}})
        }
    }
    .to_string()
}
