//! What the server's owner chooses, and the timeouts that are fixed.

use std::time::Duration;

use tokscope_engine::{Pooling, Sampling};

use crate::log::Logger;
use crate::origin::Origin;

/// How long a client may take to send its body, or leave its answer unread.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// When draining, how long readers get after the last token.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// How a [`Server`](crate::Server) behaves. Start from [`Settings::new`] and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The model's name in the API.
    pub name: String,
    /// Refuse requests for a model of another name.
    pub requires_name: bool,
    /// The bearer token that everything but `/health` requires.
    pub api_key: Option<String>,
    /// The web pages that may call the server. Without a key, those on the client's own machine may too.
    pub origins: Vec<Origin>,
    /// The most requests that run or wait. More get 429.
    pub max_requests: usize,
    /// The largest request body. More gets 413.
    pub max_body_bytes: usize,
    /// For whatever a request leaves out, but for the seed. The default is OpenAI's: a temperature
    /// of 1, and no filter.
    pub sampling: Sampling,
    /// The longest answer, whatever a request asks for. The default is the context.
    pub max_tokens: usize,
    /// Which tokens make an embedding.
    pub pooling: Pooling,
    /// Whether reasoning is kept apart from a chat's content. The default is true.
    pub separates_reasoning: bool,
    /// Gets an entry for each request. The default is none.
    pub logger: Option<Logger>,
    /// Called on the session's thread when a sequence ends, before its client is told.
    #[doc(hidden)]
    pub on_finish: fn(),
    #[doc(hidden)]
    pub names: SettingNames,
}

impl Settings {
    /// The default of [`max_body_bytes`](Self::max_body_bytes).
    pub const DEFAULT_BODY_BYTES: usize = 2 << 20;

    /// Serves the model under `name`, with no key, to at most 64 requests at once.
    pub fn new(name: impl Into<String>) -> Self {
        let mut sampling = Sampling::default();
        sampling.temperature = 1.0;
        sampling.top_k = 0;
        sampling.top_p = 1.0;
        Self {
            name: name.into(),
            requires_name: false,
            api_key: None,
            origins: Vec::new(),
            max_requests: 64,
            max_body_bytes: Self::DEFAULT_BODY_BYTES,
            sampling,
            max_tokens: usize::MAX,
            pooling: Pooling::default(),
            separates_reasoning: true,
            logger: None,
            on_finish: || (),
            names: SettingNames {
                api_key: "an API key",
                origins: "the server's `origins`",
                max_body: "limit",
                context: "context",
            },
        }
    }
}

/// What a refusal calls the setting that would lift it. A command puts its flags here.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct SettingNames {
    pub api_key: &'static str,
    pub origins: &'static str,
    pub max_body: &'static str,
    pub context: &'static str,
}
