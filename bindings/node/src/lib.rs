//! The addon of the npm package. Settings and results cross as JSON, and `js/` gives them types.
//!
//! Each model has a thread of its own, so neither the event loop nor libuv's pool waits for a step.
//! Only a pending promise keeps the process alive.

// Each module uses only those above it.
mod reply;

mod requests;

mod model;

pub use model::{Model, Run};
